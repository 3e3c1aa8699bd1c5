"""The Space: load the models, serve every job through one GPU function, launch."""

import spaces  # isort: skip  (it must be imported before torch)

from collections.abc import Iterator
from typing import Any

from zerostream import ui
from zerostream.catalogue import load_catalogue
from zerostream.worker import Job, Worker

catalogue = load_catalogue()
worker = Worker(catalogue.workloads)


@spaces.GPU(duration=60, size="large")
def on_gpu(job: Job) -> Iterator[Any]:
    yield from ui.relay(worker, job)


if __name__ == "__main__":
    ui.launch(catalogue, on_gpu)
