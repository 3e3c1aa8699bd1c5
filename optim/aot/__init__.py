"""The `aoti` switch: compiling, the cache key, the store, and loading packages."""
