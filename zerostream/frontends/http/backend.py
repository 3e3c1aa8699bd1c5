"""What every call to one server shares."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from zerostream.core.workload import Workload
from zerostream.frontends.http.errors import HttpError, as_http_error
from zerostream.frontends.http.key import Key
from zerostream.frontends.http.metrics import Metrics
from zerostream.frontends.http.settings import Settings
from zerostream.frontends.http.voices import Voices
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
        self.key, self.metrics = Key(self.settings.api_key), Metrics(**labels)
        self.voices = Voices(service.workloads.get("speech"), self.settings.voices)
        self.state = READY
        self.calls: set[Any] = set()
        self.sockets: set[object] = set()

    def workload(self, name: str) -> Workload:
        if name not in self.service.workloads:
            raise HttpError(404, "model_not_found", f"This server has no {name} model.", "model")
        return self.service.workloads[name]

    @property
    def draining(self) -> bool:
        return self.state == DRAINING
