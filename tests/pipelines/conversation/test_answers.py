"""Answers, interruptions, the history, and a call's place among others."""

import gc
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import zerostream
from tests.calls import STORY, WEATHER, spoken
from tests.helpers import eventually
from tests.pipelines.conversation.conftest import DEAF, QUICK, SPEECH, TEXT, of, settled, until
from zerostream import Overloaded, RequestError
from zerostream.frontends.python_calls import ConversationModel
from zerostream.pipelines.conversation import history, pipeline
from zerostream.pipelines.conversation import messages as m
from zerostream.pipelines.conversation.history import History, as_messages
from zerostream.serving.service import Service
from zerostream.workloads.text import Text


def said(events):
    return "".join(event.text for event in of(events, m.AnswerText))


def answer(call, text):
    call.type(text)
    return until(call, m.AnswerDone)


@pytest.mark.parametrize("voice", [{"speaker": "ryan"}, {"speed": 1.5, "path": "batched"}])
def test_an_answer_sounds_as_its_plain_text_does_through_the_python_api(assistant, voice):
    events = answer(assistant.call(max_frames=6, **voice), "echo # Hi\n*there*, [you](http://a.example)! 🎉")
    assert said(events) == "hi. there, you!"
    alone = zerostream.load("speech", "seeded-tiny").stream(
        iter([said(events)]), seed=events[-1].receipt.seed, max_frames=6, **voice
    )
    found, expected = (
        np.concatenate([chunk.samples for chunk in chunks])
        for chunks in ([e.chunk for e in of(events, m.AnswerSound)], alone)
    )
    assert np.array_equal(found, expected)


def test_a_turn_has_one_deadline_and_its_transcript_and_lone_first_frame_are_held(assistant, monkeypatch):
    started, start = {}, Service.start_child

    def noting(service, workload, request, options, priority, deadline):
        started[workload] = request, deadline
        return start(service, workload, request, options, priority, deadline)

    monkeypatch.setattr(Service, "start_child", noting)
    call = assistant.call(local=True)
    call.hear(spoken(0.5, "name", 1))
    until(call, m.AnswerDone)
    (heard, _, said), deadlines = zip(*map(started.get, ("transcription", "text", "speech")), strict=True)
    assert len(set(deadlines)) == 1
    assert heard.prebuffer > heard.max_steps
    assert said.prebuffer == 2


def test_a_turns_receipt_has_each_stage_and_switches_can_change_in_mid_call(assistant):
    call, receipts = assistant.call(local=True, use="none"), []
    for use in ("none", "fusion"):
        call.update(use=use)
        call.hear(spoken(0.3, "recall", 0.8))
        receipts.append(until(call, m.AnswerDone)[-1].receipt.to_json())
    assert [each["engaged"] for each in receipts] == [
        dict.fromkeys(("transcription", "text", "speech"), on) for on in ([], ["fusion"])
    ]
    for each in receipts:
        stages = [each[f"{name}_ms"] for name in ("transcription", "first_token", "first_sound")]
        assert min(stages) > 0
        assert each["answered_ms"] >= each["work_ms"] + sum(stages) - 0.5


def test_speech_stops_every_model_and_the_history_keeps_what_was_heard(assistant):
    call = assistant.call(max_frames=None)
    call.type("A story.")
    events = until(call, m.AnswerSound, 3)
    call.hear(spoken("weather"))
    events += until(call, m.AnswerDone)
    assert (events[-1].status, events[-1].reason, events[-1].items[0].status) == (
        "cancelled",
        "turn_detected",
        "incomplete",
    )
    started = events.index(of(events, m.SpeechStarted)[0])
    assert of(events[started:], m.AnswerSound | m.AnswerText) == []
    assert assistant.chat.left.acquire(timeout=60)
    eventually(lambda: call._service.running == 1)

    call.send(m.Truncate(events[-1].items[0].id, 0.4))
    assert until(call, m.Acknowledged)[-1].item.text == "Once"
    call.update(max_frames=2)
    call.hear(spoken(1))
    until(call, m.AnswerDone)
    assert [message["content"] for message in assistant.chat.bodies[-1]["messages"][1:3]] == ["A story.", "Once…"]


def test_a_client_that_does_not_truncate_is_taken_to_have_played_by_the_clock(assistant, monkeypatch):
    monkeypatch.setattr("zerostream.pipelines.conversation.dialogue.time", type("", (), {"perf_counter": lambda: 1}))
    call = assistant.call(max_frames=25)
    (item,) = answer(call, f"echo {STORY}")[-1].items
    call.hear(spoken(0.5, "weather"))
    call.send(m.Retrieve(item.id))
    kept = until(call, m.Acknowledged)[-1].item
    assert (item.seconds, kept.text + kept.unheard) == (pytest.approx(2), item.text)
    assert (
        kept.text == "once upon a time"
    )  # of one second, the half before the caller spoke and the half that made sure


def test_a_tool_is_called_and_its_result_is_answered(assistant):
    call = assistant.call(tools=[{"type": "function", "function": WEATHER}])
    (item,) = answer(call, "The weather?")[-1].items
    assert (item.role, item.name, item.text) == ("call", "weather", '{"city": "Paris"}')
    call.give_results({item.call_id: "Sunny."})
    assert said(until(call, m.AnswerDone)) == "Sunny."
    assert [message["role"] for message in assistant.chat.bodies[-1]["messages"]] == [
        "system",
        "user",
        "assistant",
        "tool",
    ]


