"""The page and its API. Only this package and `app.py` import Gradio."""

from zerostream.frontends.page.gpu_call import events, relay
from zerostream.frontends.page.page import launch, serve
from zerostream.frontends.page.tab import Presets

__all__ = ["Presets", "events", "launch", "relay", "serve"]
