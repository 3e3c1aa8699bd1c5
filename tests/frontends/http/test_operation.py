"""Running it for others: limits, overload, callers who leave, failures, the log, the metrics and the drain."""

import json
import logging
import socket
import threading
from contextlib import ExitStack, contextmanager

import httpx
import openai
import pytest

from tests.frontends.http.running import BEARER, HELLO, KEY, running
from tests.helpers import eventually
from zerostream.core.errors import RequestError, RunError
from zerostream.frontends.cli import main
from zerostream.frontends.http import Settings
from zerostream.frontends.http.backend import STARTING

CHAT = {"model": "gpt-4o", "messages": [{"role": "user", "content": "Hi"}]}


@contextmanager
def raw(server, head, body=b""):
    """A connection on which a request has been begun, or made."""
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        connection.settimeout(60)
        connection.connect(("127.0.0.1", httpx.URL(server.url).port))
        start = f"POST /v1/audio/speech HTTP/1.1\r\nhost: a\r\nx-api-key: {KEY}\r\n{head}\r\n\r\n"
        connection.sendall(start.encode() + body)
        yield connection


def handles(server):
    return [handle for call in list(server.api.calls) for handle in list(call.handles)]


@pytest.mark.parametrize("fields", [{}, {"response_format": "mp3", "stream_format": "sse"}])
def test_sound_comes_while_it_is_made_and_a_caller_who_leaves_stops_it(server, fields):
    with server.endless(**fields) as response:
        pieces = response.iter_raw()
        assert next(pieces)
        assert (server.receipts, server.metric("active_streams")) == ([], 1)
    server.settle()
    assert [receipt.stop_reason for receipt in server.receipts] == ["cancelled"]
    assert server.metric("active_streams") == 0


def test_overload_is_a_429_and_a_caller_who_leaves_the_queue_makes_room(workloads):
    body = json.dumps({"input": HELLO}).encode()
    with running(workloads, slots=1, queue=1) as server, server.endless():
        with raw(server, f"content-length: {len(body)}", body):
            eventually(lambda: server.api.service.running == 2)
            with pytest.raises(openai.RateLimitError) as caught:
                server.sdk.audio.speech.create(model="tts-1", voice="ash", input=HELLO)
        assert eventually(lambda: server.receipts)[0].steps == 0
        assert server.api.service.running == 1
        eventually(lambda: server.metric("requests_total", status="499") == 1)
    assert (caught.value.code, caught.value.response.headers["retry-after"]) == ("overloaded", "1")


def test_a_body_that_is_too_large_or_too_slow_is_refused(workloads):
    with running(workloads, max_bytes=100, body_seconds=0.3) as server:
        assert server.http.post("/v1/audio/speech", content=iter([b" " * 60] * 2)).status_code == 413
        for length, status in ((10**9, b"413"), (50, b"408")):
            with raw(server, f"content-length: {length}") as connection:
                assert connection.recv(100).split()[1] == status


@pytest.mark.parametrize("stop", [lambda handle: handle.fail(RunError("It broke.")), lambda handle: handle.cancel()])
def test_audio_that_stops_short_never_looks_whole(server, stop):
    with server.endless() as response:
        stop(*handles(server))
        with pytest.raises(httpx.RemoteProtocolError):
            response.read()


def test_a_failure_in_mid_stream_is_an_event_that_the_sdk_raises(server):
    errors = server.metric("errors_total", code="run_failed")
    with server.sdk.chat.completions.create(**CHAT, stream=True, max_tokens=1500, temperature=0) as stream:
        handles(server)[0].fail(RunError("It broke."))
        with pytest.raises(openai.APIError, match="It broke"):
            list(stream)
    assert server.metric("errors_total", code="run_failed") == errors + 1


def test_a_failure_before_the_first_chunk_has_its_status(workloads):
    with running(workloads) as server:
        server.api.service._launch = lambda job, handle: handle.finish(KeyError("a private detail"))
        response = server.speak()
    assert (response.status_code, response.json()["error"]["type"]) == (500, "server_error")
    assert "private" not in response.text


def test_each_request_has_one_log_line_without_its_words_or_the_key(server, caplog):
    with caplog.at_level(logging.INFO, "zerostream.http"):
        responses = [
            server.speak(input="Private words."),
            server.speak(voice="private"),
            server.http.get("/v1/private?private", headers={"authorization": "Bearer private"}),
            server.http.get("/v1/models/private"),
            server.http.get("/v1/audio/speech"),
        ]
        server.settle()
    lines = [record.getMessage() for record in caplog.records if record.name == "zerostream.http"]
    expected = [(response.headers["x-request-id"], str(response.status_code)) for response in responses]
    assert [(line.split()[0], line.split()[3]) for line in lines] == expected
    assert [status for _, status in expected] == ["200", "400", "401", "404", "405"]
    assert "steps=3" in lines[0]
    assert not any(word in line.lower() for line in lines for word in ("private", KEY))


