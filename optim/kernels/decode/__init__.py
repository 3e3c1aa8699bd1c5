"""A decoder's step for one row."""
