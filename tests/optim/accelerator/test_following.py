"""Whatever is done to an accelerated model, it does what its stock twin does, or the tally says why not."""

import copy
import random
from contextlib import nullcontext

import pytest
import torch
from torch import nn

import optim
from optim import Store
from tests.helpers import randomised, relative_error
from tests.optim.accelerator import pipes
from tests.optim.accelerator.test_generate import chat_model
from tests.optim.accelerator.test_stock import Stack, tallied

peft = pytest.importorskip("peft")


def random_change(rng, names, file):
    """A function of a FLUX pipeline. `names` are the adapters that are loaded, and it keeps them up to date."""
    index, value, flag = rng.randrange(2), rng.uniform(0.3, 1.5), rng.random() < 0.5
    schedulers = pipes.diffusers.FlowMatchEulerDiscreteScheduler

    def block(pipe):
        return pipe.transformer.transformer_blocks[index]

    changes = {
        "scheduler": lambda p: setattr(p, "scheduler", schedulers(shift=3 * value)),
        "mode": lambda p: p.transformer.train(flag),
        "dropout": lambda p: setattr(block(p).ff.net[1], "p", float(flag)),
        "epsilon": lambda p: setattr(block(p).norm2, "eps", value),
        "attribute": lambda p: setattr(block(p).ff.net[0], "approximate", "tanh"),
        "hook": lambda p: block(p).ff.register_forward_hook(lambda _, args, output: output * value),
        "unhook": lambda p: block(p).ff._forward_hooks.clear(),
        "write": lambda p: block(p).ff_context.net[2].weight.mul_(-value),
        "unseen write": lambda p: block(p).attn.add_v_proj.weight.data.mul_(-value),
        "module": lambda p: setattr(p.transformer.norm_out, "silu", nn.Tanh() if flag else nn.SiLU()),
        "dtype": lambda p: p.to(torch.float64 if flag else torch.float32),
        "tiling": lambda p: p.vae.enable_tiling() if flag else p.vae.disable_tiling(),
        "encoder": lambda p: setattr(p.text_encoder_2.encoder.final_layer_norm, "variance_epsilon", value),
        "load": lambda p: p.load_lora_weights(dict(file), adapter_name=names[-1]),
    }
    if names:
        chosen = rng.sample(names, rng.randint(1, len(names)))
        changes |= {
            "weigh": lambda p: p.set_adapters(chosen, [value] * len(chosen)),
            "disable": lambda p: p.disable_lora(),
            "enable": lambda p: p.enable_lora(),
            "merge": lambda p: p.fuse_lora(),
            "unmerge": lambda p: p.unfuse_lora(),
            "unload": lambda p: p.unload_lora_weights(),
        }
    what = rng.choice([*changes, "load"])
    names[:] = [*names, f"lora{rng.randrange(10**6)}"] if what == "load" else [] if what == "unload" else names
    return what, changes[what]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.usefixtures("exact_convolutions")
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("use", "bound"), [("fusion,steady_graph,aoti", 1e-3), ("int8,fusion,steady_graph", 0.03)])
def test_random_changes_reach_a_pipeline_and_its_twin_alike(device, use, bound, seed, tmp_path):
    """Latents are compared as well as pictures, which are clipped."""
    rng, twin, names, done = random.Random(f"{use}{seed}"), pipes.pipeline("flux").to(device), [], []
    fast = optim.accelerate(copy.deepcopy(twin), use, store=Store(tmp_path, compile=False))
    for step in range(12):
        what, change = random_change(rng, names, pipes.lora(twin, rng.choice((2, 4)), seed=step))
        change(twin), change(fast), done.append(what)
        given = {"height": rng.choice((16, 24)), "width": 16, "output_type": rng.choice(("latent", "latent", "pt"))}
        found, tally = tallied(pipes.draw, fast, **given)
        assert relative_error(found, pipes.draw(twin, **given)) < bound, done
        assert tally.counts.keys() | tally.skipped.keys() >= set(use.split(",")), done


