"""The API key, which programs send in a header, and which a browser exchanges for a cookie."""

from __future__ import annotations

import hashlib
import hmac
import secrets
import time
from collections.abc import Mapping
from typing import Any
from urllib.parse import parse_qs

from starlette.datastructures import Headers
from starlette.requests import HTTPConnection
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.types import Scope

from zerostream.frontends.http.errors import overloaded

OPEN_ROUTES = {
    ("GET", "/health"),
    ("GET", "/v1/audio/models"),  # Open WebUI sends no key for these two
    ("GET", "/v1/audio/voices"),
    ("GET", "/sign-in"),
    ("POST", "/sign-in"),
    ("GET", "/gradio_api/startup-events"),  # Gradio calls it once as it starts, and then it does nothing
}
"""Every other method and path needs the key, whether or not there is such a route."""

ELEVENLABS, REALTIME = "/v1/text-to-speech/", "/v1/realtime"
KEY_PROTOCOL = "openai-insecure-api-key."
MAX_LENT_BYTES = 100_000_000
KEY_FIELDS = ("x-api-key", "xi-api-key", "xi_api_key")
COOKIE = "zerostream-session"
SIGN_IN = """<!doctype html><html lang="en"><meta charset="utf-8"><title>zerostream</title>
<meta name="viewport" content="width=device-width"><meta name="color-scheme" content="light dark">
<form method="post" action="sign-in" style="font: 1rem system-ui; max-width: 20rem; margin: 20vh auto; display: grid;
gap: .75rem"><h1>zerostream</h1><label for="key">{prompt}</label>
<input id="key" name="key" type="password" required autofocus style="font: inherit; padding: .5rem">
<button style="font: inherit; padding: .5rem">Sign in</button></form></html>"""


class Key:
    """With no key, everyone is admitted."""

    def __init__(self, key: str | None) -> None:
        self.required = key is not None
        self._key, self._session = (key or "").strip(), secrets.token_urlsafe(32)
        self._lent: dict[str, tuple[int, Any, int]] = {}
        """For each client secret: when it expires, its session, and that session's size."""

    def lend(self, session: Any, seconds: int, size: int) -> tuple[str, int]:
        """A client secret, and when it expires."""
        now = time.time()
        self._lent = {secret: each for secret, each in self._lent.items() if each[0] > now}
        if sum(each[2] for each in self._lent.values()) > MAX_LENT_BYTES:
            raise overloaded("Too many client secrets are in use. Try again shortly.")
        self._lent[secret := f"ek_{secrets.token_hex(16)}"] = int(now) + seconds, session, 10_000 + size
        return secret, int(now) + seconds

    def session_of(self, scope: Scope) -> Any:
        """That of the client secret that a Realtime socket shows, if it shows one."""
        if scope["path"] != REALTIME:
            return None
        bearer = Headers(scope=scope).get("authorization", "").partition(" ")[2]
        lent = (self._lent.get(secret, (0, None)) for secret in (bearer, *_as_subprotocols(scope)))
        return next((each[1] for each in lent if each[0] > time.time()), None)

    def is_shown(self, connection: HTTPConnection) -> bool:
        """In a header; in the query, as ElevenLabs' routes allow; or as a subprotocol, for a browser's socket."""
        scope = connection.scope
        in_query = scope["path"].startswith(ELEVENLABS) and self.is_among(connection.query_params)
        offered = any(_same(key, self._key) for key in _as_subprotocols(scope)) or self.session_of(scope) is not None
        return in_query or offered or self.is_among(connection.headers)

    def is_among(self, fields: Mapping[str, Any]) -> bool:
        scheme, _, bearer = str(fields.get("authorization", "")).partition(" ")
        offered = [bearer if scheme.lower() == "bearer" else None, *map(fields.get, KEY_FIELDS)]
        return self.required and any(isinstance(key, str) and _same(key, self._key) for key in offered)

    def is_signed_in(self, connection: HTTPConnection) -> bool:
        """A browser sends the cookie from the pages of other ports too, so ask where the request comes from."""
        return _same(connection.cookies.get(COOKIE), self._session)

    def form(self, prompt: str = "Enter this server's API key.") -> Response:
        return HTMLResponse(SIGN_IN.format(prompt=prompt), 401)

    def sign_in(self, form: bytes, secure: bool) -> Response:
        if not _same(parse_qs(form.decode("latin-1")).get("key", [""])[0], self._key):
            return self.form("That is not this server's API key. Try again.")
        response = RedirectResponse("./", 303)
        response.set_cookie(COOKIE, self._session, httponly=True, samesite="lax", secure=secure)
        return response


def _as_subprotocols(scope: Scope) -> list[str]:
    return [each.removeprefix(KEY_PROTOCOL) for each in scope.get("subprotocols", ()) if each.startswith(KEY_PROTOCOL)]


def _same(offered: str | None, secret: str) -> bool:
    """Digests are compared, so that the time does not tell the secret's length either."""
    return hmac.compare_digest(
        *(hashlib.sha256(text.strip().encode(errors="backslashreplace")).digest() for text in (offered or "", secret))
    )
