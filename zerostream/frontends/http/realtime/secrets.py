"""`POST /v1/realtime/client_secrets`: a short-lived key for a browser, which opens the socket and nothing else."""

from __future__ import annotations

from typing import Annotated, Any

from pydantic import Field
from starlette.responses import Response

from zerostream.frontends.http.bodies import Body, only, parse
from zerostream.frontends.http.call import Call
from zerostream.frontends.http.realtime.session import RealtimeSession
from zerostream.frontends.http.wire import json_response, new_id


class Expiry(Body):
    anchor: Annotated[Any, only("created_at")] = None
    seconds: Annotated[int, Field(ge=10, le=7200)] = 600


class SecretBody(Body):
    expires_after: Expiry = Expiry()
    session: dict[str, Any] = {}


async def create(call: Call) -> Response:
    content = await (await call.read()).body()
    body = SecretBody.of(parse(content) if content else {})
    session = RealtimeSession().changed(body.session, "session", call.backend)
    if session.settings.type == "realtime":
        call.backend.voices.parameters(session.voice, None)
    value, expires_at = call.backend.key.lend(session, body.expires_after.seconds, len(content))
    return json_response(
        {"value": value, "expires_at": expires_at, "session": {"id": new_id("sess_"), **session.to_json()}}
    )
