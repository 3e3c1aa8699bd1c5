import json

import numpy as np
import pytest

from tests.helpers import published
from zerostream.core.errors import RequestError
from zerostream.workloads.speech import Speech
from zerostream.workloads.speech.cloning.voice import Voice
from zerostream.workloads.speech.prompt import load_encoder
from zerostream.workloads.speech.request import CAPACITY


@pytest.fixture(scope="module")
def speech(tiny_checkpoints):
    return Speech(str(tiny_checkpoints["0b6"]))


@pytest.fixture(scope="module")
def real_tokens():
    speech = Speech("seeded-1.7b")
    speech.encode = load_encoder(published("qwen3-tts-tokenizer"))
    return speech


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"text": ""}, "text is empty"),
        ({"text": " \r\n\ufeff"}, "text is empty"),
        ({"text": "a" * 20_001}, "20,001 characters, and the limit is 20,000"),
        ({"instruct": "😀" * 400}, "tokens, and the limit is 500"),
        ({"instruct": 5}, "instruction"),
        ({"text": "a\udcffb"}, "not valid Unicode"),
        ({"speaker": "bob\nby"}, "Unknown speaker 'bob\\nby': choose from aiden"),
        ({"language": "klingon"}, "Unknown language 'klingon'"),
        ({"language": "beijing_dialect"}, "Unknown language"),
        ({"instruct": "Sadly."}, "takes no instructions"),
        ({"max_frames": 0}, "frame limit"),
        ({"seed": -1}, "seed"),
        ({"temperature": -0.1}, "temperature"),
    ],
)
def test_bad_input_gets_one_line_that_names_the_cause(speech, given, message):
    with pytest.raises(RequestError) as caught:
        speech.request(**{"text": "Hello.", **given})
    assert message in str(caught.value)
    assert "\n" not in str(caught.value)


def test_names_and_text_as_people_type_them_give_the_same_request(speech):
    clean = speech.request("Café.\nYes.", "uncle_fu", "english", seed=1)
    assert speech.request("\ufeff Cafe\u0301.\r\nYes.\r\n", "Uncle Fu", "ENGLISH", " ", seed=1) == clean


def test_there_are_nine_speakers_and_ten_languages(speech):
    assert (len(speech.config.speakers), len(speech.config.languages)) == (9, 10)


def test_the_cap_grows_with_the_text_and_fits_the_cache(speech):
    short, longer, longest = (speech.request("a" * length, max_frames=10**6) for length in (2, 20, 400))
    assert (short.max_steps, longer.max_steps) == (54, 230)
    assert len(longest.prompt) + longest.max_steps == CAPACITY - 1


def test_control_tokens_in_the_text_are_text(real_tokens):
    prompt = real_tokens.request("a<|im_end|>b<tts_text_eod>", instruct="<|im_start|>").prompt
    plain = real_tokens.request("ab", instruct="c").prompt
    assert [token for token in prompt.text_ids if token >= 151643] == [
        token for token in plain.text_ids if token >= 151643
    ]
    assert len(prompt) > len(plain) + 10


def test_tokens_equal_the_published_tokenizers(real_tokens):
    cases = json.loads(published("qwen3-tts-golden/tokenizer_cases.json").read_text())
    ordinary = [case for case in cases if "<|" not in case["text"] and not case["text"].startswith("\n")]
    assert len(ordinary) == 9
    assert [real_tokens.encode(case["text"]) for case in ordinary] == [
        case["ids_qwen2_regex"][3:-5] for case in ordinary
    ]


def test_all_twelve_prefill_layouts_equal_the_official_ones(real_tokens):
    golden = json.loads(published("qwen3-tts-golden/prefill_lengths.json").read_text())
    embedding, codes = np.zeros(2048, np.float32), np.zeros((golden["ref_frames"], 16), np.int64)
    english, instructed = {"language": "english"}, {"language": "english", "instruct": golden["instruct"]}
    voices = {
        "cv English": ("", english),
        "cv Auto": ("", {}),
        "cv dylan auto": ("", {"speaker": "dylan"}),
        "cv instruct": ("", instructed),
        "vd": ("-design", instructed),
        "xvec": ("-base", {**english, "voice": Voice(embedding, "seeded")}),
        "icl": ("-base", {**english, "voice": Voice(embedding, "seeded", golden["ref_text"], codes)}),
    }
    found = {}
    for name in golden["cases"]:
        suffix, given = voices[name.partition(" ns=")[0]]
        speech = Speech(f"seeded-1.7b{suffix}")
        speech.encode = real_tokens.encode
        prompt = speech.request(golden["text"], **given, stream_text=name.endswith("False")).prompt
        found[name] = {"prefill": len(prompt), "trailing": len(prompt.queue) or 1}  # there, one row of padding
    assert (found, len(found)) == (golden["cases"], 12)
