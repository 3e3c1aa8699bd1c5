"""OpenAI's SDK against whisper-tiny's trained weights."""

import re
import tempfile

import numpy as np
import openai
import pytest
from openai.types.audio import TranscriptionVerbose, TranslationVerbose

from tests.frontends.http.running import running
from tests.workloads.speech.recordings import AUSTEN, save
from zerostream.media.recordings import read_recording
from zerostream.workloads.transcription import Transcription

WORDS = "rather selfish"


@pytest.fixture(scope="module")
def server():
    whisper = Transcription("openai/whisper-tiny")
    whisper.load()
    with running({"transcription": whisper}) as server:
        yield server
        server.settle()


def transcribe(server, **fields):
    return server.sdk.audio.transcriptions.create(**{"file": AUSTEN, "model": "whisper-1", **fields})


def test_every_format_has_the_same_words(server):
    verbose = transcribe(server, response_format="verbose_json", timestamp_granularities=["segment"])
    assert WORDS in verbose.text
    assert (verbose.language, verbose.duration, verbose.receipt["weights"]) == ("english", 5.3, "trained")
    assert "".join(segment.text for segment in verbose.segments).strip() == verbose.text
    assert verbose.segments[0].start < 1 < 4 < verbose.segments[-1].end <= verbose.duration

    assert transcribe(server, model="gpt-4o-transcribe", language="en", temperature=0).text == verbose.text
    assert transcribe(server, model="openai/whisper-tiny", response_format="text") == verbose.text + "\n"
    for format, start in (("srt", "1\n00:00:00,"), ("vtt", "WEBVTT\n\n00:00:00.")):
        written = transcribe(server, response_format=format)
        assert written.startswith(start)
        assert " ".join(re.sub(r"(?m)^(\d+|.* --> .*|WEBVTT)$", "", written).split()) == verbose.text

    *deltas, done = transcribe(server, stream=True)
    assert {each.type for each in deltas} == {"transcript.text.delta"}
    assert (done.type, done.text) == ("transcript.text.done", "".join(each.delta for each in deltas))
    assert done.text == verbose.text


def test_word_times_and_translations_have_the_sdks_types(server):
    asked = {"file": AUSTEN, "model": "whisper-1", "response_format": "verbose_json"}
    raw = server.sdk.audio.transcriptions.with_raw_response.create(**asked, timestamp_granularities=["word"])
    verbose = TranscriptionVerbose.model_validate_json(raw.text, strict=True)
    assert " ".join(word.word for word in verbose.words) == verbose.text
    assert [word.start for word in verbose.words] == sorted({word.start for word in verbose.words})
    assert all(-1 < each.avg_logprob < 0 < each.no_speech_prob < 0.3 for each in verbose.segments)

    raw = server.sdk.audio.translations.with_raw_response.create(**asked)
    translated = TranslationVerbose.model_validate_json(raw.text, strict=True)
    assert (translated.task, WORDS in translated.text) == ("translate", True)


def test_a_long_upload_is_heard_from_the_disk_and_then_removed(server, tmp_path, monkeypatch):
    late = np.concatenate([np.zeros(24_000 * 130), read_recording(AUSTEN, 24_000, 30)])
    file = save(tmp_path / "late.wav", late)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert transcribe(server, file=file, response_format="srt").startswith("1\n00:02:10,")
    assert list(tmp_path.iterdir()) == [file]


def test_our_own_settings_are_extra_fields(server):
    own = {"use": "fusion", "seed": 7, "reference_text": "words that nobody said"}
    receipt = transcribe(server, response_format="verbose_json", prompt="", extra_body=own).receipt
    assert (receipt["engaged"], receipt["seed"]) == (["fusion"], 7)
    assert receipt["word_error_rate"] > 1


@pytest.mark.parametrize(
    ("fields", "status", "named"),
    [
        ({"model": "parakeet"}, 404, "parakeet"),
        ({"file": ("a.mp3", b"not audio")}, 400, "not audio"),
        ({"language": "xx"}, 400, "'xx'"),
        ({"temperature": "warm"}, 400, "temperature must be a number"),
        ({"response_format": "diarized_json"}, 400, "response_format"),
        ({"response_format": "srt", "stream": True}, 400, "cannot be srt"),
        ({"timestamp_granularities": ["word", "segment"]}, 400, "needs the response_format verbose_json"),
        ({"timestamp_granularities": ["letter"]}, 400, "must be one of segment, word"),
        ({"extra_body": {"vad": "maybe"}}, 400, "vad must be true or false"),
        ({"extra_body": {"track": 2}}, 400, "no track 2"),
        ({"include": ["logprobs"]}, 400, "include"),
        ({"file": ("a.wav", bytes(2_000_000))}, 413, "2 MB"),
    ],
    ids=range(12),
)
def test_what_cannot_be_done_is_refused_by_name_before_any_run(server, fields, status, named, monkeypatch):
    monkeypatch.setenv("ZEROSTREAM_UPLOAD_MB", "1")
    before = len(server.receipts)
    with pytest.raises(openai.APIStatusError, match=named) as caught:
        transcribe(server, **fields)
    assert (caught.value.status_code, len(server.receipts)) == (status, before)


@pytest.mark.parametrize(
    "body",
    [
        {"json": {"file": str(AUSTEN)}},
        {"data": {"file": str(AUSTEN)}},
        {"content": b"--a\r\nbroken", "headers": {"content-type": "multipart/form-data; boundary=a"}},
        {"content": b"", "headers": {"content-type": "multipart/form-data"}},
        {"files": [("file", b"a"), ("file", b"b")]},
    ],
)
def test_a_file_must_be_uploaded_and_is_never_named(server, body):
    response = server.http.post("/v1/audio/transcriptions", **body)
    assert (response.status_code, response.json()["error"]["type"]) == (400, "invalid_request_error")
    assert "file" in response.json()["error"]["message"]
