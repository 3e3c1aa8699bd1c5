"""The HTTP routes and the API key, in front of the Gradio app and on its port."""

from __future__ import annotations

import html
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import gradio as gr
import torch
from gradio.context import LocalContext
from starlette.middleware import Middleware
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Receive, Scope, Send

from zerostream.core import threads
from zerostream.frontends.http import Api
from zerostream.frontends.http.backend import STARTING
from zerostream.frontends.http.errors import HttpError, as_http_error, draining, invalid, log
from zerostream.frontends.http.server import log_requests, on_sigterm
from zerostream.serving.link import LinkedService
from zerostream.serving.remote import RemoteService

STARTS_WORK = ("/gradio_api/queue/join", "/gradio_api/call/", "/gradio_api/run/", "/gradio_api/api/", "/gradio_api/mcp")


@contextmanager
def in_front(page: gr.Blocks, api: Api, options: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yields `options` for Gradio's `launch`, with the routes added. While it lasts, SIGTERM lets streams finish."""
    given = options.get("app_kwargs") or {}
    middleware = [Middleware(_with_visitor, page), Middleware(api.around), Middleware(_closing, api)]
    options = {**options, "app_kwargs": {**given, "middleware": [*middleware, *given.get("middleware", [])]}}
    if api.key.required:
        # So told, Gradio passes the key on when MCP calls back, and starts no file servers on ports of their own.
        options["auth_dependency"] = lambda request: "caller" if api.admits(request) else None
    if torch.cuda.is_available() and not isinstance(api.service, RemoteService):  # no worker lasts to be kept warm
        api.state = STARTING
        threads.start("zerostream-warm", lambda: _warm(api))

    async def attach() -> None:
        api.attach(page.server, (listener for server in page.server.servers for listener in server.sockets))

    page.extra_startup_events.append(attach)
    log_requests()
    with on_sigterm(api.drain):
        yield options


def explain(error: Exception) -> HttpError:
    """`spaces` tells its refusals apart only by their words."""
    if not isinstance(error, gr.Error):
        return as_http_error(error)
    title, message = error.title or "", html.unescape(str(error.message))
    if "illegal duration" in title:
        return invalid(None, message)
    if "exceeded" in title:
        return HttpError(429, "insufficient_quota", message, headers={"retry-after": "60", "x-should-retry": "false"})
    if message.startswith("No GPU"):
        return HttpError(429, "overloaded", message, headers={"retry-after": "5"})
    return HttpError(500, "run_failed", message)


def _warm(api: Api) -> None:
    try:
        api.warm(settle=isinstance(api.service, LinkedService))
    except Exception:
        log.exception("The models did not warm up")
        api.state = "failed"


def _with_visitor(app: ASGIApp, page: gr.Blocks) -> ASGIApp:
    """`spaces` reads the caller's quota token from the request that Gradio is serving.

    From the page it learns the port. A worker that it forks closes that port's sockets, which would else stay open.
    """

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        if not scope.get("path", "").startswith("/v1/"):
            return await app(scope, receive, send)
        token = LocalContext.request.set(gr.Request(HTTPConnection(scope)))  # type: ignore[arg-type]
        served = LocalContext.blocks.set(page)
        try:
            await app(scope, receive, send)
        finally:
            LocalContext.blocks.reset(served)
            LocalContext.request.reset(token)

    return serve


def _closing(app: ASGIApp, api: Api) -> ASGIApp:
    """After SIGTERM the page may go on reading its runs, and start none."""

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        refused = api.draining and scope.get("method") == "POST" and scope["path"].startswith(STARTS_WORK)
        await (draining().response() if refused else app)(scope, receive, send)

    return serve
