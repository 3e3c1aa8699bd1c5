"""Which web pages may use a server."""

import httpx
import pytest
from websockets.exceptions import InvalidStatus

from tests.frontends.http.running import KEY, running
from zerostream.core.errors import RequestError
from zerostream.frontends.http import Settings

FRIEND, STRANGER = "https://friend.example", "https://stranger.example"
PREFLIGHT = {"access-control-request-method": "POST", "access-control-request-headers": "authorization,content-type"}
BODY = '{"input": "Hi.", "max_frames": 1, "response_format": "pcm"}'


@pytest.fixture(scope="module")
def keyless(workloads):
    with running(workloads, api_key=None, allowed_origins=[f"{FRIEND}:443/"]) as server:
        yield server


@pytest.mark.parametrize(
    ("headers", "code"),
    [
        ({}, None),
        ({"host": "localhost:1234", "origin": "http://localhost:1234"}, None),
        ({"origin": FRIEND}, None),
        ({"host": "friend.example"}, None),
        ({"origin": STRANGER}, "origin_not_allowed"),
        ({"origin": "null"}, "origin_not_allowed"),
        ({"origin": "http://127.0.0.1:1"}, "origin_not_allowed"),
        ({"origin": f"{FRIEND}.stranger.example"}, "origin_not_allowed"),
        ({"host": "stranger.example"}, "host_not_allowed"),
        ({"host": "stranger.example:80", "origin": "http://stranger.example:80"}, "host_not_allowed"),
    ],
)
def test_without_a_key_only_its_own_page_and_those_allowed_are_served(keyless, headers, code):
    response = keyless.http.post("/v1/audio/speech", content=BODY, headers={"content-type": "text/plain", **headers})
    assert response.status_code == (403 if code else 200)
    assert not code or response.json()["error"]["code"] == code
    assert response.headers.get("access-control-allow-origin") == (FRIEND if headers.get("origin") == FRIEND else None)


def test_a_strangers_socket_is_refused(keyless):
    with pytest.raises(InvalidStatus, match="403"), keyless.talk("/v1/realtime", {"origin": STRANGER}):
        pass
    with keyless.talk("/v1/realtime", {"origin": FRIEND}) as talk:
        assert talk.until(bool)[0]["type"] == "session.created"


def test_a_preflight_needs_no_key_and_succeeds_only_for_an_allowed_page(workloads, server):
    def preflight(url, origin):
        return httpx.options(f"{url}/v1/audio/speech", headers={"origin": origin, **PREFLIGHT}, trust_env=False)

    with running(workloads, allowed_origins=[FRIEND]) as allowing:
        friend, stranger = preflight(allowing.url, FRIEND), preflight(allowing.url, STRANGER)
    assert (friend.status_code, friend.headers["access-control-allow-origin"]) == (200, FRIEND)
    assert "access-control-allow-origin" not in stranger.headers
    assert preflight(server.url, STRANGER).status_code == 403


def test_the_cookie_serves_no_other_ports_page(server):
    with httpx.Client(base_url=server.url, trust_env=False) as browser:
        assert 'type="password"' in browser.get("/sign-in").text
        browser.post("/sign-in", data={"key": KEY})
        tried = [
            {"origin": server.url},
            {"sec-fetch-site": "same-origin"},
            {"origin": "http://127.0.0.1:1", "sec-fetch-site": "same-site"},
            {"sec-fetch-site": "same-site", "sec-fetch-dest": "script"},
        ]
        assert [browser.get("/v1/models", headers=each).status_code for each in tried] == [200, 200, 401, 401]


def test_origins_come_from_the_environment_and_a_mistake_is_named(monkeypatch):
    monkeypatch.setenv("ZEROSTREAM_ALLOWED_ORIGINS", "HTTP://A.example:80, https://b.example:8443/")
    assert Settings().allowed_origins == ("http://a.example", "https://b.example:8443")
    with pytest.raises(RequestError, match="not an origin"):
        Settings(allowed_origins=["a.example/page"])
