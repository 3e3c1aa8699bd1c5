"""What every call to one server shares."""

from __future__ import annotations

import socket
import struct
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from importlib import import_module
from typing import Any

import torch
from starlette.types import Scope

from zerostream.core.workload import Workload
from zerostream.frontends.http.errors import HttpError, as_http_error
from zerostream.frontends.http.key import Key
from zerostream.frontends.http.metrics import Metrics
from zerostream.frontends.http.origins import Origins
from zerostream.frontends.http.pool import Pool
from zerostream.frontends.http.settings import Settings
from zerostream.frontends.http.voices import Voices
from zerostream.serving.front_process import cores
from zerostream.serving.remote import RemoteService
from zerostream.serving.service import BaseService

STARTING, READY, DRAINING = "starting", "ready", "draining"


class Backend:
    def __init__(
        self,
        service: BaseService,
        settings: Settings | None = None,
        explain: Callable[[Exception], HttpError] = as_http_error,
        **labels: str,
    ) -> None:
        self.service, self.settings, self.explain = service, settings or Settings(), explain
        service.public = True
        self.key, self.origins = Key(self.settings.api_key), Origins(self.settings.allowed_origins)
        self.metrics = Metrics(**labels)
        self.voices = Voices(service.workloads.get("speech"), self.settings.voices)
        self.state = READY
        # Apart, so that no check delays a listener's audio.
        self.checkers, self.encoders = Pool(lambda: self.service, max(4, cores())), Pool(dict, cores())
        self.server: Any = None
        """Uvicorn's, where that is what serves the routes."""
        self.calls: set[Any] = set()
        self.sockets: set[object] = set()
        self.conversations: set[object] = set()
        self.strangers: set[object] = set()
        """The sockets that have yet to give the key."""

    def spread(self) -> None:
        """Check and encode in processes, if this system forks safely. Call it before serving."""
        if sys.platform == "linux":
            self.checkers.fork(min(4, max(2, cores() // 4)), _prepare_checker)
            if "speech" in self.service.workloads:
                self.encoders.fork(min(12, max(1, cores() * 3 // 4)), _prepare_encoder)

    def attach(self, server: Any, listeners: Iterable[Any]) -> None:
        """Also has the system close a connection whose reply has ended, and is not being read."""
        self.server = server
        for listener in listeners if hasattr(socket, "TCP_USER_TIMEOUT") else ():
            limit_ms = min(2 * self.settings.stalled_seconds + 10, 2**21) * 1e3
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(limit_ms))

    def hang_up(self, scope: Scope) -> None:
        """ASGI has no way to. Uvicorn closes a connection only once all that was written to it has been read."""
        for connection in list(self.server.server_state.connections) if self.server else ():
            if (getattr(connection, "scope", None) or {}).get("headers") is scope["headers"]:
                reset = struct.pack("ii", 1, 0)  # or the system would wait in its turn
                connection.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, reset)
                connection.transport.abort()

    def workload(self, name: str) -> Workload:
        if name not in self.service.workloads:
            raise HttpError(404, "model_not_found", f"This server has no {name} model.", "model")
        return self.service.workloads[name]

    @property
    def shared(self) -> bool:
        """Whether callers share a GPU. A CPU gains nothing from a batch, and a ZeroGPU worker has one caller."""
        return torch.cuda.is_available() and not isinstance(self.service, RemoteService)

    @property
    def draining(self) -> bool:
        return self.state == DRAINING


def _prepare_checker(service: BaseService) -> None:
    """A check loads the model that it chooses, for its own process. Here that would only be one more copy."""
    for name in service.workloads.keys() & {"speech"}:
        for model in service.workloads[name].offered():
            vars(model)["load"] = lambda: None


def _prepare_encoder(state: object) -> None:
    with suppress(ImportError):  # pcm needs none
        import_module("av.filter")
