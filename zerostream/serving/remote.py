"""The service as the web process sees it on ZeroGPU, where each job is a call of a `@spaces.GPU` function."""

from __future__ import annotations

import math
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from contextvars import copy_context
from pathlib import Path
from typing import Any

from zerostream.core.events import Step
from zerostream.core.handle import Handle
from zerostream.core.workload import Workload
from zerostream.serving.jobs import Job
from zerostream.serving.service import QUEUE, BaseService
from zerostream.serving.transport import Failure, Inbox

GpuCall = Callable[[Job], Any]
"""Takes a job and returns a generator of its events, which must yield often: a `Step` if there is nothing else."""
GRACE_SECONDS = 1.0
"""How long a cancelled call has to end by itself, with its receipt."""


class RemoteService(BaseService):
    def __init__(
        self, workloads: Mapping[str, Workload], gpu: GpuCall, *, slots: int | None = None, queue: int | None = QUEUE
    ) -> None:
        super().__init__(workloads, slots, queue)
        self.gpu = gpu

    def _launch(self, job: Job, handle: Handle, **terms: Any) -> None:
        folder, posting = tempfile.TemporaryDirectory(prefix="zerostream-"), threading.Lock()
        inbox = Inbox(Path(folder.name) / "inbox")
        inbox.file.touch()

        def post() -> None:
            with posting, suppress(FileNotFoundError):  # the call has ended
                inbox.post(handle)

        def call() -> None:
            """It never waits for its reader: the platform has no back-pressure, and waiting would spend quota."""
            deadline, failure = math.inf, None
            try:
                with folder, closing(self.gpu(inbox.attached_to(job))) as events:
                    for event in events:
                        if isinstance(event, Failure):
                            raise event.kind(event.message)
                        if not isinstance(event, Step):
                            handle.put(event)
                        if handle.cancelled:
                            deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
                            if time.monotonic() > deadline:
                                break
            except BaseException as error:
                failure = error
            handle.finish(failure)

        handle.wake = post
        # The caller's context holds the visitor's quota token.
        threading.Thread(target=copy_context().run, args=(call,), name="zerostream-call", daemon=True).start()


def as_service(gpu: BaseService | GpuCall, workloads: Mapping[str, Workload]) -> BaseService:
    return gpu if isinstance(gpu, BaseService) else RemoteService(workloads, gpu)
