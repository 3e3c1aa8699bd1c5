from types import SimpleNamespace

import pytest

pytest.importorskip("av")

from tests.calls import chat_server, trained_whisper
from tests.helpers import eventually
from zerostream.frontends.python_calls import ConversationModel
from zerostream.pipelines.conversation import listener
from zerostream.pipelines.conversation import messages as m
from zerostream.pipelines.conversation.thinking import ChatServer
from zerostream.serving.service import Service
from zerostream.workloads.speech.router import Router
from zerostream.workloads.text import Text
from zerostream.workloads.transcription.workload import Transcription

SPEECH, TEXT, DEAF = Router("seeded-tiny"), Text("seeded-tiny"), Transcription("seeded-tiny")
QUICK = {"turn_detection": "server_vad", "max_frames": 2, "max_tokens": 8, "seed": 1, "language": "en"}


def until(call, kind, count=1):
    events = []
    while count:
        events.append(event := call._handle.get(60))
        assert isinstance(event, kind) or not isinstance(event, m.Problem | m.CallEnded | None), events
        assert type(event).__name__ != "Step", events
        count -= isinstance(event, kind)
    return events


def of(events, kind):
    return [event for event in events if isinstance(event, kind)]


def settled(call):
    """The events up to the end of all that it has been sent."""
    call.send(m.Delete("nothing"))
    return until(call, m.Acknowledged)[:-1]


@pytest.fixture(scope="session")
def _services():
    return {}


@pytest.fixture
def assistant(_services, monkeypatch):
    """`call` has the scripted chat server unless `local`, and trained Whisper if it `hears`."""

    def call(hears=False, local=False, **parameters):
        whisper = trained_whisper() if hears else DEAF
        service = _services.setdefault(hears, Service({"transcription": whisper, "text": TEXT, "speech": SPEECH}))
        model = ConversationModel(service, None if local else ChatServer(chat.url, silent_seconds=made.patience))
        calls.append(model.call(**{**QUICK, **parameters}))
        return calls[-1]

    calls = []
    monkeypatch.setattr(listener, "MUTED_SECONDS", 600)  # or a slow machine would end turns
    with chat_server() as chat:
        yield (made := SimpleNamespace(call=call, chat=chat, patience=120))
        for each in calls:
            each.close()
    eventually(lambda: not any(service.running for service in _services.values()))
