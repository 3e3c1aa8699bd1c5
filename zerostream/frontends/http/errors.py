"""Errors in OpenAI's shape."""

from __future__ import annotations

import logging
from typing import Any

from starlette.responses import Response

from zerostream.core.errors import Overloaded, RequestError, ZerostreamError
from zerostream.frontends.http.wire import json_response

log = logging.getLogger("zerostream.http")

TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class HttpError(Exception):
    def __init__(
        self, status: int, code: str, message: str, param: str | None = None, headers: dict[str, str] | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param, self.headers = status, code, param, headers or {}

    def to_json(self) -> dict[str, Any]:
        kind = TYPES.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        return {"message": str(self), "type": kind, "param": self.param, "code": self.code}

    def response(self) -> Response:
        return json_response({"error": self.to_json()}, self.status, self.headers)


def invalid(param: str | None, message: str) -> HttpError:
    return HttpError(400, "invalid_value", message, param)


def unsupported(param: str) -> HttpError:
    return HttpError(400, "unsupported_parameter", f"This server does not support {param[:60]!r}.", param[:60])


def wrong_key() -> HttpError:
    message = "The API key is missing or wrong: send it as 'Authorization: Bearer KEY'."
    return HttpError(401, "invalid_api_key", message, headers={"www-authenticate": "Bearer"})


def overloaded(message: str) -> HttpError:
    return HttpError(429, "overloaded", message, headers={"retry-after": "1"})


def draining() -> HttpError:
    return HttpError(503, "shutting_down", "The server is shutting down.", headers={"retry-after": "1"})


def as_http_error(error: Exception) -> HttpError:
    if isinstance(error, HttpError):
        return error
    if isinstance(error, Overloaded):
        return overloaded(str(error))
    if isinstance(error, RequestError):
        return invalid(None, str(error))
    if isinstance(error, ZerostreamError):
        return HttpError(500, "run_failed", str(error))
    log.error("A request failed", exc_info=error)
    return HttpError(500, "internal_error", f"The request failed ({type(error).__name__}). The server's log has more.")
