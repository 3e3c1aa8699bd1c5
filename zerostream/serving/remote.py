"""The service as the web process sees it on ZeroGPU, where each job is a call of a `@spaces.GPU` function."""

from __future__ import annotations

import tempfile
import threading
from collections.abc import Callable, Generator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from zerostream.core.errors import RunError, ZerostreamError
from zerostream.core.handle import Handle
from zerostream.core.workload import Workload
from zerostream.serving.inbox import Inbox
from zerostream.serving.jobs import Job
from zerostream.serving.pump import pump
from zerostream.serving.service import QUEUE, BaseService

GpuCall = Callable[[Job], Any]
"""Takes a job and returns a generator of its events."""


@dataclass(frozen=True)
class Failure:
    """An error that crosses the GPU call as data, because raising it would retire a warm worker."""

    message: str
    kind: type[ZerostreamError] = RunError


class RemoteService(BaseService):
    def __init__(
        self, workloads: Mapping[str, Workload], gpu: GpuCall, *, slots: int | None = None, queue: int | None = QUEUE
    ) -> None:
        super().__init__(workloads, slots, queue)
        self.gpu = gpu

    def _launch(self, job: Job, handle: Handle) -> None:
        folder, posting = tempfile.TemporaryDirectory(prefix="zerostream-"), threading.Lock()
        inbox = Inbox(Path(folder.name) / "inbox")
        inbox.file.touch()

        def post() -> None:
            with posting, suppress(FileNotFoundError):  # the call has ended
                inbox.post(handle)

        def call() -> Generator[Any, None, None]:
            with folder, closing(self.gpu(inbox.attached_to(job))) as events:
                for event in events:
                    if isinstance(event, Failure):
                        raise event.kind(event.message)
                    yield event

        handle.wake = post
        pump(call(), handle, paced=False)  # the platform has no back-pressure, and waiting would spend quota


def as_service(gpu: BaseService | GpuCall, workloads: Mapping[str, Workload]) -> BaseService:
    return gpu if isinstance(gpu, BaseService) else RemoteService(workloads, gpu)