def test_the_metrics_count_what_happened(workloads):
    with running(workloads) as server:
        server.speak(), server.speak(), server.speak(voice="nobody")
        server.sdk.chat.completions.create(**CHAT, max_tokens=5, seed=1)
        server.settle()
        count = server.metric
        assert [count("requests_total", route="/v1/audio/speech", status=status) for status in ("200", "400")] == [2, 1]
        assert (count("steps_total", workload="speech"), count("steps_total", workload="text")) == (6, 5)
        assert count("errors_total") == count("errors_total", code="invalid_value") == 1
        assert count("first_chunk_seconds_count") == count("first_chunk_seconds_bucket", le="+Inf") == 3
        queued = sum(receipt.queue_ms for receipt in server.receipts) / 1e3
        assert count("queue_seconds_sum") == pytest.approx(queued)
        assert count("first_chunk_seconds_sum") > queued


def test_health_waits_for_the_models(workloads):
    with running(workloads) as server:
        server.api.state = STARTING
        before = httpx.get(f"{server.url}/health", trust_env=False)
        server.api.warm()
        after = httpx.get(f"{server.url}/health", trust_env=False)
        server.speak(), server.sdk.chat.completions.create(**CHAT, max_tokens=2)
        setups = [receipt.setup for receipt in server.receipts[-2:]]
    assert [(r.status_code, r.json()["status"]) for r in (before, after)] == [(503, "starting"), (200, "ready")]
    assert setups == [{}, {}]


def test_a_drain_waits_for_a_stream_but_not_for_an_idle_socket_and_takes_no_more(workloads):
    path = "/v1/text-to-speech/ryan/multi-stream-input"
    with running(workloads, drain_seconds=600) as server, ExitStack() as sockets:
        busy, idle = (sockets.enter_context(server.talk(path)) for _ in range(2))
        busy.send(context_id="a", text="Hello", max_frames=3)
        eventually(lambda: server.api.service.running)
        (drain := threading.Thread(target=server.api.drain)).start()
        eventually(lambda: server.http.get("/health").status_code == 503)
        idle.send(context_id="b", text="Hello")
        assert idle.until(bool)[0]["code"] == server.speak().json()["error"]["code"] == "shutting_down"
        assert drain.is_alive()
        busy.send(context_id="a", flush=True, close_context=True)
        assert busy.until(lambda message: message.get("isFinal"))[-3]["receipt"]["steps"] == 3
        drain.join(60)
        assert not drain.is_alive()


def test_a_drain_has_a_deadline_and_tells_those_whom_it_cuts_short(workloads):
    with running(workloads, drain_seconds=0.1) as server, server.endless(stream_format="sse") as response:
        (drain := threading.Thread(target=server.api.drain)).start()
        *_, last = filter(None, response.iter_lines())
        drain.join()
    assert json.loads(last.removeprefix("data: "))["error"]["code"] == "shutting_down"


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 401),
        ({"authorization": KEY}, 401),
        ({"authorization": f"Bearer {KEY[:-1]}"}, 401),
        ({"authorization": "Bearer clé".encode()}, 401),
        ({"cookie": f"zerostream-session={KEY}"}, 401),
        (BEARER, 200),
        ({"authorization": f"bearer {KEY}"}, 200),
        ({"authorization": "Bearer hf_token", "x-api-key": KEY}, 200),
        ({"xi-api-key": KEY}, 200),
    ],
)
def test_the_key_is_taken_from_each_of_its_headers(server, headers, status):
    assert httpx.get(f"{server.url}/v1/models", headers=headers, trust_env=False).status_code == status


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--replicas", "0"], "at least one replica"),
        (["--no-page", "--seed", "1"], "there is no page"),
        (["--no-page", "--port", "99999"], "Cannot listen"),
        (["--voices", "missing"], "no saved voices"),
        (["--drain-seconds", "-1"], "0 or more"),
        (["--idle-unload", "0"], "more than 0"),
        (["--allow-origin", "example.com"], "not an origin"),
    ],
)
def test_a_bad_flag_is_refused_before_any_model_loads(flags, words, capsys):
    assert main(["serve", "--models", "text=seeded-tiny", *flags]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line


def test_an_empty_key_is_refused_and_a_real_one_is_never_shown(monkeypatch):
    monkeypatch.setenv("ZEROSTREAM_API_KEY", KEY)
    assert Settings().api_key == KEY
    assert KEY not in repr(Settings())
    monkeypatch.setenv("ZEROSTREAM_API_KEY", "")
    with pytest.raises(RequestError, match="not empty"):
        Settings()
