import json

import pytest

from tests.helpers import published
from zerostream.errors import RequestError
from zerostream.speech import Speech
from zerostream.speech.prompt import load_encoder
from zerostream.speech.request import CAPACITY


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
        ({"text": "a" * 1001}, "1,001 characters, and the limit is 1,000"),
        ({"text": "😀" * 400}, "tokens, and the limit is 900"),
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
    short, longer, longest = (speech.request("a" * length, max_frames=10**6) for length in (2, 20, 880))
    assert (short.max_steps, longer.max_steps) == (54, 230)
    assert len(longest.prompt) + longest.max_steps < CAPACITY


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


def test_prefill_lengths_equal_the_official_ones(real_tokens):
    golden = json.loads(published("qwen3-tts-golden/prefill_lengths.json").read_text())
    cases = {
        "cv English ns=True": {"language": "english"},
        "cv Auto ns=True": {},
        "cv dylan auto": {"speaker": "dylan"},
        "cv instruct": {"language": "english", "instruct": golden["instruct"]},
    }
    for name, given in cases.items():
        assert len(real_tokens.request(golden["text"], **given).prompt) == golden["cases"][name]["prefill"]
