"""8-bit linears."""
