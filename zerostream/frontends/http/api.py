"""The ASGI app: the table of routes, and the key in front of it."""

from __future__ import annotations

import time
from collections import Counter, deque
from functools import cached_property

from starlette.requests import HTTPConnection
from starlette.responses import RedirectResponse, Response
from starlette.routing import Match, Route, WebSocketRoute
from starlette.types import ASGIApp, Receive, Scope, Send

from zerostream.core import collector
from zerostream.frontends.http import chat, elevenlabs, models, speech, transcriptions
from zerostream.frontends.http.backend import DRAINING, READY, STARTING, Backend
from zerostream.frontends.http.call import Call
from zerostream.frontends.http.errors import HttpError, draining, log, wrong_key
from zerostream.frontends.http.key import ELEVENLABS, OPEN_ROUTES
from zerostream.frontends.http.realtime import route as realtime
from zerostream.frontends.http.realtime import secrets
from zerostream.frontends.http.wire import json_response
from zerostream.serving.runner import default_options
from zerostream.serving.warm import Warm

PARTING_SECONDS = 1
"""For the callers of streams that a drain has cut short to be told."""


async def metrics(call: Call) -> Response:
    backend = call.backend
    active = Counter(workload for each in backend.calls for workload in each.handles.values())
    for name in (*backend.service.workloads, "conversation"):
        backend.metrics.active_streams(name).set(active[name])
    return Response(backend.metrics.text(), media_type="text/plain; version=0.0.4")


async def sign_in(call: Call) -> Response:
    if call.scope["method"] != "POST":
        return call.backend.key.form() if call.backend.key.required else RedirectResponse("./", 303)
    request = await call.read()
    return call.backend.key.sign_in(await request.body(), secure=request.url.scheme == "https")


# An endpoint takes a `Call`, and returns a response unless it has replied by itself.
ROUTES: list[Route | WebSocketRoute] = [
    Route("/v1/audio/speech", speech.create, methods=["POST"]),
    Route("/v1/audio/transcriptions", transcriptions.create, methods=["POST"]),
    Route("/v1/audio/translations", transcriptions.translate, methods=["POST"]),
    Route("/v1/chat/completions", chat.create, methods=["POST"]),
    WebSocketRoute("/v1/realtime", realtime.serve),
    Route("/v1/realtime/client_secrets", secrets.create, methods=["POST"]),
    WebSocketRoute("/v1/text-to-speech/{voice}/multi-stream-input", elevenlabs.serve),
    Route("/v1/text-to-speech/{voice}/stream", elevenlabs.create, methods=["POST"]),
    Route("/v1/models", models.listing),
    Route("/v1/models/{model:path}", models.one),
    Route("/v1/audio/models", models.speech_models),
    Route("/v1/audio/voices", models.voices),
    Route("/metrics", metrics),
    Route("/sign-in", sign_in, methods=["GET", "POST"]),
]


class Api(Backend):
    """An ASGI app by itself, or with `around`, the front of another."""

    _behind: ASGIApp | None = None

    def around(self, app: ASGIApp) -> Api:
        """As middleware: `app` gets what is not ours, behind the same key."""
        self._behind = app
        return self

    def warm(self, settle: bool = False) -> None:
        """Put the models that have routes on the GPU, with their graphs. Until then `/health` says to wait."""
        for name, workload in self.service.workloads.items():
            if name in models.SERVED:
                options = self.settings.use or default_options(workload)
                with self.service.start(Warm(name, workload.example(), options, settle)) as handle:
                    deque(handle, maxlen=0)
        if settle:
            collector.settle()
        if self.state == STARTING:
            self.state = READY

    def drain(self) -> None:
        """Refuse new work, wait for what is running, and then stop that. Not for the event loop's thread."""
        self.state = DRAINING
        log.info("Stopping: running streams have %g s to finish.", self.settings.drain_seconds)
        for seconds in (self.settings.drain_seconds, PARTING_SECONDS):
            deadline = time.monotonic() + seconds
            while time.monotonic() < deadline and (self.service.running or any(call.busy for call in list(self.calls))):
                time.sleep(0.05)
            self.service.close()

    def admits(self, connection: HTTPConnection) -> bool:
        key = self.key
        if not key.required or key.is_shown(connection):
            return True
        return key.is_signed_in(connection) and self.origins.trusts(connection.headers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await (self._behind or _no_lifespan)(scope, receive, send)
        await self._with_cors(scope, receive, send)

    @cached_property
    def _with_cors(self) -> ASGIApp:
        return self.origins.with_cors(self._serve)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        method, path, connection = scope.get("method"), scope["path"], HTTPConnection(scope)
        if (method, path) == ("GET", "/health"):
            health = json_response({"status": self.state}, 200 if self.state == READY else 503)
            return await health(scope, receive, send)
        route, match = _find(scope)
        admitted = (method, path) in OPEN_ROUTES or self.admits(connection)
        # With a key, that decides. A preflight carries none, and gets here only if its origin is not allowed.
        guarded = not self.key.required or method == "OPTIONS"
        refusal = self.origins.refusal(scope, connection.headers) if guarded else None
        if admitted and not refusal and self._behind and not route and not path.startswith("/v1/"):
            return await self._behind(scope, receive, send)

        call = Call(self, route.path if route else "other", scope, receive, send)
        call.admitted = admitted
        self.calls.add(call)
        try:
            async with call.attended():
                await self._answer(call, route, match, refusal)
        finally:
            self.calls.discard(call)

    async def _answer(
        self, call: Call, route: Route | WebSocketRoute | None, match: Match, refusal: HttpError | None
    ) -> None:
        scope = call.scope
        key_may_follow = route is not None and scope["type"] == "websocket" and scope["path"].startswith(ELEVENLABS)
        try:
            if refusal:
                raise refusal
            elif not call.admitted and self._behind and (scope.get("method"), scope["path"]) == ("GET", "/"):
                response = self.key.form()
            elif not (call.admitted or key_may_follow):
                raise wrong_key()
            elif route is None:
                raise HttpError(404, "not_found", "There is no such route.")
            elif match != Match.FULL:
                allowed = ", ".join(sorted(getattr(route, "methods", ())))
                raise HttpError(405, "method_not_allowed", f"This route takes {allowed}.", headers={"allow": allowed})
            elif self.draining and route.endpoint is not metrics:
                raise draining()
            else:
                response = await route.endpoint(call)
        except Exception as error:
            if call.left or isinstance(error, ConnectionResetError):
                return
            response = call.failed(error).response()
            if call.status is not None:
                return  # audio cannot carry an error, and a body left unfinished is one to every client
        if response is not None:
            await call.respond(response)


def _find(scope: Scope) -> tuple[Route | WebSocketRoute | None, Match]:
    for route in ROUTES:
        match, found = route.matches(scope)
        if match != Match.NONE:
            scope["path_params"] = found["path_params"]
            return route, match
    return None, Match.NONE


async def _no_lifespan(scope: Scope, receive: Receive, send: Send) -> None:
    for _ in ("startup", "shutdown"):
        await send({"type": f"{(await receive())['type']}.complete"})
