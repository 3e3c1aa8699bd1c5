"""The page and its API. Only this package and `app.py` import Gradio."""

from zerostream.ui.bridge import events, relay
from zerostream.ui.page import launch
from zerostream.ui.tab import Presets

__all__ = ["Presets", "events", "launch", "relay"]
