"""Text that is streamed in."""

import random
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from tests.helpers import published, run, runner_for
from zerostream.core.errors import RequestError
from zerostream.core.events import Chunk, Ending
from zerostream.core.parameters import END, OPEN
from zerostream.media.text import LONGEST_SEGMENT, tidy
from zerostream.weights import seeded
from zerostream.workloads.speech import Speech, incoming, workload
from zerostream.workloads.speech import text_feed as script
from zerostream.workloads.speech.cloning.voice import Voice
from zerostream.workloads.speech.incoming import IncomingText, split_as_it_comes
from zerostream.workloads.speech.prompt import load_encoder

PARTS = [
    *("Hello", "don't", "Mr.", "world.", "Really?", "“Yes.”", "well-", "3.14", "1,000", "cafe\u0301", "a\u0316\u0301"),
    *(
        "今天天气很好",
        "，",
        "。",
        "！",
        "」",
        "\u1112\u1161\u11ab",
        "\u0995\u09c7\u09be",
        "😀",
        "\ufeff",
        "x" * 90,
        ",",
        "'",
    ),
    *(" " * 12),
    *("\n", "\r\n", "  ", "\n\n", "\t", "\u3000"),
]


@pytest.mark.parametrize("tokenizer", ["seeded", "published"])
def test_tokens_are_never_taken_back_and_segments_do_not_depend_on_the_pieces(tokenizer):
    encode = partial(seeded.encode, vocabulary=10**6)
    if tokenizer == "published":
        encode = load_encoder(published("qwen3-tts-tokenizer"))
    for seed in range(40):
        chance = random.Random(seed)
        parts = chance.sample(PARTS, chance.choice([3, 8, len(PARTS)]))
        text = "A" + "".join(chance.choices(parts, k=chance.choice([5, 200])))[:1200]
        whole, arriving, at = split_as_it_comes(text), IncomingText(encode), 0
        tokens = [encode(segment) for segment in whole]
        while at < len(text):
            arriving.add(text[at : (at := at + chance.choice([1, 1, 2, 9]))])
            assert arriving.tokens == tokens[len(arriving.segments)][: len(arriving.tokens)], (seed, text[:at])
        arriving.end()
        assert arriving.segments == whole, seed
        assert "".join(whole).replace(" ", "") == tidy(text).replace(" ", "")
        assert all(0 < len(segment.encode()) <= LONGEST_SEGMENT for segment in whole)


def test_a_long_text_is_cut_at_sentences():
    sentence = "Mr. Smith walked slowly along the river until night fell."
    assert split_as_it_comes(f"{sentence} " * 10) == [" ".join([sentence] * count) for count in (7, 3)]


def fed(engine, request, options, pieces, eager):
    """`eager` steps as far as it can after each piece. Otherwise the text is always ahead."""
    session, pieces, chunks = engine.open(request, options), [*pieces, END], []
    try:
        while True:
            if pieces and (session.waiting or not eager):
                session.send(pieces.pop(0))
            for event in [] if session.waiting else engine.step([session], options)[0]:
                assert not isinstance(event, Exception), event
                if isinstance(event, Ending):
                    return np.concatenate([chunk.samples for chunk in chunks]), event
                chunks += [event] * isinstance(event, Chunk)
    finally:
        engine.close(session)


@pytest.mark.parametrize("mode", ["", "-design", "-base"])
def test_any_pieces_at_any_pace_make_the_samples_of_the_whole_text(device, tuned, mode, monkeypatch):
    """Three short segments, each of which runs to its cap."""
    monkeypatch.setattr(incoming, "_ENDS", [(12, incoming._ENDS[0][1])])
    for module in (script, workload):
        monkeypatch.setattr(module, "runaway_cap", lambda tokens, *_: tokens + 3)
    speech, text = Speech(f"seeded-tiny{mode}"), "Hello there, friend. How are you today? Fine"
    codes = np.random.default_rng(0).integers(2048, size=(4, 16))
    given = {
        "": {},
        "-design": {"instruct": "A low voice."},
        "-base": {"voice": Voice(np.ones(64, np.float32), "seeded", "Oh no", codes)},
    }[mode]
    runner = runner_for(speech, device)
    whole = run(runner, speech.request(text, seed=3, stream_text=True, **given), tuned)
    assert (whole.receipt.details["segments"], whole.receipt.stop_reason) == (3, "runaway_cap")
    request, words = speech.request(OPEN, seed=3, **given), [f"{word} " for word in text.split()]
    for pieces, eager in ((text, True), (words, False)):
        audio, ending = fed(runner.engine, request, tuned, pieces, eager)
        np.testing.assert_array_equal(audio, whole.audio)
        assert ending.stop_reason == "runaway_cap"


def test_the_end_token_waits_for_all_the_text():
    speech = Speech("seeded-tiny")
    runner, request = runner_for(speech), speech.request("One two three four five", stream_text=True)
    runner.engine.loop.audio_or_end[2150] = 1e4
    assert run(runner, request).receipt.steps == 5
    assert run(runner, replace(request, direction=replace(request.direction, stream_text=False))).receipt.steps == 2


@pytest.mark.parametrize(
    ("pieces", "message"),
    [([], "is empty"), ([" ", "\n"], "is empty"), (["Hi", 4], "must be a string"), (["word " * 999] * 5, "too long")],
)
def test_bad_pieces_are_refused(pieces, message):
    def send():
        arriving = IncomingText(lambda text: [])
        for piece in pieces:
            arriving.add(piece)
        arriving.end()

    with pytest.raises(RequestError, match=message):
        send()
