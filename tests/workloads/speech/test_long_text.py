import random
import textwrap
import unicodedata
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.helpers import NONE, run, runner_for, snr_db
from zerostream.core.errors import RequestError
from zerostream.core.events import Status
from zerostream.media.text import LANGUAGE_CODES, LONGEST_SEGMENT, split, tidy
from zerostream.serving.jobs import StreamJob
from zerostream.workloads.speech import Speech
from zerostream.workloads.speech.codec.model import CodecState
from zerostream.workloads.speech.request import CAPACITY
from zerostream.workloads.speech.router import Router

pytest.importorskip("sentencex")

ENGLISH = "Dr. Smith, a well-known café owner, paid $3.50 for the lamp. Was it worth it? Nobody could say! "
CHINESE = "今天天气很好，我们一起去公园散步吧。你觉得怎么样？"
JAPANESE = "おはようございます。今日も一日がんばりましょう！"
KOREAN = "오늘은 날씨가 아주 좋습니다. 같이 공원에 갈까요? "


def segments(tmp_path, content):
    (tmp_path / "a.txt").write_bytes(content)
    return Router("seeded-tiny").request(file=tmp_path / "a.txt").segments


@pytest.mark.parametrize("sentences", [ENGLISH, CHINESE, JAPANESE, KOREAN])
def test_files_as_people_save_them_give_the_same_segments_of_whole_sentences(tmp_path, sentences):
    text = sentences * 20
    clean = segments(tmp_path, text.encode())
    assert len(clean) > 2
    assert all(segment.text[-1] in ".?!。？！" and not segment.text.endswith("Dr.") for segment in clean)
    for width in (19, 72):
        lines = textwrap.wrap(text, width)
        for ending in ("\n", "\r\n", "\r", " \r\n\t"):
            assert segments(tmp_path, (ending + ending.join(lines) + ending).encode("utf-8-sig")) == clean


def test_layout_does_not_count_towards_the_limit():
    text = (ENGLISH * 300)[:20_000]
    found = Router("seeded-tiny").request(text.replace(" ", "\r\n")).segments
    assert " ".join(each.text for each in found) == text.strip()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("Yes.\nCafé".encode("cp1252"), r"not UTF-8 \(see line 2\)"),
        ("Hello".encode("utf-16"), "not UTF-8"),
        ("Hello".encode("utf-16-le"), "not UTF-8"),
        (b"\xef\xbb\xbf\r\n", "text is empty"),
        (b"word " * 900_000, "4,499,999 characters, and the limit is 4,000,000"),
        (b"word " * 4_000_001, "too large"),
    ],
    ids=range(6),
)
def test_a_file_that_cannot_be_said_is_named(tmp_path, content, cause):
    with pytest.raises(RequestError, match=cause):
        segments(tmp_path, content)


def test_splitting_loses_and_repeats_nothing():
    chance = random.Random(0)
    parts = [
        *ENGLISH.split(),
        *CHINESE,
        *"“”「」()'\"…😀\u0301\n\t,;-",
        "  ",
        ". ",
        "...",
        "x" * 900,
        "語" * 300,
        "ß. İ",
    ]
    for _ in range(300):
        alphabet = chance.sample(parts, chance.randint(1, len(parts)))
        text = "a" + chance.choice(["", " "]).join(chance.choices(alphabet, k=chance.randint(1, 300)))[:4000]
        found = split(tidy(text), chance.choice(["auto", *LANGUAGE_CODES]))
        assert "".join("".join(found).split()) == "".join(unicodedata.normalize("NFC", text).split())
        assert all(0 < len(segment.encode()) <= LONGEST_SEGMENT for segment in found)


def test_a_sentence_that_is_too_long_is_broken_at_its_commas():
    found = split("one thing and then another, " * 60 + "at last.")
    assert len(found) > 3
    assert all(segment.endswith(",") for segment in found[:-1])


def three_short_segments(speech, **given):
    request = speech.request(ENGLISH * 11, seed=5, **given)
    assert len(request.segments) == 3
    return replace(request, segments=tuple(replace(each, cap=4) for each in request.segments), max_steps=12)


def test_segments_make_one_stream_that_reports_its_progress_and_every_cut(device, tuned):
    speech = Speech("seeded-tiny")
    runner, request = runner_for(speech, device), three_short_segments(speech)
    runner.engine.loop.audio_or_end = runner.engine.loop.audio_only
    said = [event.message for event in StreamJob("", request, tuned).run(runner) if isinstance(event, Status)]
    assert said == [f"Speaking segment {number} of 3…" for number in (1, 2, 3)]

    result, codec = run(runner, request, tuned), speech.networks.codec
    assert (result.chunks[-1].status, result.receipt.stop_reason) == (said[-1], "runaway_cap")
    assert "No end token came in segment 1, 2, 3 of 3" in result.receipt.notes[-1]
    assert snr_db(result.audio, codec.decode(torch.from_numpy(result.codes), CodecState(codec)).numpy()) > 40
    alone = replace(request, segments=request.segments[2:], max_steps=4, seed=request.seed + 2)
    np.testing.assert_array_equal(run(runner, alone, tuned).codes, result.codes[8:])

    receipt = run(runner, replace(request, max_steps=6), tuned).receipt
    assert (receipt.stop_reason, receipt.steps) == ("max_frames", 6)
    assert "limit of 6 frames, in segment 2 of 3" in receipt.notes[-1]


def test_an_end_token_ends_its_segment_and_not_the_text():
    speech = Speech("seeded-tiny")
    runner = runner_for(speech)
    runner.engine.loop.audio_or_end[2150] = 1e4
    receipt = run(runner, three_short_segments(speech)).receipt
    assert (receipt.stop_reason, receipt.steps, receipt.details["segments"]) == ("end_token", 6, 3)


def test_later_segments_of_a_designed_voice_continue_its_first(monkeypatch):
    speech = Speech("seeded-tiny-design")
    engine, request, prefills = runner_for(speech).engine, three_short_segments(speech, instruct="A low voice."), []
    frames = engine.loop.frames
    monkeypatch.setattr(engine.loop, "frames", lambda rows, *a, **k: prefills.append(rows) or frames(rows, *a, **k))
    made = list(engine.frames(replace(request, fixed_length=True), NONE))
    first, *later = prefills
    heard = engine.model.embed_frames(torch.stack([frame.codes for frame in made[:4]])) + engine.loop.padding
    for rows, segment in zip(later, request.segments[1:], strict=True):
        assert len(rows) == len(first) + len(segment.tokens) + 4
        torch.testing.assert_close(rows[: len(first) - 2], first[:-2])  # the description and the first text
        torch.testing.assert_close(rows[-4:], heard)


def test_the_largest_prompt_of_a_designed_voice_leaves_room_to_speak(voice_checkpoints):
    request = Speech(str(voice_checkpoints["voice_design"])).request(("A" * 798 + ". ") * 3, instruct="b" * 500)
    first, second, _ = request.segments
    assert CAPACITY - len(request.direction.prompt(second.tokens, first.tokens, first.cap)) > 700
