"""Work that would hold up the event loop, spread over the machine's cores.

Python's threads share one core for most of it: eight encode little more MP3 than two. So where forking is safe a pool
has processes, which inherit the models. Otherwise it has threads.
"""

from __future__ import annotations

import asyncio
import os
import pickle
import signal
import socket
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import torch

from zerostream.core.errors import RunError, ZerostreamError
from zerostream.frontends.http.errors import log
from zerostream.serving.transport import HEADER_BYTES, framed, receive

Work = Callable[..., Any]
"""A function of a module, whose first argument is its worker's state."""
LARGE_BYTES = 8192
"""Work with more input than this never takes a pool's last worker, so that a usual request does not wait behind it."""


class PoolWorker:
    """Does its work in the order that it is given, on a thread, with a state of its own."""

    alive = True

    def __init__(self, state: Any) -> None:
        self.state, self.users = state, 0
        self._thread = ThreadPoolExecutor(1, "zerostream-worker")

    def submit(self, work: Work, *arguments: Any) -> asyncio.Future[Any]:
        return asyncio.wrap_future(self._thread.submit(work, self.state, *arguments))

    def interrupt(self) -> None:
        """Abandon the work in hand, where that can be done."""


class ForkedWorker(PoolWorker):
    """The same in a fork, which calls `prepare` first. It ends when the process that made it does."""

    def __init__(self, state: Any, prepare: Work) -> None:
        super().__init__(state)
        self._pipe, theirs = socket.socketpair()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR1, signal.SIGINT, signal.SIGTERM})
        self.pid = os.fork()  # it keeps the last two blocked: they may go to a whole group, which has yet to drain
        if not self.pid:
            try:
                self._serve(theirs, prepare)
            finally:
                os._exit(0)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        theirs.close()
        self._unsent = asyncio.Queue[bytes]()
        self._waiting: deque[asyncio.Future[Any]] = deque()
        self._talking: list[asyncio.Task[None]] = []

    def submit(self, work: Work, *arguments: Any) -> asyncio.Future[Any]:
        reply = asyncio.get_running_loop().create_future()
        if not self.alive:
            reply.set_exception(_died())
            return reply
        self._unsent.put_nowait(framed((work, arguments)))
        self._waiting.append(reply)
        self._talking = self._talking or [asyncio.create_task(self._talk())]
        return reply

    def interrupt(self) -> None:
        if self.alive and self._waiting:
            os.kill(self.pid, signal.SIGUSR1)

    async def _talk(self) -> None:
        reader, writer = await asyncio.open_unix_connection(sock=self._pipe)

        async def write() -> None:
            while True:
                writer.write(await self._unsent.get())

        self._talking.append(asyncio.create_task(write()))
        with suppress(EOFError, OSError):
            while True:
                size = int.from_bytes(await reader.readexactly(HEADER_BYTES))
                result, reply = pickle.loads(await reader.readexactly(size)), self._waiting.popleft()
                if not reply.done():
                    (reply.set_exception if isinstance(result, Exception) else reply.set_result)(result)
        log.error("A helper process of the web server's has died. The others take over its work.")
        self.alive = False
        for reply in self._waiting:
            if not reply.done():
                reply.set_exception(_died())

    def _serve(self, pipe: socket.socket, prepare: Work) -> None:
        working = False

        def abandon(*_: object) -> None:
            nonlocal working
            if working:
                working = False
                raise KeyboardInterrupt

        self._pipe.close()
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGUSR1, abandon)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGUSR1})
        torch.set_num_threads(1)  # a fork has none of OpenMP's other threads
        prepare(self.state)
        with suppress(EOFError, OSError):
            while True:
                work, arguments = receive(pipe)
                try:
                    working = True
                    try:
                        reply = framed(work(self.state, *arguments))
                    finally:
                        working = False
                except ZerostreamError as error:
                    reply = framed(error)
                except (Exception, KeyboardInterrupt) as error:  # it might not be picklable
                    if isinstance(error, Exception):
                        log.exception("A request failed")
                    reply = framed(RunError(f"The request failed ({type(error).__name__}). The server's log has more."))
                pipe.sendall(reply)


class Pool:
    def __init__(self, new_state: Callable[[], Any], threads: int) -> None:
        self._new_state, self._threads = new_state, [PoolWorker(new_state()) for _ in range(threads)]
        self._processes: list[PoolWorker] = []
        self._queued: deque[asyncio.Future[None]] = deque()
        self._large = 0

    def fork(self, count: int, prepare: Work) -> None:
        """Call it before the web server starts: a fork would inherit its connections, and its threads' locks."""
        self._processes = [ForkedWorker(self._new_state(), prepare) for _ in range(count)]

    @property
    def workers(self) -> list[PoolWorker]:
        return [worker for worker in self._processes if worker.alive] or self._threads

    @property
    def quietest(self) -> PoolWorker:
        return min(self.workers, key=lambda worker: worker.users)

    async def run(self, work: Work, *arguments: Any) -> Any:
        """On a worker that has nothing else to do. Cancelling this abandons the work, whether or not it has begun."""
        large = len(pickle.dumps(arguments)) > LARGE_BYTES
        while (worker := self.quietest).users or (large and self._large >= max(1, len(self.workers) - 1)):
            self._queued.append(turn := asyncio.get_running_loop().create_future())
            await turn

        def release(reply: asyncio.Future[Any]) -> None:
            _ = reply.cancelled() or reply.exception()  # which nobody else may be left to read
            worker.users, self._large = worker.users - 1, self._large - large
            while self._queued:
                if not (turn := self._queued.popleft()).done():
                    turn.set_result(None)

        reply = worker.submit(work, *arguments)
        worker.users, self._large = worker.users + 1, self._large + large
        reply.add_done_callback(release)
        try:
            return await asyncio.shield(reply)
        except asyncio.CancelledError:
            if not reply.done():
                worker.interrupt()
            raise


def _died() -> RunError:
    return RunError("The process that was working on this request has stopped.")
