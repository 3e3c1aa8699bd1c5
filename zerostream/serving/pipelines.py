"""The event loop on which a process's pipelines run."""

from __future__ import annotations

import asyncio
import os
import threading
from functools import cache, partial

from zerostream.core import threads
from zerostream.core.handle import Handle
from zerostream.core.pipeline import Pipeline, Scope

GRACE_SECONDS = 10
"""How long a cancelled pipeline has to end by itself, with its receipt."""
_starting = threading.Lock()


def launch(pipeline: Pipeline, scope: Scope, handle: Handle) -> None:
    with _starting:
        loop = _loop_of(os.getpid())
    asyncio.run_coroutine_threadsafe(_serve(pipeline, scope, handle), loop)


async def _serve(pipeline: Pipeline, scope: Scope, handle: Handle) -> None:
    loop, failure, grace = asyncio.get_running_loop(), None, asyncio.timeout(None)

    def notice() -> None:
        scope.notice()
        if handle.cancelled and grace.when() is None and not handle.done.is_set():
            grace.reschedule(loop.time() + GRACE_SECONDS)

    try:
        async with grace:
            handle.wake = partial(loop.call_soon_threadsafe, notice)
            notice()
            await pipeline.serve(scope)
    except Exception as error:
        failure = None if grace.expired() else error
    finally:
        scope.close()
        handle.wake = lambda: None  # or it and the scope would hold each other, and its chunks
        handle.finish(failure)


@cache
def _loop_of(pid: int) -> asyncio.AbstractEventLoop:
    """Threads do not survive a fork, so each worker has its own."""
    loop = asyncio.new_event_loop()

    def run() -> None:
        loop.run_forever()
        for task in (tasks := asyncio.all_tasks(loop)):
            task.cancel()
        if tasks:
            loop.run_until_complete(asyncio.wait(tasks))

    threads.start("zerostream-pipelines", run, partial(loop.call_soon_threadsafe, loop.stop))
    return loop
