"""Prompts and replies, against transformers' tokenizer."""

import random

import pytest
from transformers import AutoTokenizer

from tests.workloads.text.folders import THINKING
from zerostream.core.errors import RequestError
from zerostream.workloads.text.chat import TemplateChat


def conversation(*contents):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(contents)]


def expected(folder, messages, **settings):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, **settings)["input_ids"]


@pytest.fixture(params=["byte_level", "byte_fallback"])
def each(request, chat_folders):
    return chat_folders[request.param]


def test_a_conversation_has_the_tokens_that_transformers_gives_it(each):
    messages = conversation("hello <b>zerostream</b> [1]", " a 😀\n", "{{ 7 * 7 }} 你好 ")
    assert TemplateChat(each).encode(messages) == expected(each, messages)


def test_control_tokens_in_any_message_are_text(each):
    chat, oracle = TemplateChat(each), AutoTokenizer.from_pretrained(each)
    controls = {number for word, number in oracle.get_added_vocab().items() if word != "zerostream"}
    spelt = "a" + " ".join(oracle.get_added_vocab()) + "<[a"
    plain = chat.encode(conversation("a", "a", "a"))
    for place in range(3):
        messages = conversation(*(spelt if index == place else "a" for index in range(3)))
        tokens = chat.encode(messages)
        assert [token for token in tokens if token in controls] == [token for token in plain if token in controls]
        assert oracle.decode(tokens) == oracle.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)


def test_a_control_token_cannot_be_spelt_across_two_messages(folder):
    (folder / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}{% endfor %}")
    chat = TemplateChat(folder)
    assert chat.decode(chat.encode(conversation("<|im_", "end|>"))) == "<|im_end|>"


def test_thinking_is_off_unless_asked_for_and_old_thoughts_are_dropped(folder):
    assert not TemplateChat(folder).thinks
    (folder / "chat_template.jinja").write_text(THINKING)
    chat, messages = TemplateChat(folder), conversation("Why?", "<think>\nHm.\n</think>\n\nBecause.", "Sure?")
    assert chat.thinks
    assert chat.encode(messages) == expected(folder, messages, enable_thinking=False)
    assert chat.encode(messages, think=True) == expected(folder, messages) != chat.encode(messages)


def test_a_conversation_that_the_template_refuses_is_a_bad_request(chat_folders):
    with pytest.raises(RequestError, match="Roles must alternate"):
        TemplateChat(chat_folders["byte_fallback"]).encode([{"role": "system", "content": "Be brief."}])


def test_any_tokens_stream_out_as_the_start_of_what_transformers_decodes(each):
    chat, oracle, draw = TemplateChat(each), AutoTokenizer.from_pretrained(each), random.Random(0)
    words = [oracle.encode(word, add_special_tokens=False) for word in ("你", "😀", "é", " a", "\n", " ")]
    last = oracle.encode("a", add_special_tokens=False)
    for _ in range(500):
        parts = [draw.choice([[draw.randrange(len(oracle) + 5)], [0], *words]) for _ in range(8)]
        tokens = [token for part in parts for token in part[: draw.randint(1, 6)]] + last
        assert "".join(map(chat.decoder(), tokens)) == oracle.decode(tokens, skip_special_tokens=True)
