"""Streaming speech, video and text on one GPU, with a switch for each optimisation.

speech = zerostream.load("speech")
for chunk in speech.stream("Hello there.", speaker="ryan"):
    play(chunk.samples)
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from zerostream import compat
from zerostream.core import collector  # noqa: F401  (it prepares every fork)
from zerostream.core.errors import CheckpointError, Overloaded, RequestError, RunError, ZerostreamError

if TYPE_CHECKING:
    from zerostream.core.parameters import END, OPEN
    from zerostream.core.receipt import Receipt
    from zerostream.frontends.python import Model, Stream, load

__all__ = [
    "END",
    "OPEN",
    "CheckpointError",
    "Model",
    "Overloaded",
    "Receipt",
    "RequestError",
    "RunError",
    "Stream",
    "ZerostreamError",
    "load",
]
_HOMES = {"END": "core.parameters", "OPEN": "core.parameters", "Receipt": "core.receipt"}


def __getattr__(name: str) -> Any:
    """Importing torch takes seconds, and must come after `spaces`, so it waits until something is used."""
    if name in __all__:
        return getattr(import_module(f"{__name__}.{_HOMES.get(name, 'frontends.python')}"), name)
    if name in compat.MODULES:
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
