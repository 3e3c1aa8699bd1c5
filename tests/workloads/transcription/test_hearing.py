"""The host's side, with the tokens dictated: retries, doubts, and the memory that a long recording takes."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers.models.whisper.generation_whisper import _dynamic_time_warping, _median_filter

from tests.workloads.speech.recordings import AUSTEN, save
from zerostream.media.recordings import read_recording
from zerostream.media.subtitles import Word
from zerostream.workloads.transcription import Transcription
from zerostream.workloads.transcription.alignment import likeness, split_words, tightened, warp
from zerostream.workloads.transcription.passages import Passage, SpeechSpan
from zerostream.workloads.transcription.reading import Reading
from zerostream.workloads.transcription.transcript import Transcript

pytest.importorskip("av")
SOUND, LOOP, UNLIKELY, SILENCE = (range(9), -0.1, 0.01), ([5] * 80, -0.1, 0.01), (range(9), -2, 0.01), ([1], -2, 0.9)
"""A window's words, their log-probability, and the probability of no speech."""


@pytest.fixture(scope="module")
def tiny():
    return Transcription("seeded-tiny")


def hear(tiny, results, **settings):
    """The attempts that were asked for, and the ending."""
    request, vocabulary = tiny.request(AUSTEN, "en", vad=False, **{"seed": 0, **settings}), tiny.vocabulary
    transcript, attempts = Transcript(replace(request, max_steps=999), vocabulary, 80, tiny.error_rate), []
    for attempt, (words, logprob, silence) in zip(transcript.next_hearing().attempts(None), results, strict=True):
        stamp = vocabulary.first_timestamp
        for token in (vocabulary.languages["en"], stamp + 50, *words, stamp + 200, vocabulary.end):
            attempt.take(token, logprob, np.log(silence))
        attempts.append(attempt)
    assert transcript.next_hearing() is None
    return attempts, transcript.events()[-1]


def test_a_window_that_loops_or_is_unlikely_is_tried_again_warmer(tiny):
    attempts, ending = hear(tiny, [LOOP, UNLIKELY, SOUND])
    assert [attempt.temperature for attempt in attempts] == [0, 0.2, 0.4]
    (segment,) = ending.details["segments"]
    assert (segment["tokens"], segment["temperature"], segment["avg_logprob"]) == (list(range(9)), 0.4, -0.1)
    assert (ending.details["retries"], ending.details["doubtful"], ending.note) == (2, [], None)
    keys = [[each.key for each in hear(tiny, [LOOP, LOOP, SOUND], seed=seed)[0]] for seed in (1, 1, 2)]
    assert keys[0] == keys[1]
    assert len({*keys[1], *keys[2]}) == 6


def test_what_stays_doubtful_is_the_best_try_and_is_named(tiny):
    _, ending = hear(tiny, [LOOP, UNLIKELY, (range(4), -1.5, 0.01), LOOP, UNLIKELY, LOOP])
    assert ending.details["segments"][0]["tokens"] == [0, 1, 2, 3]
    assert ending.details["doubtful"] == [{"start": 1, "end": 4, "reason": "is unlikely"}]
    assert ending.note == "The words are doubtful from 0:01 to 0:04."
    assert hear(tiny, [LOOP], retries=False)[1].details["doubtful"][0]["reason"] == "repeats itself"


BARE = "the ferry left at dawn and the gulls rose from the quay as its horn sounded"
MENDED = "The ferry left at dawn, and the gulls rose from the quay as its horn sounded."


@pytest.mark.parametrize(
    ("tries", "settings", "text"),
    [
        ([BARE, MENDED], {}, MENDED),
        ([BARE, "The ferry left at dawn."], {}, BARE),
        ([BARE, BARE.replace("quay", "key")], {}, BARE),
        ([MENDED], {}, MENDED),
        (["the ferry left at dawn"], {}, "the ferry left at dawn"),
        *(([BARE], settings, BARE) for settings in ({"prompt": "no stops"}, {"retries": False}, {"language": "fr"})),
    ],
)
def test_a_window_in_bare_lower_case_is_heard_again_after_a_punctuated_prompt(tiny, tries, settings, text):
    words = sorted({word for each in tries for word in each.split()})
    vocabulary = replace(tiny.vocabulary, decode=lambda tokens: "".join(f" {words[token]}" for token in tokens))
    request = tiny.request(AUSTEN, **{"language": "en", "vad": False, **settings})
    transcript, stamp = (
        Transcript(replace(request, max_steps=999), vocabulary, 80, tiny.error_rate),
        vocabulary.first_timestamp,
    )
    for number, (attempt, said) in enumerate(zip(transcript.next_hearing().attempts(None), tries, strict=True)):
        assert (attempt.opening[0][0] == vocabulary.previous) == bool(number or "prompt" in settings)
        for token in (vocabulary.languages["en"], stamp, *map(words.index, said.split()), stamp + 200, vocabulary.end):
            attempt.take(token, -0.1, -5)
    assert transcript.next_hearing() is None
    details = transcript.events()[-1].details
    assert (details["text"], details["windows"], details["retries"]) == (text, 1, len(tries) - 1)


