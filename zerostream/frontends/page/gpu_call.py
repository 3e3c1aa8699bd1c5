"""The two ends of the GPU call, and how errors cross it.

On ZeroGPU any exception retires a warm worker, and reaches the user as a bare class name.
So an error that leaves the worker sound crosses as data, and any other is first put into words.
"""

from __future__ import annotations

import html
import logging
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from typing import Any

import gradio as gr

from optim.measure.tally import summary
from zerostream.core.errors import ZerostreamError
from zerostream.core.events import Step
from zerostream.serving.jobs import Job
from zerostream.serving.remote import Failure
from zerostream.serving.remote import GpuCall as GpuCall
from zerostream.serving.service import BaseService, Service

log = logging.getLogger(__name__)


def relay(worker: Service, job: Job) -> Generator[Any, None, None]:
    """The GPU's end. `spaces` looks for a cancellation only after a yield, hence the pulse."""
    try:
        yield from worker.run(job, pulse=0.25)
    except ZerostreamError as error:
        yield Failure(str(error), type(error))
    except Exception as error:
        log.exception("A job failed")
        raise user_error(f"The run failed ({summary(error)}). Please try again.") from error


def events(gpu: GpuCall | BaseService, job: Job) -> Generator[Any, None, None]:
    """The web's end."""
    with checking(), gpu.start(job) if isinstance(gpu, BaseService) else closing(gpu(job)) as running:
        for event in running:
            if isinstance(event, Failure):
                raise user_error(event.message)
            if not isinstance(event, Step):
                yield event


@contextmanager
def checking() -> Iterator[None]:
    """Show a refused input to the user."""
    try:
        yield
    except ZerostreamError as error:
        raise user_error(str(error)) from error


def user_error(message: str) -> gr.Error:
    # Gradio renders the message as HTML, and it may quote the user.
    return gr.Error(html.escape(message, quote=False), print_exception=False)
