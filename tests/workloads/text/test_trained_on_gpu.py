"""Trained SmolLM2-135M-Instruct through the Triton kernels. Random weights would hide a fault of range."""

import pytest
import torch
import transformers

from optim import Options, Tally
from tests.helpers import NONE, fixed, run, runner_for
from zerostream.workloads.text import Text

pytestmark = pytest.mark.gpu
PROMPT = "Explain how rainbows form."
CUDA = torch.device("cuda")


@pytest.fixture(scope="module")
def text():
    return Text()


def test_in_float32_the_fused_greedy_reply_equals_transformers(text):
    folder = text.source.fetch(["*.safetensors"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    messages = [{"role": "user", "content": PROMPT}]
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    expected = model.generate(**inputs, max_new_tokens=48, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    request = text.request(PROMPT, max_tokens=48, temperature=0, seed=0)
    receipt = run(runner_for(text, CUDA, "float32"), request, Options.parse("fusion,steady_graph")).receipt
    assert (receipt.engaged, receipt.weights) == (["fusion", "steady_graph"], "trained")
    assert receipt.details["text"] == tokenizer.decode(expected, skip_special_tokens=True)


def test_in_bfloat16_each_switch_stays_within_its_distance_of_float32(text):
    request, exact = fixed(text.request(PROMPT, seed=0), 97), runner_for(text, CUDA, "float32").engine
    engine, reference, found = runner_for(text, CUDA).engine, exact.trace(request, NONE), {}
    for use in ("none", "fusion,steady_graph", "fp8,fusion,steady_graph"):
        with Tally().active() as counted:
            found[use] = engine.fidelity(reference, engine.trace(request, Options.parse(use), reference)).kl
        assert all(counted.counts[name] for name in Options.parse(use).names)
    print("mean KL:", found)
    assert all(0 < kl < bound for kl, bound in zip(found.values(), (0.002, 0.003, 0.025), strict=True)), found
