"""`accelerate`, `ablate` and the snippet on trained models of many families, against the stock models.

A compile takes up to a minute, so most rows only show that their blocks are found. ZEROSTREAM_TEST_COMPILE=1 compiles
them all.
"""

import os
from dataclasses import dataclass

import pytest
import torch
import transformers

import optim
from optim import Store, Tally
from optim.accelerator.trial import Trial, attempt
from optim.measure.fidelity import token_fidelity
from tests.helpers import ROOT, randomised
from tests.hub import downloaded

pytestmark = pytest.mark.slow
TEXT = "translate English to German: The old lighthouse keeper climbed the stairs every evening."


@dataclass
class Row:
    name: str
    loader: str
    given: str
    engages: str
    """Under `all` on a CPU, where there are no graphs."""
    too_far: str = ""
    """The format that exceeds the product's limits on this model."""
    compiled: bool = False


ROWS = [
    Row("HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM", "text", "aoti fp8 fusion"),
    Row("distilbert/distilgpt2", "AutoModelForCausalLM", "text", "fp8"),
    Row("google-t5/t5-small", "AutoModelForSeq2SeqLM", "text", "aoti fp8"),
    Row("openai/whisper-tiny", "AutoModelForSpeechSeq2Seq", "speech", "aoti fp8"),
    Row("sentence-transformers/all-MiniLM-L6-v2", "AutoModel", "text", "aoti fp8", compiled=True),
    Row(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        *("AutoModelForSequenceClassification", "text", "aoti fp8", "fp8"),
    ),
    Row("facebook/dinov2-small", "AutoModel", "picture", "aoti fp8", "fp8"),
    Row("microsoft/resnet-50", "AutoModelForImageClassification", "picture", "aoti"),
    Row("facebook/wav2vec2-base-960h", "AutoModelForCTC", "speech", "aoti fp8"),
    Row("a diffusers transformer, with random weights", "", "latent", "aoti fp8 fusion", compiled=True),
]


def prepare(row):
    """The model, and a function that runs it."""
    if row.given == "latent":
        sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "text_dim": 32, "ffn_dim": 64, "num_layers": 2}
        model = randomised(pytest.importorskip("diffusers").WanTransformer3DModel(**sizes))
        latent, text = torch.randn(1, 16, 2, 8, 8), torch.randn(1, 6, 32)
        return model, lambda model: model(latent, torch.tensor([500]), text).sample
    folder = downloaded(row.name)
    model = getattr(transformers, row.loader).from_pretrained(folder, dtype=torch.float32)
    if row.given == "text":
        inputs = dict(transformers.AutoTokenizer.from_pretrained(folder)(TEXT, return_tensors="pt"))
    elif row.given == "picture":
        blobs = torch.randn(1, 3, 7, 7, generator=torch.Generator().manual_seed(0))
        inputs = {"pixel_values": torch.nn.functional.interpolate(blobs, 112, mode="bicubic")}
    else:
        pytest.importorskip("av")
        from examples.whisper_stream import RATE, read

        extractor = transformers.AutoFeatureExtractor.from_pretrained(folder)
        inputs = dict(extractor(read(ROOT / "examples/austen.wav")[:RATE], sampling_rate=RATE, return_tensors="pt"))
    if not model.can_generate():
        return model, lambda model: model(**inputs)[0]
    inputs |= {"language": "en"} if row.given == "speech" else {}
    return model, lambda model: model.generate(**inputs, max_new_tokens=4, do_sample=False)


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name.rpartition("/")[2])
def test_a_model_gives_its_stock_result(row):
    model, run = prepare(row)
    compiles = row.compiled or bool(os.environ.get("ZEROSTREAM_TEST_COMPILE"))
    store, reference = Store(compile=compiles), attempt(model, run, 0, Trial())
    lossless = optim.accelerate(model, "fusion,steady_graph")
    with Tally().active():
        rounding = 1e-4 if row.given == "latent" else 0  # a fused block adds in another order
        torch.testing.assert_close(run(lossless), run(model), atol=rounding, rtol=0)
    with Tally().active() as tally:
        with_fp8 = attempt(optim.accelerate(model, "all", store=store), run, 0, reference).fidelity(reference)

    found = {"aoti"} if "compiling is turned off" in tally.skipped.get("aoti", "") else set()
    assert found | (tally.counts.keys() & optim.SWITCHES) == set(row.engages.split()), tally.skipped
    assert tally.skipped.keys() | tally.counts.keys() >= set(optim.SWITCHES)
    assert not (compiles and tally.counts["aoti"] and "aoti" in tally.skipped)

    report = optim.ablate(model, run, "int8", budget=0.1)
    errors = [each.latent_error if each.kl is None else each.kl for each in (with_fp8, report.arms[1].fidelity)]
    print(row.name, dict(tally.counts), tally.skipped, errors, report, sep="\n")
    assert (with_fp8.acceptable, report.arms[1].fidelity.acceptable) == (row.too_far != "fp8", row.too_far != "int8")
    if row.too_far:
        refused = optim.ablate(model, run, row.too_far, budget=0.1)
        (effect,) = refused.effects
        assert (effect.verdict, "too far" in effect.reason, refused.winner) == ("skip", True, "none")
    assert (errors[1] > 0) == ("fp8" in row.engages) == (report.arms[1].engaged == ["int8"])

    scope = {"model": model}
    exec(report.snippet, scope)
    assert attempt(scope["fast"], run, 0, reference).fidelity(reference).acceptable


def test_trained_smollm2_gives_transformers_tokens_and_int8_keeps_its_distribution():
    folder = downloaded(ROWS[0].name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    chats = [[{"role": "user", "content": text}] for text in ("Why is the sea salty?", "Write a short story.")]

    def run(model, chats=chats[:1], tokens=64):
        inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        return model.generate(**inputs, max_new_tokens=tokens, do_sample=False)

    with Tally().active():
        assert torch.equal(run(optim.accelerate(model, "fusion,steady_graph"), chats, 24), run(model, chats, 24))
    reference = attempt(model, run, 0, Trial())
    kl = {}
    for use in ("int8", "fp8"):
        found = attempt(optim.accelerate(model, f"{use},fusion"), run, 0, reference)
        kl[use] = token_fidelity(torch.cat(reference.logits[1:]), torch.cat(found.logits[1:])).kl  # less the prefill's
    print(kl)
    assert 0 < kl["int8"] <= 0.003 < kl["fp8"]
