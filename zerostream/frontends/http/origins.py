"""Which web pages may use the server. A browser lets any page post to loopback, or open a socket to it."""

from __future__ import annotations

import ipaddress
import os
import re
from collections.abc import Iterable

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Scope

from zerostream.core.errors import RequestError
from zerostream.frontends.http.errors import HttpError

ANY = "*"
LOCAL_NAMES = re.compile(r"(.+\.)?localhost|host\.(docker|containers)\.internal|.+\.gradio\.live")
"""Names that no stranger can point at this machine. The last is Gradio's tunnel, for `share=True`."""
EXPOSED = ["x-request-id", "x-zerostream-seed", "x-zerostream-weights", "retry-after"]
_ORIGIN = re.compile(r"([a-z][a-z0-9+.-]*)://([a-z0-9._-]+|\[[0-9a-f:.]+\])(?::(\d{1,5}))?/?")


def checked_origins(given: Iterable[str]) -> tuple[str, ...]:
    """As a browser writes them. An entry may hold several, joined by commas."""
    found = []
    for origin in (part.strip().lower() for entry in given for part in entry.split(",") if part.strip()):
        if not (match := _ORIGIN.fullmatch(origin)) and origin != ANY:
            raise RequestError(f"{origin[:60]!r} is not an origin: write it as https://example.com, with no path.")
        usual = match and (match[1], match[3]) in (("http", "80"), ("https", "443"))
        found.append(origin.rpartition(":")[0] if usual else origin.rstrip("/"))
    return tuple(found)


class Origins:
    def __init__(self, allowed: Iterable[str]) -> None:
        self.allowed = tuple(allowed)
        self._hosts = {_name(origin.partition("://")[2]) for origin in self.allowed}
        self._open = ANY in self.allowed or "SPACE_ID" in os.environ  # a Space is there for other sites to call

    def with_cors(self, app: ASGIApp) -> ASGIApp:
        if not self.allowed:
            return app
        return CORSMiddleware(app, self.allowed, [ANY], [ANY], expose_headers=EXPOSED, allow_private_network=True)

    def trusts(self, headers: Headers) -> bool:
        """Whether it comes from no page, from the server's own, or from one that is allowed by name."""
        origin, site = headers.get("origin"), headers.get("sec-fetch-site")
        if site == "same-origin" or origin in self.allowed:
            return True
        if origin is not None:
            return origin.partition("://")[2].lower() == headers.get("host", "").lower()
        # Another page's images, scripts and frames are fetched with no origin. Its links are the user's choice.
        return site in (None, "none") or headers.get("sec-fetch-dest") == "document"

    def refusal(self, scope: Scope, headers: Headers) -> HttpError | None:
        """For a caller who has shown no key."""
        if self._open:
            return None
        advice = "If it is yours, start the server with --allow-origin."
        if "origin" in headers and not self.trusts(headers):
            return HttpError(403, "origin_not_allowed", f"The page that sent this may not use the server. {advice}")
        # A page can have its own name lead to 127.0.0.1, and is then of the same origin.
        address, name = _address((scope.get("server") or [""])[0]), _name(headers.get("host", "localhost"))
        known = _address(name) or LOCAL_NAMES.fullmatch(name) or name in self._hosts
        if address and address.is_loopback and not known:
            return HttpError(403, "host_not_allowed", f"This server does not answer to that host name. {advice}")
        return None


def _name(host: str) -> str:
    return re.sub(r":\d*$", "", host).strip("[]").rstrip(".").lower()


def _address(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address
