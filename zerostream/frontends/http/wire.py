"""JSON and server-sent events, as they are written."""

from __future__ import annotations

import base64
import json
import secrets
from collections.abc import Mapping
from typing import Any

from starlette.responses import Response

EVENT_STREAM = "text/event-stream"


def json_response(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    # Starlette's own writes UTF-8, and so fails on a lone surrogate that a message quotes from its caller.
    return Response(json.dumps(content), status, headers, "application/json")


def event(content: Any) -> bytes:
    return f"data: {json.dumps(content)}\n\n".encode()


def as_base64(audio: bytes) -> str:
    return base64.b64encode(audio).decode()


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)
