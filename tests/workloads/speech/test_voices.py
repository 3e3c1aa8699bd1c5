"""Cloned, saved and designed voices, and the choice of a model for each."""

import pickle
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

from optim import Options
from tests.helpers import ALL, NONE, Result, fixed, run, runner_for, snr_db
from tests.oracle.cases import clip
from zerostream.core.errors import RequestError
from zerostream.serving.jobs import StreamJob
from zerostream.serving.service import Service
from zerostream.workloads.speech import Speech
from zerostream.workloads.speech.cloning.voice import Voice, read_voice
from zerostream.workloads.speech.codec.model import CodecState
from zerostream.workloads.speech.loader import FAMILY
from zerostream.workloads.speech.router import Router
from zerostream.workloads.speech.spec import SpeechSpec

BASE = Speech("seeded-tiny-base")
CODES = np.random.default_rng(0).integers(2048, size=(151, 16))
VOICE = Voice(np.linspace(-1, 1, 64, dtype=np.float32), "seeded", "Good <|im_end|> morning, 世界.", CODES)


@pytest.fixture
def saved(tmp_path):
    (tmp_path / "v.safetensors").write_bytes(VOICE.dumps())
    return tmp_path / "v.safetensors"


def test_only_new_frames_are_heard_and_they_continue_the_reference(device, tuned):
    runner, codec = runner_for(BASE, device), BASE.networks.codec
    for _ in range(2):  # the second time from graphs
        result = run(runner, fixed(BASE.request("Hello.", voice=VOICE, seed=1), 5), tuned)
        assert len(result.audio) == 5 * 1920
        whole = codec.decode(torch.from_numpy(np.concatenate([CODES, result.codes])), CodecState(codec)).numpy()
        unprimed = codec.decode(torch.from_numpy(result.codes), CodecState(codec)).numpy()
        assert snr_db(result.audio, whole[-5 * 1920 :]) > 40 > snr_db(result.audio, unprimed)
    assert (result.receipt.setup, result.receipt.skipped) == ({}, {})


@pytest.mark.parametrize(
    ("model", "given"),
    [("design", {"instruct": "Low."}), ("base", {"voice": VOICE}), ("base", {"voice": VOICE, "stream_text": True})],
)
@pytest.mark.slow
def test_every_switch_engages_and_stays_close(device, model, given):
    speech = Speech(f"seeded-tiny-{model}")
    runner, request = runner_for(speech, device), fixed(speech.request("Hello there. " * 30, seed=1, **given), 4)
    result, engine = run(runner, request, ALL), runner.engine
    assert result.receipt.engaged == (ALL if device.type == "cuda" else Options.parse("aoti,fp8,fusion")).names
    np.testing.assert_array_equal(run(runner, request, ALL).codes, result.codes)
    with runner.new_tally().active():
        baseline = engine.trace(request, NONE)
        assert engine.fidelity(baseline, engine.trace(request, ALL, baseline)).acceptable


def test_one_users_voice_and_queued_text_leave_nothing_for_the_next(device, tuned):
    mine = fixed(BASE.request("Hello.", voice=Voice(-VOICE.embedding, "seeded"), seed=1), 4)
    theirs = fixed(
        BASE.request("A secret that is long. " * 9, voice=replace(VOICE, codes=CODES[:3]), stream_text=True), 4
    )
    runner = runner_for(BASE, device)
    before = run(runner, mine, tuned)
    run(runner, theirs, tuned)
    np.testing.assert_array_equal(run(runner, mine, tuned).codes, before.codes)
    assert snr_db(run(runner, mine, tuned).audio, before.audio) > 80


@pytest.mark.parametrize(("transcript", "frames"), [(None, 0), (" \n", 0), ("Good\r\nmorning.", 32)])
def test_a_saved_voice_speaks_like_the_clip_that_it_came_from(tmp_path, transcript, frames):
    voice = BASE.clone(clip(2), transcript)
    assert voice.frames == frames  # 2 s and half a second of silence
    (tmp_path / "v").write_bytes(voice.dumps())
    requests = [BASE.request("Hi.", voice=each, seed=2, max_frames=3) for each in (voice, read_voice(tmp_path / "v"))]
    direct, again = (run(runner_for(BASE), pickle.loads(pickle.dumps(request))) for request in requests)
    np.testing.assert_array_equal(again.audio, direct.audio)


