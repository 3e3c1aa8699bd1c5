"""Input and cancellation for a job in another process.

ZeroGPU pickles a call's arguments, and reuses workers that were forked before the call existed. So a queue would not
reach the job, but the path of a file does.
"""

from __future__ import annotations

import copy
import pickle
import threading
from dataclasses import dataclass
from pathlib import Path

from zerostream.core.handle import Handle
from zerostream.serving.jobs import Job

POLL_SECONDS = 0.01


@dataclass(frozen=True)
class Inbox:
    """The private file to which a job's caller appends messages."""

    file: Path

    def attached_to(self, job: Job) -> Job:
        """A copy of `job` with this as its `inbox`. It is still the job that a GPU function expects."""
        job = copy.copy(job)
        object.__setattr__(job, "inbox", self)
        return job

    def post(self, handle: Handle) -> None:
        """The caller's end: write out what `handle` has been told."""
        with self.file.open("r+b") as file:
            file.seek(0, 2)
            while handle.inbox:
                file.write(pickle.dumps(("send", handle.inbox.popleft())))
            if handle.cancelled:
                file.write(pickle.dumps(("cancel",)))

    def forward(self, handle: Handle) -> None:
        """The job's end: tell `handle` the same, until it is done."""

        def follow() -> None:
            with file:
                while not handle.done.is_set():
                    start = file.tell()
                    try:
                        method, *arguments = pickle.load(file)
                    except (EOFError, pickle.UnpicklingError):  # nothing new, or half of it
                        file.seek(start)
                        handle.done.wait(POLL_SECONDS)
                    else:
                        getattr(handle, method)(*arguments)

        file = self.file.open("rb")
        threading.Thread(target=follow, name="zerostream-inbox", daemon=True).start()
