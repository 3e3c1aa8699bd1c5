"""OpenAI's and ElevenLabs' routes, as an ASGI app that is a thin client of the service."""

from zerostream.frontends.http.api import Api
from zerostream.frontends.http.server import listen, run
from zerostream.frontends.http.settings import Settings

__all__ = ["Api", "Settings", "listen", "run"]
