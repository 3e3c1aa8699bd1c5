"""Messages, stop strings and thinking, as a caller gives them."""

import random

import pytest
import torch
import transformers

import zerostream
from optim import Sampling
from tests.helpers import fixed, run, runner_for
from tests.workloads.text.folders import THINKING, edit
from zerostream.core.errors import RequestError
from zerostream.workloads.text import Text
from zerostream.workloads.text.reply import Reply, TextRequest

HISTORY = [{"role": "user", "content": "hello"}, {"role": "assistant", "content": ""}]


@pytest.mark.parametrize("kind", ["byte_level", "byte_fallback"])
def test_a_reply_of_random_bytes_is_what_transformers_decodes(chat_folders, kind):
    folder, messages = chat_folders[kind], [*HISTORY, {"role": "user", "content": "and then?"}]
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(folder), zerostream.load("text", folder)
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    ends, length = list(model.workload.config.end_tokens), inputs["input_ids"].shape[1]
    oracle = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokens = oracle.generate(**inputs, max_new_tokens=40, repetition_penalty=3.0, eos_token_id=ends)[0, length:]
    for given in ({"messages": messages}, {"messages": HISTORY, "prompt": "and then?"}):
        stream = model.stream(**given, max_tokens=40, temperature=0, repetition_penalty=3)
        assert (
            model.join(stream) == stream.receipt.details["text"] == tokenizer.decode(tokens, skip_special_tokens=True)
        )
        assert stream.receipt.details["prompt_tokens"] == length
    assert "\ufffd" in stream.receipt.details["text"]


class Letters:
    """Its tokens are their own text."""

    decode, decoder = "".join, lambda _: str


def test_a_stop_string_is_never_sent_even_in_part_wherever_the_tokens_begin():
    draw = random.Random(0)
    for _ in range(2000):
        tokens, stops = (["".join(draw.choices("abc", k=draw.randint(1, 4))) for _ in range(n)] for n in (5, 2))
        request = TextRequest(seed=0, max_steps=draw.choice([5, 9]), prompt=(), sampling=Sampling(), stop=tuple(stops))
        whole = "".join(tokens)
        cut = next((whole[:end] for end in range(len(whole) + 1) if whole[:end].endswith(tuple(stops))), None)
        expected = whole if cut is None else min((cut.removesuffix(stop) for stop in stops), key=len)
        reply, sent, remaining = Reply(request, Letters(), ["end"]), "", iter([*tokens, "end"])
        while not reply.over:
            sent += chunk.text if (chunk := reply.add(next(remaining))) else ""
            assert len("".join(reply.tokens)) - len(sent) < 4 or reply.over, "no more is held back than must be"
        assert sent + "".join(chunk.text for chunk in reply.rest()) == reply.ending().details["text"] == expected
        assert (reply.stop_reason == "stop_string") == (cut is not None)


def test_a_stop_string_ends_a_reply_but_not_a_timed_run():
    text = Text("seeded-tiny")
    runner = runner_for(text)
    whole = run(runner, text.request("Hi", seed=1, max_tokens=12)).receipt.details["text"]
    request = text.request("Hi", seed=1, max_tokens=12, stop=whole[9:16])
    result = run(runner, request)
    assert (text.join(result.chunks), result.receipt.stop_reason) == (whole[:9], "stop_string")
    assert run(runner, fixed(request, 12)).receipt.steps == 12


def test_the_checkpoints_settings_are_what_a_request_starts_from(folder):
    edit(folder / "generation_config.json", do_sample=False, max_new_tokens=9, stop_strings=["User:"])
    (folder / "chat_template.jinja").write_text(THINKING)
    text = Text(str(folder))
    usual, own = text.request("Hi"), text.request("Hi", 20, temperature=0.5, stop=[], think=True)
    assert (usual.max_steps, usual.stop, usual.sampling.temperature) == (9, ("User:",), 0)
    assert (own.max_steps, own.stop, own.sampling.temperature) == (20, (), 0.5)
    assert text.chat.decode(usual.prompt) == text.chat.decode(own.prompt) + "<think>\n\n</think>\n\n"


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"messages": []}, "prompt is empty"),
        ({"messages": HISTORY[1:]}, "conversation is empty"),
        ({"messages": "Hi"}, "must be a list"),
        ({"messages": HISTORY * 5001}, "at most 10,000"),
        ({"messages": ["Hi"]}, "Message 1 needs a role"),
        ({"messages": [*HISTORY, {"role": "function", "content": "4"}]}, "Message 3 needs a role"),
        ({"messages": [{"role": "user", "content": [{"text": "Hi"}]}]}, "must be a string, not list"),
        ({"messages": [{"role": "assistant", "content": "", "audio": {"id": "a"}}]}, "'audio'"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, "not valid Unicode"),
        ({"messages": [{"role": "user", "content": "a" * 300_000}] * 2}, "524,288 characters"),
        ({"messages": [{"role": "user", "content": "7" * 40_000}]}, "conversation is too long: 40,000 tokens"),
        ({"prompt": "Hi", "stop": [""]}, "not empty"),
        ({"prompt": "Hi", "stop": 7}, "must be a list"),
        ({"prompt": "Hi", "stop": ["a" * 201]}, "limit is 200"),
        ({"prompt": "Hi", "think": True}, "no thinking"),
    ],
)
def test_bad_input_is_refused(given, message):
    with pytest.raises(RequestError, match=message):
        Text("seeded-tiny").request(**given)