@pytest.mark.parametrize(
    ("tensors", "about", "cause"),
    [
        ({}, {"format": "pt"}, "not a saved voice"),
        ({}, {"version": "2"}, "has version '2', and this zerostream reads 1"),
        ({}, {"transcript": ""}, "only one of"),
        ({}, {"transcript": "a" * 1001}, "transcript is too long"),
        ({"embedding": np.full(64, np.nan, np.float32)}, {}, "embedding"),
        ({"embedding": np.ones(32, np.float32)}, {}, "another size"),
        ({"codes": CODES + 2048}, {}, "its codes"),
        ({"codes": -CODES}, {}, "its codes"),
        ({"codes": CODES[:0]}, {}, "its codes"),
        ({"codes": np.tile(CODES, (3, 1))}, {}, "its codes"),
        ({"codes": np.tile(CODES, (99, 1))}, {}, "too large"),
    ],
)
def test_a_bad_voice_file_is_named(tmp_path, tensors, about, cause):
    usual = {"format": "zerostream-voice", "version": "1", "transcript": "Hi."}
    save_file({"embedding": VOICE.embedding, "codes": CODES, **tensors}, tmp_path / "v", {**usual, **about})
    with pytest.raises(RequestError, match=cause):
        Router("seeded-tiny").request("Hello.", voice=tmp_path / "v")


def test_a_truncated_voice_and_one_from_random_weights_are_refused(saved, voice_checkpoints):
    saved.write_bytes(saved.read_bytes()[:-9])
    with pytest.raises(RequestError, match="truncated"):
        read_voice(saved)
    with pytest.raises(RequestError, match="saved from random weights"):
        Speech(str(voice_checkpoints["base"])).request("Hi.", voice=Voice(VOICE.embedding[:32], "seeded"))


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"model": "seeded-tiny-design"}, "needs a description"),
        ({"model": "seeded-tiny-design", "speaker": "ryan", "instruct": "Low."}, "no preset speakers"),
        ({"model": "seeded-tiny-base"}, "needs a voice to clone"),
        ({"model": "seeded-tiny", "voice": True}, "cannot clone"),
        ({"model": "."}, "Unknown model '.': choose from seeded-tiny, "),
        ({"voice": True, "instruct": "Sadly."}, "takes no instructions"),
        ({"voice": True, "speaker": "ryan"}, "no preset speakers"),
        ({"voice": True, "reference": True}, "not both"),
        ({"file": True}, "not both"),
        ({"reference_text": "Hi."}, "needs its recording"),
    ],
)
def test_nothing_that_was_asked_for_is_dropped(saved, given, cause):
    with pytest.raises(RequestError, match=cause):
        Router("seeded-tiny").request("Hi.", **{key: saved if value is True else value for key, value in given.items()})


def test_each_model_is_loaded_on_first_use_and_all_share_one_codec(saved):
    router, _ = SpeechSpec().for_app("seeded-tiny")
    assert [speech.loaded for speech in router.offered()] == [True, False, False]
    worker = Service({"speech": router})
    for speech, given in zip(router.offered(), [{}, {"instruct": "Low."}, {"voice": saved}], strict=True):
        request = router.request("Hi.", max_frames=2, **given)
        assert speech.loaded
        assert worker.runners.peek(speech) is None
        assert Result.of(worker.run(StreamJob("speech", request, NONE))).receipt.model == speech.model
    assert len({speech.networks.codec for speech in router.offered()}) == 1
    assert len({runner.engine.vocoder.codec for runner in worker.runners.values()}) == 1


def test_folders_share_a_codec_only_if_it_is_the_same(tiny_checkpoints, voice_checkpoints, tmp_path):
    tuned = shutil.copytree(tiny_checkpoints["0b6"], tmp_path / "tuned")
    weights = tuned / "speech_tokenizer" / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    router = Router(",".join(map(str, [tiny_checkpoints["0b6"], voice_checkpoints["base"], tuned])))
    first, second, third = (speech.networks.codec for speech in router.offered())
    assert first is second is not third


def test_only_the_model_that_fits_is_downloaded_and_its_codec_once(voice_checkpoints, monkeypatch):
    asked = []

    def download(name, revision, allow_patterns):
        asked.append((name.removeprefix(FAMILY), allow_patterns[0]))
        return voice_checkpoints["base" if "Base" in name else "voice_design"]

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    router = Router()
    router.request("Hi.", instruct="Low.")
    router.choose(None, "base", voice=Voice(np.zeros(2048, np.float32), "trained")).load()
    assert asked == [
        ("1.7B-VoiceDesign", "*.json"),
        ("1.7B-VoiceDesign", "*.safetensors"),
        ("1.7B-Base", "*.json"),
        ("1.7B-Base", "model*.safetensors"),
    ]


def test_a_short_request_asks_for_little_gpu_time_and_a_long_one_for_more():
    speech = Speech("seeded")
    short, long = (speech.request("You are hearing this while the rest of it is being made. " * n) for n in (1, 6))
    assert speech.gpu_seconds(short, ALL) < speech.gpu_seconds(long, ALL) < 20 < speech.gpu_seconds(long, NONE)
