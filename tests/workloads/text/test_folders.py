"""A good folder with one edit is read as transformers reads it, or refused with the cause."""

import pytest
from transformers import AutoTokenizer

from optim import Sampling
from tests.workloads.text.folders import edit
from zerostream.core.errors import CheckpointError
from zerostream.workloads.text.loader import Limits, read_folder

LONG = "The user asks, and asks again. " * 20


def test_truncation_and_padding_saved_with_the_tokenizer_are_not_applied(folder):
    whole, backend = read_folder(folder)[1].encode(LONG), AutoTokenizer.from_pretrained(folder).backend_tokenizer
    backend.enable_truncation(32)
    backend.enable_padding(length=1000)
    backend.save(str(folder / "tokenizer.json"))
    chat = read_folder(folder)[1]
    assert chat.encode(LONG) == whole
    assert chat.decode(chat.encode(LONG + "<|im_end|>")) == f"user\n{LONG}<|im_end|>\nassistant\n"


@pytest.mark.parametrize(("written", "ends"), [(0, (0, 2)), ([7, 9], (2, 7, 9)), (None, (0, 2))])
def test_the_token_that_ends_a_turn_in_the_template_ends_a_reply(folder, written, ends):
    edit(folder / "generation_config.json", eos_token_id=written)
    assert AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids("<|im_end|>") == 2
    assert read_folder(folder)[0].end_tokens == ends


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
@pytest.mark.parametrize(
    ("settings", "sampling"),
    [
        ({"do_sample": False, "temperature": 0.6, "repetition_penalty": 1.1}, Sampling(0, 50, 1, 1.1)),
        ({"do_sample": True, "top_p": 0.8, "top_k": None}, Sampling(1, 50, 0.8)),
        ({"num_beams": 1, "suppress_tokens": [], "min_p": 0.0}, Sampling(0.7, 50, 0.9)),
    ],
)
def test_the_checkpoints_sampling_is_the_default(folder, file, settings, sampling):
    if file == "config.json":
        (folder / "generation_config.json").unlink()
    edit(folder / file, **settings)
    assert read_folder(folder)[0].sampling == sampling


def test_its_token_limit_and_stop_strings_are_too(folder):
    edit(folder / "generation_config.json", max_new_tokens=9, stop_strings="User:")
    assert read_folder(folder)[2] == Limits(9, ("User:",))


def test_no_stated_context_length_means_ours(folder):
    edit(folder / "config.json", max_position_embeddings=None)
    assert read_folder(folder)[0].capacity == 4096


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"num_beams": 4}, "num_beams"),
        ({"no_repeat_ngram_size": 3}, "no_repeat_ngram_size"),
        ({"min_p": 0.1}, "min_p"),
        ({"suppress_tokens": [5]}, "suppress_tokens"),
        ({"forced_eos_token_id": 0}, "forced_eos_token_id"),
        ({"temperature": "0.7"}, "temperature must be a number"),
        ({"do_sample": "false"}, "do_sample"),
        ({"top_p": 7}, "Top-p"),
        ({"stop_strings": [""]}, "stop_strings"),
        ({"eos_token_id": 50_000}, "end token 50000"),
        ({"eos_token_id": "</s>"}, "end token '</s>'"),
    ],
)
def test_a_generation_setting_that_cannot_be_used_is_named(folder, change, named):
    edit(folder / "generation_config.json", **change)
    with pytest.raises(CheckpointError, match=named):
        read_folder(folder)


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{% for m in messages %}{{ m.content }}", "TemplateSyntaxError"),
        ("{{ raise_exception('No tools given') }}", "No tools given"),
        ("{{ messages[0].content + 1 }}", "TypeError"),
        ("{{ messages[0].text }}!", "leaves the user's message out"),
    ],
)
def test_a_broken_chat_template_is_refused_with_the_cause(folder, template, cause):
    (folder / "chat_template.jinja").write_text(template)
    with pytest.raises(CheckpointError, match=f"chat template.*{cause}"):
        read_folder(folder)
