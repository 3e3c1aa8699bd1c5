"""The two ends of the GPU call, and how errors cross it.

On ZeroGPU any exception retires a warm worker, and reaches the user as a bare class name.
So an error that leaves the worker sound crosses as data, and any other is first put into words.
"""

from __future__ import annotations

import asyncio
import html
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from typing import Any

import gradio as gr
from anyio import from_thread
from gradio.context import LocalContext

from zerostream.core.errors import RunError, ZerostreamError
from zerostream.core.events import Step
from zerostream.core.handle import Handle
from zerostream.frontends.page.refusals import cause
from zerostream.serving.jobs import Job
from zerostream.serving.remote import GpuCall as GpuCall
from zerostream.serving.service import BaseService, Service
from zerostream.serving.transport import Failure

Gpu = BaseService | GpuCall
WATCH_SECONDS = 0.05


def relay(worker: Service, job: Job) -> Generator[Any, None, None]:
    """The GPU's end. `spaces` looks for a cancellation only after a yield, hence the pulse."""
    try:
        yield from worker.run(job, pulse=0.25)
    except ZerostreamError as error:
        yield Failure(str(error), type(error))
    except Exception as error:
        raise user_error(cause(error)) from error


def events(
    gpu: Gpu, job: Job, leaving: Callable[[], bool] = lambda: False, on_start: Callable[[Handle], None] | None = None
) -> Generator[Any, None, None]:
    """The web's end. A job that is cancelled ends in an error, so that a part is never taken for the whole."""
    try:
        with closing(_started(gpu, job, leaving, on_start)) as running:
            for event in running:
                if isinstance(event, Failure):
                    raise event.kind(event.message)
                if not isinstance(event, Step):
                    yield event
    except gr.Error:
        raise
    except Exception as error:
        raise user_error(cause(error)) from error


def _started(
    gpu: Gpu, job: Job, leaving: Callable[[], bool], on_start: Callable[[Handle], None] | None
) -> Generator[Any, None, None]:
    if not isinstance(gpu, BaseService):
        return (yield from gpu(job))
    with gpu.start(job) as handle:
        if on_start:
            on_start(handle)
        yield from watched(handle, leaving)
        if handle.cancelled:
            raise RunError("The run was cancelled.")


def watched(handle: Handle, leaving: Callable[[], bool]) -> Generator[Any, None, None]:
    """The handle's events, with a `Step` in each lull. It is cancelled as soon as `leaving` says so.

    A thread of its own asks: Gradio neither reads nor closes a generator whose call is cancelled at its first yield.
    """

    def watch() -> None:
        while not handle.done.wait(WATCH_SECONDS):
            if leaving():
                return handle.cancel()

    threading.Thread(target=watch, name="zerostream-watch", daemon=True).start()
    try:
        while (event := handle.get(WATCH_SECONDS)) is not None:
            yield event
    finally:
        if not handle.done.is_set():
            handle.cancel()


def caller_left() -> Callable[[], bool]:
    """For the present endpoint. Gradio itself acts on a cancelled call or a dropped connection only after a yield."""
    blocks, event_id = LocalContext.blocks.get(None), LocalContext.event_id.get(None)
    if blocks and event_id:
        queue = blocks._queue
        # From anyio 4.17 on, a task that is cancelled stays among the active ones until its thread has returned.
        tasks = [task for task in list(queue._asyncio_tasks) if task.get_name().endswith(event_id)]
        return lambda: (
            any(task.cancelling() for task in tasks)
            or not any(e._id == event_id and e.alive for batch in queue.active_jobs for e in batch or ())
        )
    if request := getattr(LocalContext.request.get(None), "request", None):  # a plain POST, which is not queued
        loop = from_thread.run_sync(asyncio.get_running_loop)
        return lambda: loop.is_closed() or asyncio.run_coroutine_threadsafe(request.is_disconnected(), loop).result()
    return lambda: False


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
