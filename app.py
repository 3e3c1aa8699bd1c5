"""The Space: load the models, serve every job through one GPU function, launch."""

import spaces  # isort: skip  (it must be imported before torch)

import os
from collections.abc import Iterator
from functools import partial
from typing import Any

from zerostream.frontends import page
from zerostream.serving.catalogue import load_catalogue
from zerostream.serving.jobs import Job
from zerostream.serving.packages import open_store
from zerostream.serving.precompile import precompile, prepare_to_fork
from zerostream.serving.service import Service

ZERO_GPU = os.environ.get("SPACES_ZERO_GPU", "").lower() in ("1", "t", "true")

catalogue = load_catalogue()
# No visitor's quota pays for a compile: on ZeroGPU only the start-up calls below may build packages.
service = Service(catalogue.workloads, store=open_store(compile=not ZERO_GPU))


@spaces.GPU(duration=service.gpu_seconds, size="large")
def on_gpu(job: Job) -> Iterator[Any]:
    yield from page.relay(service, job)


if __name__ == "__main__":
    if ZERO_GPU:
        precompile(catalogue.workloads, partial(page.events, on_gpu))
        prepare_to_fork()
        page.launch(catalogue, on_gpu)
    else:
        page.serve(catalogue, service)
