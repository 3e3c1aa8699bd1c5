"""Work that spans requests or models."""