@pytest.mark.parametrize("dora", [False, True])
def test_pefts_own_switches_are_followed(device, dora):
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False, use_dora=dora)
    twin = peft.get_peft_model(chat_model(), config).to(device).eval()
    fast, ids = optim.accelerate(copy.deepcopy(twin), "int8,steady_graph"), torch.tensor([[5, 6, 7]], device=device)
    forced = {"prefix_allowed_tokens_fn": lambda row, ids: [len(ids)], "max_new_tokens": 2, "output_logits": True}

    def run(model):
        reply = model.generate(input_ids=ids, return_dict_in_generate=True, **forced)
        return torch.cat((model(input_ids=ids).logits[0], *reply.logits))

    results = []
    for disabled in (False, True, False):
        with (
            twin.disable_adapter() if disabled else nullcontext(),
            fast.disable_adapter() if disabled else nullcontext(),
        ):
            found, tally = tallied(run, fast)
            results.append(run(twin))
        assert (relative_error(found, results[-1]) < 0.03, tally.counts["int8"] > 0) == (True, True)
    assert relative_error(*results[:2]) > 0.1
    if not dora:
        found, tally = tallied(fast, input_ids=ids, adapter_names=["__base__"])
        assert (torch.equal(found.logits[0], results[1][:3]), "adapter of its own" in tally.skipped["int8"]) == (
            True,
            True,
        )


def test_a_call_that_changes_nothing_builds_nothing_again():
    def logging(self, x):
        self.log.append(len(x))
        return x

    model, x = Stack(logging), torch.randn(4, 8)
    model.log = []
    fast = optim.accelerate(model, "int8")
    assert [len(tallied(fast, x)[1].paid) for _ in range(3)] == [1, 0, 0]
    assert (fast.log, model.log) == ([4, 4, 4], [])


def test_forms_share_what_is_built_until_one_of_them_is_changed():
    accelerator, x = optim.Accelerator(Stack(lambda self, x: x * self.body[0].gain)), torch.randn(4, 8)
    accelerator.model.body[0].gain = 1
    first, second = accelerator.under("int8"), accelerator.under("int8,steady_graph")
    assert [len(tallied(form, x)[1].paid) for form in (first, second, first)] == [1, 0, 0]
    second.body[0].gain = 2
    assert torch.equal(tallied(second, x)[0], 2 * first(x))


def test_a_model_that_reads_its_8_bit_weights_itself_is_counted():
    model = randomised(nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2))
    x = torch.randn(2, 5, 16)
    found, tally = tallied(optim.accelerate(model, "int8"), x)
    assert (0 < relative_error(found, model(x)) < 0.03, tally.counts["int8"] >= 4, tally.skipped) == (True, True, {})


def test_a_switch_whose_parts_were_not_called_says_so():
    model = Stack()
    model.body, model.spare = nn.Identity(), model.body
    assert "used nothing" in tallied(optim.accelerate(model, "int8"), torch.randn(4, 8))[1].skipped["int8"]


def test_beam_search_gets_the_8_bit_weights():
    model, ids = chat_model(), torch.tensor([[5, 6, 7]])
    found, tally = tallied(optim.accelerate(model, "int8").generate, ids, num_beams=2, max_new_tokens=3)
    assert torch.equal(found, optim.int8(model).generate(ids, num_beams=2, max_new_tokens=3))
    assert (tally.counts, list(tally.skipped)) == ({"int8": 3 * 2 * 7}, ["decoder"])


def test_fusion_on_gemma_3_gives_a_reason_in_words():
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8, "vocab_size": 20}
    model = transformers.Gemma3ForCausalLM(transformers.Gemma3TextConfig(**sizes)).eval()
    reason = tallied(optim.accelerate(model, "fusion"), torch.tensor([[5, 6]]))[1].skipped["fusion"]
    assert reason == "model.layers.0 (Gemma3DecoderLayer) does more with its hidden states than normalise and add"


class Noting(nn.Module):
    def __init__(self, note):
        super().__init__()
        self.first, self.second, self.note, self.calls = nn.Linear(8, 8), nn.Linear(8, 8), note, 0

    def forward(self, x, notes):
        self.note(self, x, notes)
        return self.second(self.first(x)) * self.calls


@pytest.mark.parametrize(
    ("note", "words"),
    [
        (lambda block, x, notes: notes.append(x), "changes a list or a dict"),
        (lambda block, x, notes: setattr(block, "calls", block.calls + 1), "changes its own attributes"),
    ],
)
def test_a_block_whose_python_has_effects_is_never_compiled(note, words, tmp_path):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(Noting(note) for _ in range(2))

        def forward(self, x):
            notes = []
            return sum(layer(x, notes) for layer in self.layers) + len(notes)

    twin, x = Model().eval(), torch.randn(4, 8)
    fast = optim.accelerate(copy.deepcopy(twin), "aoti", store=Store(tmp_path))
    for _ in range(2):
        found, tally = tallied(fast, x)
        assert (torch.equal(found, twin(x)), words in tally.skipped["aoti"]) == (True, True), tally.skipped
