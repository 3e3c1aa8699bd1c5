"""A service at the other end of a pipe behaves as one that is here."""

import socket
import time
from dataclasses import dataclass
from types import SimpleNamespace

import pytest

from tests.helpers import Result, eventually
from zerostream import Overloaded, RequestError, RunError
from zerostream.serving.link import Host, LinkedService
from zerostream.serving.service import Service
from zerostream.workloads.speech.router import Router
from zerostream.workloads.text import Text

WORKLOADS = {"speech": Router("seeded-tiny"), "text": Text("seeded-tiny")}
ENDLESS = {"prompt": "Hi", "max_tokens": 1000, "seed": 1}


@pytest.fixture
def ends():
    one, other = socket.socketpair()
    here = Service(WORKLOADS)
    host = Host(here, one)
    linked = LinkedService(WORKLOADS, other, slots=2, queue=0)
    with one, other:
        yield SimpleNamespace(here=here, host=host, linked=linked, cut=lambda: one.shutdown(socket.SHUT_RDWR))
        one.shutdown(socket.SHUT_RDWR)
    eventually(lambda: not host.relays)


@dataclass
class Failing:
    kind: str
    workload, request = "text", None

    def run(self, runner):
        raise RequestError("Not that.") if self.kind == "known" else ValueError(lambda: "cannot be pickled")


@pytest.mark.parametrize("more", [{}, {"path": "batched"}, {"speed": 1.5}], ids=str)
def test_results_are_the_same(ends, more):
    asked = {"text": "Hello there.", "seed": 1, "max_frames": 4, **more}
    far, near = (Result.of(service.submit("speech", asked, "none")) for service in (ends.linked, ends.here))
    assert far.audio.tobytes() == near.audio.tobytes()
    assert far.receipt.steps == near.receipt.steps == 4


def test_text_is_streamed_in(ends):
    asked = {"text": "Hello there, you.", "seed": 1, "max_frames": 4, "stream_text": True}
    far = Result.of(ends.linked.submit("speech", {**asked, "text": list(asked["text"])}, "none"))
    assert far.audio.tobytes() == Result.of(ends.here.submit("speech", asked, "none")).audio.tobytes()


def test_a_reader_who_stops_holds_the_job_back_until_it_reads_again(ends):
    handle = ends.linked.submit("text", ENDLESS, "none")
    handle.read_ahead = 2
    (relay,) = eventually(lambda: list(ends.host.relays.values()))
    eventually(lambda: relay.stalled)
    time.sleep(0.2)
    held = len(handle._events)
    time.sleep(0.2)
    assert len(handle._events) == held
    for _ in range(held + 5):
        next(handle)
    handle.cancel()
    assert Result.of(handle).receipt.stop_reason == "cancelled"
    assert not ends.host.relays
    assert not ends.linked.running


def test_errors_cross_and_fail_their_job_alone(ends):
    with pytest.raises(RequestError, match="Not that"):
        list(ends.linked.start(Failing("known")))
    with pytest.raises(RunError, match="ValueError"):
        list(ends.linked.start(Failing("unknown")))
    assert Result.of(ends.linked.submit("text", {**ENDLESS, "max_tokens": 2}, "none")).receipt.steps == 2


def test_a_cut_pipe_fails_every_caller_and_cancels_every_job(ends):
    handles = [ends.linked.submit("speech", {"text": "and on " * 2000}, "none") for _ in range(2)]
    with pytest.raises(Overloaded):
        ends.linked.submit("speech", {"text": "One too many."})
    eventually(lambda: len(ends.host.relays) == 2)
    ends.cut()
    for handle in handles:
        with pytest.raises(RunError, match="has stopped"):
            list(handle)
    with pytest.raises(RunError, match="has stopped"):
        ends.linked.submit("text", ENDLESS)
    eventually(lambda: not ends.host.relays)
