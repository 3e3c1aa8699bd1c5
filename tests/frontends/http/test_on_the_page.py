"""The routes and the key on the Gradio app's port."""

import asyncio
import re

import httpx
import pytest
from gradio_client import Client
from mcp import ClientSession
from mcp.client.streamable_http import streamable_http_client
from starlette.routing import Mount, WebSocketRoute
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from tests.frontends.http.running import BEARER, HELLO, KEY, SHORT, Running
from tests.helpers import ROOT
from zerostream.frontends import page
from zerostream.frontends.http import Settings, listen
from zerostream.frontends.http.api import ROUTES
from zerostream.serving.catalogue import Catalogue, load_catalogue
from zerostream.serving.service import Service

DOCS = (ROOT / "docs" / "serving.md").read_text("utf-8")


@pytest.fixture(scope="module")
def app(workloads):
    with listen(None, 0) as listener:
        port = listener.getsockname()[1]
    workloads = {**workloads, **load_catalogue({"transcription": "seeded-tiny"}).workloads}
    settings, service = Settings(api_key=KEY), Service(workloads)
    blocks = page.launch(Catalogue(workloads), service, settings=settings, server_port=port, prevent_thread_lock=True)
    yield blocks
    service.close()
    blocks.close()


@pytest.fixture
def url(app):
    return app.local_url.rstrip("/")


def table(routes, prefix=""):
    """(method, path) for every route, in mounted apps and included routers too."""
    for route in routes:
        if inner := getattr(route, "effective_route_contexts", None):
            yield from table(inner())
        elif isinstance(route, Mount):
            yield from table(route.routes, prefix + route.path)
            yield from ((method, f"{prefix}{route.path}/") for method in ("GET", "POST"))
        else:
            methods = ["WS"] if isinstance(route, WebSocketRoute) else route.methods or ["GET", "POST"]
            yield from ((method, prefix + route.path) for method in methods)


def test_with_a_key_nothing_is_open_but_the_documented_list(app, url):
    def status(method, path):
        path = re.sub(r"{[^}]*}", "x", path)
        if method != "WS":
            with client.stream(method, path) as response:
                told = response.headers.get("www-authenticate") or response.headers["content-type"]
                return response.status_code if (path, told) != ("/sign-in", "text/html; charset=utf-8") else "a form"
        try:
            with connect(url.replace("http", "ws") + path.replace("/x/", "/ryan/"), proxy=None) as socket:
                socket.send('{"text": "Hi."}')  # where the key may come in the first message
                return 401 if "invalid_api_key" in socket.recv(60) else 101
        except InvalidStatus as refusal:
            return refusal.response.status_code

    routes = {*table([*ROUTES, *app.app.routes]), ("GET", "/health")}
    assert {("POST", "/gradio_api/queue/join"), ("POST", "/gradio_api/mcp/"), ("WS", "/v1/realtime")} < routes
    assert len(routes) > 80
    with httpx.Client(base_url=url, trust_env=False) as client:
        found = {route for route in routes if status(*route) != 401}
    documented = re.findall(r"\| `(GET|POST) (\S+)` \|", DOCS.partition("| Open route |")[2].partition("\n\n")[0])
    assert found == set(documented)
    assert len(found) == 6


def test_with_the_key_the_routes_gradios_api_and_mcp_all_work(url, solo, solo_reply, tmp_path):
    async def over_mcp():
        async with (
            httpx.AsyncClient(headers=BEARER, timeout=120, trust_env=False) as http,
            streamable_http_client(f"{url}/gradio_api/mcp/", http_client=http) as (read, write, _),
            ClientSession(read, write) as session,
        ):
            await session.initialize()
            return await session.call_tool("text", ask)

    ask = {"prompt": "Hi", "seed": 1, "max_tokens": 4}
    reply = solo_reply(**ask)[0]
    assert Running(url).speak().content == solo(HELLO, **SHORT)
    client = Client(url, headers=BEARER, verbose=False, download_files=tmp_path)
    assert client.predict(**ask, api_name="/text")[0] == reply
    with open(client.predict(HELLO, **SHORT, api_name="/speech")[0], "rb") as file:
        assert file.read()[44:] == solo(HELLO, **SHORT)
    assert reply in asyncio.run(over_mcp()).content[0].text


@pytest.mark.filterwarnings("ignore:A page on")
def test_a_browser_exchanges_the_key_for_a_cookie_that_other_sites_cannot_use(url):
    with httpx.Client(base_url=url, timeout=120, trust_env=False) as browser:
        assert 'type="password"' in browser.get("/").text
        assert (browser.post("/sign-in", data={"key": "wrong"}).status_code, dict(browser.cookies)) == (401, {})
        signed = browser.post("/sign-in", data={"key": KEY})
        assert [browser.get(path).status_code for path in ("/", "/config", "/v1/models")] == [200] * 3
        assert browser.get("/v1/models", headers={"origin": "https://other.example"}).status_code == 401
    cookie = signed.headers["set-cookie"]
    assert (signed.status_code, "HttpOnly" in cookie, KEY in cookie) == (303, True, False)


def test_a_malformed_form_is_a_400_behind_the_page_too(url):
    headers = {**BEARER, "content-type": "multipart/form-data; boundary=b"}
    for body in (b"nonsense", b"--b\r\ncontent-type: text/plain\r\n\r\nno name\r\n--b--\r\n"):
        assert (
            httpx.post(f"{url}/v1/audio/transcriptions", content=body, headers=headers, trust_env=False).status_code
            == 400
        )