@pytest.mark.parametrize(
    ("text", "cause"), [("Break.", "status 500"), ("Garble.", "not a chat"), ("Hush.", "no words")]
)
def test_a_chat_servers_failure_or_silence_fails_that_turn_alone(assistant, text, cause):
    assistant.patience = 2 if text == "Hush." else 120
    call = assistant.call()
    done = answer(call, text)[-1]
    assert (done.status, cause in done.reason, "127.0.0.1" in done.reason) == ("failed", True, False)
    assert said(answer(call, "Hello.")) == "Fine."


def test_a_second_answer_is_refused_while_one_is_made(assistant):
    call = assistant.call()
    call.type("A story.")
    call.send(m.Respond(tag="again"))
    assert until(call, m.Problem)[-1].code == "conversation_already_has_active_response"


def test_a_call_that_outgrows_the_context_forgets_its_older_half_and_the_rest_stays_cached():
    service = Service({"transcription": DEAF, "text": Text("seeded-tiny", max_context=250), "speech": SPEECH})
    with ConversationModel(service, None).call(**QUICK, spoken=False, path="batched", instructions="Be brief.") as call:
        receipts = [answer(call, f"Turn {number}, " + "and so on " * 8)[-1].receipt for number in range(8)]
    prompts, cached = (
        [each.receipts["text"].details[name] for each in receipts] for name in ("prompt_tokens", "cached_tokens")
    )
    first = next(index for index, each in enumerate(receipts) if each.forgotten_items)
    assert (max(prompts) <= 242, prompts[first] < 0.75 * prompts[first - 1]) == (True, True)
    assert cached[first - 1] > prompts[first - 2] / 2


def test_a_call_has_a_slot_of_every_model_or_is_refused_and_then_never_waits_for_a_place():
    service = Service({"transcription": DEAF, "text": TEXT, "speech": SPEECH}, slots=1, queue=0)
    model = ConversationModel(service, None)
    with service.submit("speech", {"text": zerostream.OPEN}), pytest.raises(Overloaded):
        model.call(**QUICK)
    eventually(lambda: not service.running)
    with model.call(**QUICK) as call:
        for refused in (lambda: model.call(**QUICK), lambda: service.submit("text", {"prompt": "Hi"})):
            with pytest.raises(Overloaded):
                refused()
        assert of(answer(call, "Hi."), m.AnswerSound)


def test_no_callers_words_reach_another(assistant):
    def talk(number):
        call = assistant.call(local=True, path="batched", spoken=False)
        return [said(answer(call, f"I am caller {number}, in turn {turn}.")) for turn in range(2)]

    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(talk, range(4)))
    assert together == [talk(number) for number in range(4)]
    assert len({each[1] for each in together}) == 4


def test_a_call_ends_at_its_limit_and_when_its_answers_are_not_read(assistant, monkeypatch):
    monkeypatch.setattr(pipeline, "UNREAD_SECONDS", 0.1)
    call = assistant.call(max_frames=None)
    call._handle.read_ahead = 1
    call.type("A story.")
    assert call._handle.done.wait(60)
    assert list(call)[-1].code == "output_unread"
    assert list(call._service.start(pipeline.Conversation(call.settings, seconds=0.1)))[-1].code == "session_expired"


@pytest.mark.slow
def test_an_hours_call_keeps_level_memory(assistant, monkeypatch):
    monkeypatch.setattr(history, "MAX_ITEMS", 20)
    call, minute, levels = assistant.call(max_frames=1), spoken(28, "weather", 30.5), []
    for count in range(1, 61):
        call.hear(minute)
        until(call, m.AnswerDone)
        settled(call)
        assistant.chat.bodies.clear()
        if count == 40:
            tracemalloc.start()
        if count in (45, 60):
            gc.collect()
            levels.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert levels[1] - levels[0] < 500_000  # a minute of its audio is 4 MB


@pytest.mark.parametrize(
    "given",
    [
        {"speaker": "nobody"},
        {"language": "elvish"},
        {"threshold": 2},
        {"silence_ms": -1},
        {"use": "magic"},
        {"speed": 9},
        {"tools": [{"name": "f"}]},
        {"instructions": "word " * 19_000, "path": "single"},
        {"max_tokens": 0},
    ],
)
def test_bad_settings_are_refused_before_the_call_begins(assistant, given):
    with pytest.raises(RequestError):
        assistant.call(local=True, **given)


def test_messages_alternate_and_a_call_stands_only_with_its_result():
    lines = [("user", "a"), ("user", ""), ("system", "s"), ("user", "b"), ("call", "{}"), ("assistant", "c")]
    items = [m.Item(role, text, call_id="lost") for role, text in lines]
    items += [m.Item("call", "{}", call_id="kept", name="f"), m.Item("user", "d"), m.Item("tool", "e", call_id="kept")]
    found = as_messages({"role": "system", "content": "S"}, items)
    assert [(each["role"], each["content"]) for each in found] == [
        *[("system", "S\n\ns"), ("user", "a\nb"), ("assistant", "c"), ("tool", "e"), ("user", "d")]
    ]


@pytest.mark.parametrize(
    ("text", "seconds", "heard"),
    [
        ("One two three", 0, ""),
        ("One two three", 0.6, "One two"),
        ("One two three", 9, "One two three"),
        ("你好世界", 0.5, "你好"),
    ],
)
def test_an_answer_is_cut_at_a_whole_word(text, seconds, heard):
    (past := History()).add(item := m.Item("assistant", text, seconds=1))
    assert past.truncate(item, seconds, 1) == past.items[0] == replace(item, text=heard, unheard=text[len(heard) :])
