"""The two graph switches."""

from optim.moved import MOVED

__getattr__ = MOVED.getter(__name__)
