"""When a turn starts and ends."""

import asyncio
import os
from unittest.mock import ANY

import numpy as np
import pytest

from tests.calls import RATE, quiet, spoken, turn
from tests.helpers import eventually
from tests.pipelines.conversation.conftest import of, settled, until
from zerostream.pipelines.conversation import listener
from zerostream.pipelines.conversation import messages as m
from zerostream.pipelines.conversation.transcriber import TurnWords
from zerostream.serving import pipelines
from zerostream.workloads.transcription import smart_turn


def seconds(name):
    return len(turn(name)) / RATE


def edges(events):
    return [event.seconds for event in of(events, m.SpeechStarted | m.SpeechStopped)]


def test_a_turn_has_its_prefix_and_its_silence_however_the_audio_is_cut(assistant):
    audio, found, chance = spoken(1, "weather", 1.5, "story", 1), [], np.random.default_rng(0)
    for cuts in ([], sorted(chance.integers(len(audio), size=60))):
        call = assistant.call(responds=False, prefix_ms=200, silence_ms=600)
        for start, end in zip([0, *cuts], [*cuts, len(audio)], strict=True):
            call.hear(audio[start:end])
        found.append(edges(settled(call)))
    second = 2.5 + seconds("weather")
    assert found[0] == found[1]
    assert found[0] == pytest.approx([0.8, second - 0.9, second - 0.2, second + seconds("story") + 0.6], abs=0.2)


def test_work_that_began_at_a_pause_is_held_and_is_dropped_if_the_caller_goes_on(assistant):
    call = assistant.call(hears=True, silence_ms=1500)
    call.hear(spoken(0.5, "story", 0.6))
    eventually(lambda: assistant.chat.bodies)
    assert not of(settled(call), m.AnswerStarted | m.AnswerText | m.AnswerSound | m.SpeechStopped)
    call.hear(spoken("recall", 2))
    events = until(call, m.AnswerSound)
    assert assistant.chat.left.acquire(timeout=60)
    (heard,) = of(events, m.Transcribed)
    assert ("story" in heard.text, "name" in heard.text, len(of(events, m.AnswerStarted))) == (True, True, 1)


def test_an_answer_that_is_ready_at_the_end_of_the_turn_is_the_one_that_is_sent(assistant):
    call = assistant.call(silence_ms=1500)
    call.hear(spoken(0.5, "weather", 0.6))
    eventually(lambda: assistant.chat.bodies)
    call.hear(spoken(1.2))
    receipt = until(call, m.AnswerDone)[-1].receipt
    assert (len(assistant.chat.bodies), receipt.detection) == (1, "server_vad")
    assert 0 < receipt.work_ms < receipt.detection_ms <= receipt.answered_ms


def test_a_short_yes_is_a_turn_and_noises_are_not(assistant):
    noise, call = np.random.default_rng(0).normal(0, 0.4, RATE).astype(np.float32), assistant.call(hears=True)
    burst = noise[: RATE // 3] * np.exp(-np.linspace(0, 6, RATE // 3, dtype=np.float32))
    call.hear(spoken(0.5, burst, 1, noise[:40], 1, noise / 8, 1, np.sin(np.arange(RATE // 2) / 4) / 4, 1))
    assert [type(event) for event in settled(call)] == [m.CallStarted]
    call.hear(spoken("yes", 1))
    assert of(until(call, m.AnswerDone), m.Transcribed)[0].text.lower().strip(".!") == "yes"


@pytest.mark.parametrize(
    ("text", "voiced", "says"),
    [("Stop!", 0.2, True), ("No.", 0.1, True), ("Thank you.", 0.4, True), ("Thank you.", 0.1, False)]
    + [(murmur, 0.4, False) for murmur in ("", "Mm-hmm.", "Uh-huh", "Ahem!", "you", "Thanks for watching, all of you")],
)
def test_what_counts_as_words_in_a_short_sound(text, voiced, says):
    assert TurnWords(text).says_something(voiced, playing=True) == says
    assert TurnWords(text).says_something(voiced, playing=False) == (says or text in ("Mm-hmm.", "Uh-huh"))


@pytest.mark.parametrize(("finished", "waited"), [(0.9, 0.2), (0.1, 2)])
def test_semantic_detection_waits_only_for_a_turn_that_sounds_unfinished(assistant, monkeypatch, finished, waited):
    monkeypatch.setattr(smart_turn, "find", lambda: ("weights", None))
    monkeypatch.setattr(smart_turn, "finished", lambda weights, samples: finished)
    call = assistant.call(turn_detection="semantic_vad", eagerness="high", responds=False)
    call.hear(spoken(0.5, "recall", 3))
    assert edges(settled(call))[1] == pytest.approx(0.5 + seconds("recall") + waited, abs=0.15)


def test_without_smart_turns_weights_a_call_says_that_it_uses_silence(assistant, monkeypatch, tmp_path):
    monkeypatch.setenv(smart_turn.SETTING, str(tmp_path))
    settings = assistant.call(turn_detection="semantic_vad").settings
    assert (settings.given.turn_detection, smart_turn.FILE in settings.notes[0]) == ("server_vad", True)


def test_a_manual_turn_ends_at_its_commit_and_an_empty_one_is_refused(assistant):
    call = assistant.call(turn_detection="manual")
    call.hear(spoken("story", 0.3))
    call.send(m.Clear(), m.Commit(tag="mine"))
    assert until(call, m.Problem)[-1] == m.Problem("input_audio_buffer_commit_empty", ANY, "mine")
    call.hear(spoken(3, "recall", 2, "recall"))
    assert settled(call) == []
    call.commit()
    events = until(call, m.AnswerDone)
    assert (edges(events), events[-1].status) == ([], "completed")
    assert of(events, m.Transcribed)[0].seconds == pytest.approx(2.3 + 2 * seconds("recall"), abs=0.15)


def test_a_turn_ends_when_the_microphone_is_muted_and_at_its_limit(assistant, monkeypatch):
    monkeypatch.setattr(listener, "MAX_TURN_SECONDS", 2)
    monkeypatch.setattr(listener, "MUTED_SECONDS", 1.5)
    call = assistant.call(responds=False)
    call.hear(turn("austen")[: round(3.5 * RATE)])
    lengths = [event.seconds for event in of(until(call, m.Transcribed, 2), m.Transcribed)]
    assert lengths == pytest.approx([2, 1.5], abs=0.1)


def test_words_are_shown_once_they_are_stable_and_never_taken_back(assistant):
    call, events = assistant.call(hears=True, transcribes_only=True), []
    loop = pipelines._loop_of(os.getpid())
    for second in np.array_split(turn("austen"), 5):
        call.hear(second)
        events += settled(call)
        eventually(lambda: not any(task.get_coro().__name__ == "_guess" for task in asyncio.all_tasks(loop)))
    events += settled(call)
    early = "".join(event.text for event in of(events, m.Words))
    call.hear(quiet(1))
    events += until(call, m.Transcribed)
    assert early.lower().startswith("unless to be")
    assert len("".join(event.text for event in of(events, m.Words)).split()) == len(events[-1].text.split()) > 10
