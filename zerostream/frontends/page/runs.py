"""The page's runs, and the routes by which a browser follows them.

A Gradio event only starts a run: if the connection drops while one is open, Gradio reloads the page. The run's messages
go into a log, and the browser reads that from wherever it has got to. A run's id is random, and is the only key to it.
"""

from __future__ import annotations

import asyncio
import json
import secrets
import tempfile
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from gradio.context import Context
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from zerostream.core.errors import RequestError, RunError
from zerostream.frontends.page import files

Message = dict[str, Any]

MAX_RUNS = 200
MAX_BYTES = 2_000_000_000
"""For all logs together. They are files without names, so they hold no memory and cannot outlive the process."""
MAX_SENT_BYTES = 100_000
GRACE_SECONDS = 15.0
"""How long a run goes on with nobody reading it."""
HEARTBEAT_SECONDS = 3.0
BATCH_BYTES = 1_000_000


class RunLog:
    def __init__(self) -> None:
        self.id, self.opened = secrets.token_urlsafe(16), time.monotonic()
        self.started = self.stopped = self.over = False
        self.download: Callable[[Iterator[Message]], bytes] | None = None
        self.send: Callable[[Any], None] | None = None
        self._log = tempfile.SpooledTemporaryFile(2**16)  # noqa: SIM115
        self._offsets = [0]
        self._lock = threading.Lock()
        self._readers: set[Callable[[], Any]] = set()
        self._last_read = self.opened

    @property
    def size(self) -> int:
        return self._offsets[-1]

    @property
    def abandoned(self) -> bool:
        return not self._readers and time.monotonic() - self._last_read > GRACE_SECONDS

    def write(self, message: Message) -> None:
        """A message of type `end` is the last."""
        event = f"data: {json.dumps(message)}\n\n".encode()
        with self._lock:
            self._log.seek(self.size)
            self._offsets.append(self.size + self._log.write(event))
            self.over = message["type"] == "end"
        self._wake()

    def read(self, index: int) -> bytes | None:
        """A message, as a server-sent event, if it is there."""
        with self._lock:
            if self._log.closed or index + 1 >= len(self._offsets):
                return None
            self._log.seek(self._offsets[index])
            return self._log.read(self._offsets[index + 1] - self._offsets[index])

    def messages(self) -> Iterator[Message]:
        for index in range(len(self._offsets) - 1):
            if (event := self.read(index)) is None:
                raise HTTPException(404)
            yield json.loads(event.removeprefix(b"data: "))

    @contextmanager
    def reading(self, wake: Callable[[], Any]) -> Iterator[None]:
        self._readers.add(wake)
        try:
            yield
        finally:
            self._last_read = time.monotonic()
            self._readers.remove(wake)

    def close(self) -> None:
        with self._lock:
            self.over = True
            self._log.close()
        self._wake()

    def _wake(self) -> None:
        for wake in list(self._readers):
            with suppress(RuntimeError):  # the server has shut down
                wake()


class RunLogs:
    def __init__(self) -> None:
        self._runs: dict[str, RunLog] = {}
        self._lock = threading.Lock()

    def open(self) -> RunLog:
        run = RunLog()
        with self._lock:
            self._runs[run.id] = run
        self.prune()
        return run

    def claim(self, key: object) -> RunLog | None:
        """The run, for the one event that may start it."""
        with self._lock:
            run = self._runs.get(str(key))
            if run is None or run.started:
                return None
            run.started = True
            return run

    def append(self, run: RunLog, message: Message) -> None:
        run.write(message)
        if self._size() > MAX_BYTES:
            self.prune()
            if self._size() > MAX_BYTES:
                raise RunError("The server has no room for more output just now.")

    def prune(self) -> None:
        """Forget the oldest runs that are not at work. Those not yet started are counted apart: they cost nothing."""
        with self._lock:
            waiting = [run for run in self._runs.values() if not run.started]
            ended = [run for run in self._runs.values() if run.started and run.over]
            for group in (waiting, ended):
                for older, run in enumerate(group):
                    crowded = len(group) - older > MAX_RUNS or (run.size and self._size() > MAX_BYTES)
                    if crowded or time.monotonic() - run.opened > files.KEEP_SECONDS:
                        self._runs.pop(run.id).close()

    def routes(self) -> list[Route]:
        return [
            Route("/zerostream/runs", self._open, methods=["POST"]),
            Route("/zerostream/runs/{id}", self._follow),
            Route("/zerostream/runs/{id}/stop", self._stop, methods=["POST"]),
            Route("/zerostream/runs/{id}/send", self._send, methods=["POST"]),
            Route("/zerostream/runs/{id}/file", self._file),
        ]

    def _size(self) -> int:
        return sum(run.size for run in list(self._runs.values()))

    def _find(self, request: Request) -> RunLog:
        if (run := self._runs.get(request.path_params["id"])) is None:
            raise HTTPException(404)
        return run

    async def _open(self, request: Request) -> Response:
        if not await request.app.is_authenticated(request):  # Gradio's login does not cover added routes
            raise HTTPException(401)
        return JSONResponse({"id": self.open().id})

    async def _follow(self, request: Request) -> Response:
        first = request.query_params.get("from", "0")
        if not (first.isdecimal() and len(first) < 10):
            raise HTTPException(400)
        return _Following(self._find(request), int(first))

    async def _stop(self, request: Request) -> Response:
        self._find(request).stopped = True
        return Response(status_code=204)

    async def _send(self, request: Request) -> Response:
        run, body = self._find(request), b""
        async for piece in request.stream():
            if len(body := body + piece) > MAX_SENT_BYTES:
                return JSONResponse({"cause": "That is too long."}, 413)
        try:
            if run.send is None or run.over:
                raise RequestError("This run takes no further input.")
            await run_in_threadpool(run.send, json.loads(body))
        except (RequestError, ValueError, RecursionError) as error:
            return JSONResponse({"cause": str(error)}, 400)
        return JSONResponse({})

    def _file(self, request: Request) -> Response:
        run = self._find(request)
        if run.download is None:
            raise HTTPException(404)
        return Response(run.download(run.messages()), headers=_PRIVATE, media_type="application/octet-stream")


def of_page() -> RunLogs:
    """The runs of the page that is being built. Their routes join its app when that starts."""
    page: Any = Context.root_block
    if not hasattr(page, "runs"):

        async def add_routes() -> None:
            page.app.router.routes[:0] = page.runs.routes()

        page.runs = RunLogs()
        page.extra_startup_events.append(add_routes)
    return page.runs


_PRIVATE = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}


class _Following(StreamingResponse):
    """A run's messages from the one numbered `first`, as they come."""

    def __init__(self, run: RunLog, first: int) -> None:
        self._run, self._news = run, asyncio.Event()
        super().__init__(self._events(first), headers=_PRIVATE, media_type="text/event-stream")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        loop = asyncio.get_running_loop()
        with self._run.reading(lambda: loop.call_soon_threadsafe(self._news.set)):
            await super().__call__(scope, receive, send)

    async def _events(self, index: int) -> AsyncIterator[bytes]:
        while True:
            self._news.clear()
            over = self._run.over
            batch = bytearray()
            while (event := self._run.read(index)) is not None:
                batch += event
                index += 1
                if len(batch) >= BATCH_BYTES:
                    yield bytes(batch)
                    batch.clear()
                    await asyncio.sleep(0)  # a reader who is catching up must not hold up the others
            if batch:
                yield bytes(batch)
            if over:
                return
            try:
                await asyncio.wait_for(self._news.wait(), HEARTBEAT_SECONDS)
            except TimeoutError:
                yield b":\n\n"
