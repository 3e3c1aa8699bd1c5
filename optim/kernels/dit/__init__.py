"""What lies between the matrix products of a diffusion transformer."""

from optim.moved import MOVED

__getattr__ = MOVED.getter(__name__)