def test_unlikely_words_where_whisper_hears_no_speech_are_dropped(tiny):
    assert hear(tiny, [SILENCE])[1].details["text"] == ""


@pytest.mark.parametrize(("again", "kept"), [(range(20, 29), True), (range(20, 22), False), (range(9), False)])
def test_speech_that_got_no_words_is_heard_alone_and_kept_if_it_says_something_new(tiny, again, kept):
    passage = Passage(np.ones(20 * 16_000, np.float32), 70 * 16_000, (SpeechSpan(0, 20 * 16_000, 50 * 16_000),))
    request, stamp = replace(tiny.request(AUSTEN, "en"), sound=(passage,)), tiny.vocabulary.first_timestamp
    transcript, heard = Transcript(request, tiny.vocabulary, 80, tiny.error_rate), []

    def align(tokens, opening, positions):
        """The first window's words come in its second half."""
        start = 500 if len(heard) == 1 else 0
        return [*range(start, start + 10 * (len(tokens) - opening), 10)]

    for attempt, words in zip(transcript.next_hearing().attempts(align), [range(9), again], strict=True):
        heard.append(len(attempt.window.samples) // 16_000)
        for token in (tiny.vocabulary.languages["en"], stamp, *words, stamp + 1000, tiny.vocabulary.end):
            attempt.take(token, -0.1, -5)
    assert transcript.next_hearing() is None
    segments = transcript.events()[-1].details["segments"]
    assert heard == [20, 10]
    assert [(each["start"], each["tokens"]) for each in segments] == [(50, list(again))] * kept + [(60, list(range(9)))]


def test_first_words_that_took_in_a_pause_are_moved_up_to_the_rest():
    words = [Word(0, 3, " Her"), Word(3, 6, " teacher"), Word(6, 6.3, " sang"), Word(6.3, 8, " loudly")]
    assert [word.start for word in tightened(words)] == pytest.approx([4.88, 5.28, 6, 6.3])
    assert tightened(long := [Word(0, 1.1, " Unfortunately,")]) == long


@pytest.mark.parametrize(
    ("text", "start"), [("That is", 22), ("much. That is", 22), ("very much That", 0.9), ("Yes. That", 0.9)]
)
def test_a_word_that_opens_a_phrase_goes_with_the_speech_after_a_pause_that_was_taken_out(text, start):
    spans = SpeechSpan(0, 16_000, 0), SpeechSpan(32_000, 48_000, 20 * 16_000)
    times = [(0.5, 0.9), (0.9, 2.05), (2.05, 2.3)][-len(text.split()) :]
    words = [Word(*each, f" {word}") for each, word in zip(times, text.split(), strict=True)]
    assert Passage(np.zeros(48_000, np.float32), 0, spans).placed(words)[-2].start == start


def test_the_alignment_is_that_of_transformers():
    for tokens, positions in ((2, 9), (30, 200), (40, 25)):
        attention = torch.randn(5, tokens, positions).softmax(-1)
        standard = (attention - attention.mean(1, keepdim=True)) / attention.std(1, keepdim=True, correction=0)
        expected = _median_filter(standard[None], 7)[0].mean(0)
        assert (likeness(attention.split([2, 3])) - expected).abs().max() < 1e-4
        scores = (expected + 0.01 * torch.randn(tokens, positions)).double().numpy()  # with no ties
        rows, columns = _dynamic_time_warping(-scores)
        assert warp(scores) == columns[np.diff(rows, prepend=-1) > 0].tolist()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            " He said, \"Mr. O'Neil owes $1,200.50 - doesn't he?\"",
            "He|said,|\"Mr.|O'Neil|owes|$1,200.50 -|doesn't|he?\"",
        ),
        (" ¿Qué? Oui ! « Très » bien", "¿Qué?|Oui !|« Très »|bien"),
        ("鸚「鵡」。", "鸚|「鵡」。"),
    ],
)
def test_words_keep_their_punctuation_and_whole_characters(whisper_tiny, text, expected):
    vocabulary = whisper_tiny.vocabulary
    words = split_words(vocabulary.encode(text), vocabulary.decode, " " in text)
    assert "".join(word.text for word in words) == text
    assert "|".join(word.text.strip() for word in words) == expected


@pytest.mark.parametrize("vad", [True, False])
def test_ten_times_the_length_is_read_in_the_same_memory(tiny, tmp_path, vad):
    speech = np.resize(read_recording(AUSTEN, 24_000, 30), 130 * 24_000)
    content, peaks = save(tmp_path / "a.mp2", speech, "mp2", 16_000).read_bytes(), []
    for copies in (1, 10):
        (file := tmp_path / f"{copies}.mp2").write_bytes(content * copies)
        reading = Reading(tiny.request(file).sound, vad, 80)
        tracemalloc.start()
        heard = sum(len(passage.samples) for passage in reading.passages())
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert heard / 16_000 == pytest.approx(130 * copies, rel=0.02)
    assert 1e6 < peaks[1] < 1.25 * peaks[0]
