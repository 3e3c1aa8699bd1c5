"""The app's start-up, against a mock hub."""

import asyncio
import math
import time
from types import SimpleNamespace

import httpx
import pytest
from huggingface_hub import constants

from tests.weights.mock_hub import DROP, TOKEN, Hub
from tests.workloads.text.folders import byte_level, edit, write_model
from zerostream.core.errors import CheckpointError
from zerostream.serving.catalogue import load_catalogue, served_models
from zerostream.weights import hub as client
from zerostream.workloads.text import DEFAULT_MODEL
from zerostream.workloads.text.model import SEEDED

CHAT, SPEECH = "acme/chat", "acme/speech"


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("chat"), byte_level())


@pytest.fixture
def hub(chat, tiny_checkpoints, tmp_path, monkeypatch):
    """Its `pauses` are those that we would have slept through. The client's own retries do not sleep either."""
    with Hub() as hub:
        hub.repositories, hub.pauses = {CHAT: chat, SPEECH: tiny_checkpoints["0b6"]}, []
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", "hf_stranger")
        monkeypatch.setattr(client, "time", SimpleNamespace(sleep=hub.pauses.append, monotonic=time.monotonic))
        monkeypatch.setattr("huggingface_hub.utils._http.time", SimpleNamespace(**{**vars(time), "sleep": float}))
        monkeypatch.setattr(client, "_gave_up", -math.inf)
        yield hub
        hub.shutdown()


def start(setting):
    return load_catalogue(served_models(setting))


@pytest.mark.parametrize("fault", [500, 503, 429, DROP])
@pytest.mark.parametrize("where", ["/revision/main", "/model.safetensors"])
def test_a_passing_fault_is_tried_again_after_longer_and_longer_pauses(hub, fault, where):
    hub.faults[where] = [fault] * (3 if where.endswith("main") else 15)  # more than the client itself sits out
    catalogue = start(f"text={CHAT}")
    assert (catalogue.workloads["text"].weights, catalogue.substitutions) == ("trained", {})
    assert len(hub.pauses) >= 2
    assert hub.pauses == [1, 2, 4, 8, 16][: len(hub.pauses)]


def test_an_outage_is_waited_for_once_and_the_app_starts_on_seeded_weights(hub, monkeypatch):
    monkeypatch.setitem(SEEDED, "seeded", SEEDED["seeded-tiny"])
    hub.faults["/revision/main"] = [503] * 100
    catalogue = start(f"text={CHAT}")
    assert catalogue.workloads["text"].weights == "seeded"
    assert "503" in catalogue.substitutions["text"]
    assert hub.pauses == [1, 2, 4, 8, 16]


def test_a_refusal_of_a_default_model_is_not_tried_again_and_the_app_starts(hub, monkeypatch):
    monkeypatch.setitem(SEEDED, "seeded", SEEDED["seeded-tiny"])
    hub.faults[""] = [403] * 100
    cause = start("text").substitutions["text"]
    assert all(part in cause for part in (DEFAULT_MODEL, "403", "HF_TOKEN"))
    assert hub.pauses == []


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ("text=acme/chatt", "acme/chatt .* no such model"),
        ("text=acme/chat@v7", "no revision 'v7'"),
        ("text=chat", "'chat' is not a folder"),
        (f"text={SPEECH}", "'qwen3_tts'.* not supported for text"),
        (f"text={CHAT},speech=acme/spech", "acme/spech"),
        (f"transcription={CHAT}", "'llama' is not supported for transcription"),
        ("video=acme/vidoe", "acme/vidoe"),
    ],
)
def test_a_mistake_in_the_last_model_fails_before_any_weights_are_downloaded(hub, last, message):
    with pytest.raises(CheckpointError, match=message):
        start(f"speech={SPEECH},{last}")
    assert hub.downloads("config.json")
    assert (hub.downloads(".safetensors"), hub.pauses) == ([], [])


def test_so_does_a_bad_setting_in_its_config(hub, tmp_path):
    hub.repositories[CHAT] = write_model(tmp_path / "chat", byte_level())
    edit(tmp_path / "chat" / "generation_config.json", num_beams=4)
    with pytest.raises(CheckpointError, match="num_beams"):
        start(f"speech={SPEECH},text={CHAT}")
    assert hub.downloads(".safetensors") == []


@pytest.mark.parametrize("kind", ["gated", "private"])
def test_a_closed_model_says_how_to_get_in_and_that_works(hub, monkeypatch, kind):
    getattr(hub, kind).add(CHAT)
    with pytest.raises(
        CheckpointError, match=f"{kind}.* accept its licence at https://huggingface.co/{CHAT}.* HF_TOKEN"
    ):
        start(f"speech={SPEECH},text={CHAT}")
    assert (hub.downloads(".safetensors"), hub.pauses) == ([], [])
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert start(f"text={CHAT}").workloads["text"].weights == "trained"


def test_offline_mode_asks_nothing_and_waits_for_nothing(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(CheckpointError, match="could not be downloaded"):
        client.Source.parse(CHAT, {}).fetch(["config.json"])
    assert (hub.asked, hub.pauses) == ([], [])


def test_the_app_starts_though_its_page_takes_longer_than_gradio_waits(hub):
    pytest.importorskip("gradio")
    from starlette.middleware import Middleware

    from tests.frontends.page.driving import launched

    delayed = []

    def slow(app):
        async def serve(scope, receive, send):
            if scope.get("path") == "/":
                delayed.append(scope["method"])
                await asyncio.sleep(3.5)
            await app(scope, receive, send)

        return serve

    with launched(start(f"text={CHAT}"), app_kwargs={"middleware": [Middleware(slow)]}) as site:
        assert httpx.get(site.url, timeout=120).status_code == 200
    assert "GET" in delayed
