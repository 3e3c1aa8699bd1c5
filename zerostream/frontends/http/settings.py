"""What the operator chooses, and the limits that callers meet."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field

from optim import Options
from zerostream.core.errors import RequestError
from zerostream.frontends.http.origins import checked_origins
from zerostream.pipelines.conversation.thinking import ChatServer


@dataclass(frozen=True, kw_only=True)
class Settings:
    api_key: str | None = field(default_factory=lambda: os.environ.get("ZEROSTREAM_API_KEY"), repr=False)
    voices: str | None = field(default_factory=lambda: os.environ.get("ZEROSTREAM_VOICES"))
    """A folder of saved voices, each offered under its file's name."""
    allowed_origins: Sequence[str] = field(default_factory=lambda: [os.environ.get("ZEROSTREAM_ALLOWED_ORIGINS", "")])
    """The web pages, besides the server's own, that may call it. `*` means any."""
    use: Options | None = None
    """The switches for a request that names none. None leaves them to the workload."""
    path: str | None = None
    """Likewise the kernels: auto, single or batched."""
    chat_server: ChatServer | None = field(default_factory=ChatServer.of)
    """Where conversations think, if not in the chat model that is served."""
    drain_seconds: float = 30
    """How long running streams may go on after SIGTERM."""

    max_bytes: int = 1_000_000
    """In a body, or in a socket's message."""
    max_sockets: int = 1024
    max_calls: int = 256
    """Conversations and transcription sessions."""
    max_socket_streams: int = 32
    body_seconds: float = 60
    """For each MB of a body to arrive."""
    stalled_seconds: float = 120
    """For a caller to make room for the next piece of its reply."""
    idle_seconds: float = 600
    """For a socket on which nothing is sent either way."""

    def __post_init__(self) -> None:
        # An unset shell variable gives an empty key, which must not leave the server open.
        if (key := self.api_key) is not None and not (key.strip() and key.isascii() and key.strip().isprintable()):
            raise RequestError("The API key must be printable ASCII, and not empty.")
        given = self.allowed_origins
        object.__setattr__(self, "allowed_origins", checked_origins([given] if isinstance(given, str) else given))
        if not 0 <= self.drain_seconds < math.inf:
            raise RequestError("The seconds to drain must be 0 or more.")
        if self.max_calls < 1:
            raise RequestError("There must be room for at least one call.")
