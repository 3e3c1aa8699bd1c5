import asyncio
import json
from typing import Literal

import openai
import pydantic
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.frontends.http.running import KEY, running
from tests.workloads.text.calling import CALLS, TOOLS

TURNS = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Hello."},
    {"role": "user", "content": "Go\non"},
]
ASK = {"model": "gpt-4o", "messages": TURNS, "seed": 3, "max_tokens": 12}


def said(server, **changes):
    return server.sdk.chat.completions.create(**{**ASK, **changes}).choices[0].message.content


def test_a_whole_reply_and_a_streamed_one_are_the_python_apis(server, solo_reply):
    async def streamed():
        async with openai.AsyncOpenAI(base_url=server.sdk.base_url, api_key=KEY) as client:
            stream = await client.chat.completions.create(**ASK, stream=True, stream_options={"include_usage": True})
            return [chunk async for chunk in stream]

    text, receipt = solo_reply(messages=TURNS, seed=3, max_tokens=12)
    whole, (*chunks, last) = server.sdk.chat.completions.create(**ASK), asyncio.run(streamed())
    assert whole.choices[0].message.content == "".join(c.choices[0].delta.content or "" for c in chunks) == text
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert (chunks[0].choices[0].delta.role, whole.choices[0].finish_reason) == ("assistant", "length")
    assert (last.choices, last.usage) == ([], whole.usage)
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (receipt.details["prompt_tokens"], 12)


def test_in_a_crowd_tokens_are_gathered_and_none_is_lost(server, monkeypatch):
    monkeypatch.setattr("zerostream.frontends.http.streams.MAX_UNGATHERED_STREAMS", 0)
    monkeypatch.setattr("zerostream.frontends.http.streams.GATHER_SECONDS", 0.3)
    chunks = list(server.sdk.chat.completions.create(**{**ASK, "max_tokens": 40}, stream=True))
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == said(server, max_tokens=40)
    assert len(chunks) < 30


def test_parts_developer_messages_and_either_name_of_the_limit_change_nothing(server):
    parts = [{"type": "text", "text": word} for word in ("Go", "on")]
    turns = [{"role": "developer", "content": "Be brief."}, *TURNS[1:3], {"role": "user", "content": parts}]
    idle = {"n": 1, "tools": [], "presence_penalty": 0.0, "user": "me", "logprobs": None, "model": "seeded-tiny"}
    assert said(server, messages=turns, max_tokens=openai.omit, max_completion_tokens=12, **idle) == said(server)
    assert said(server, messages=TURNS[1:]) != said(server) != said(server, seed=4)


@pytest.mark.parametrize("as_list", [False, True])
def test_a_stop_string_ends_the_reply_before_it(server, as_list):
    stop = (whole := said(server))[len(whole) // 2 :][:3]
    choice = server.sdk.chat.completions.create(**ASK, stop=["never", stop] if as_list else stop).choices[0]
    assert (choice.message.content, choice.finish_reason) == (whole[: whole.index(stop)], "stop")


@pytest.mark.parametrize(
    ("changes", "param"),
    [
        ({"n": 2}, "n"),
        ({"logprobs": True}, "logprobs"),
        ({"extra_body": {"typical_p": 0.1}}, "typical_p"),
        ({"messages": []}, "messages"),
        ({"messages": ["Hi"]}, "messages[0]"),
        ({"messages": [{"role": "function", "content": "4"}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content[0].type"),
        ({"stop": 5}, "stop"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(server, changes, param):
    with pytest.raises(openai.BadRequestError) as caught:
        said(server, **changes)
    assert caught.value.param == param
    assert param in caught.value.body["message"]


def test_a_repeated_prompt_is_cached_unless_its_salt_differs_and_the_reply_is_the_same(server):
    def ask(**extra):
        turns = [{"role": "system", "content": "Mind the gap. " * 40}, *TURNS[1:]]
        reply = server.sdk.chat.completions.create(
            **{**ASK, "messages": turns}, extra_body={"path": "batched", **extra}
        )
        return reply.usage.prompt_tokens_details.cached_tokens, reply.choices[0].message.content

    counts, replies = zip(ask(), ask(), ask(cache_salt="mine"), ask(cache_salt="mine"), strict=True)
    assert (counts, len(set(replies))) == ((0, 128, 0, 128), 1)


def test_the_penalties_and_min_p_reach_the_sampler(server):
    def reply(**given):
        return said(server, temperature=1, max_tokens=30, extra_body={"path": "batched", **given})

    assert reply(min_p=1) == reply(top_k=1) != reply()
    assert len(set(reply(frequency_penalty=-2, top_k=1).split())) < len(set(reply(presence_penalty=2, top_k=1).split()))


@pytest.mark.parametrize("stream", [False, True])
def test_the_sdk_gets_two_calls_and_then_the_answer(calling, stream):
    def ask(messages):
        asked = {"model": "gpt-4o", "messages": messages, "tools": TOOLS}
        if not stream:
            return calling.sdk.chat.completions.create(**asked).choices[0]
        state = ChatCompletionStreamState()
        for chunk in calling.sdk.chat.completions.create(**asked, stream=True):
            state.handle_chunk(chunk)
        return state.get_final_completion().choices[0]

    messages = [{"role": "user", "content": "Oslo and Rome?"}]
    first = ask(messages)
    calls = first.message.tool_calls
    assert (first.finish_reason, len({call.id for call in calls})) == ("tool_calls", 2)
    assert not first.message.content
    assert [(call.function.name, json.loads(call.function.arguments)) for call in calls] == CALLS
    messages += [first.message, *({"role": "tool", "tool_call_id": call.id, "content": "Snow"} for call in calls)]
    second = ask(messages)
    assert (second.message.content, second.finish_reason, second.message.tool_calls) == ("Snow, Snow", "stop", None)


def test_the_sdk_parses_a_reply_into_its_model(calling):
    class Sky(pydantic.BaseModel):
        colour: Literal["blue", "grey"]
        wet: bool

    reply = calling.sdk.chat.completions.parse(model="gpt-4o", messages=TURNS, response_format=Sky)
    assert isinstance(reply.choices[0].message.parsed, Sky)


@pytest.mark.parametrize("depth", [70, 400, 900, 5000])
@pytest.mark.parametrize("field", ["response_format", "tools", "tool_choice"])
def test_what_is_too_deep_is_a_400(calling, field, depth):
    deep = '{"a":' * depth + "1" + "}" * depth
    body = f'{{"messages": {json.dumps(TURNS)}, "{field}": {f"[{deep}]" if field == "tools" else deep}}}'
    reply = calling.http.post("/v1/chat/completions", content=body, headers={"content-type": "application/json"})
    assert reply.status_code == 400, reply.text
    if depth in (400, 900):  # whatever Python's own limit, which a compile raises
        assert reply.json()["error"]["message"] == "The JSON is too deep: the limit is 128 levels."


def test_a_model_that_is_not_served_is_a_404(server, workloads):
    with pytest.raises(openai.NotFoundError, match="this server has seeded-tiny"):
        said(server, model="llama3")
    with running({"speech": workloads["speech"]}) as speech_only, pytest.raises(openai.NotFoundError, match="no text"):
        said(speech_only)
