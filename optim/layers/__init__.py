"""A static-shape decoder and the parts around it, in plain PyTorch."""
