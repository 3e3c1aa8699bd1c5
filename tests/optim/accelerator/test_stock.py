"""Models that keep their own `forward`. The weights are random."""

import functools
import inspect
import weakref
from types import SimpleNamespace

import pytest
import torch
import transformers
from torch import nn

import optim
from optim import Store, Tally
from optim.accelerator import calls, stock, transforms
from optim.aot import tracing
from tests.helpers import randomised, relative_error

SMALL = {"vocab_size": 50, "pad_token_id": 0, "eos_token_id": None, "bos_token_id": 1}
BERT = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 50}


def generating(family):
    if family == "gpt2":
        return randomised(
            transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=32, n_layer=2, n_head=2, **SMALL))
        )
    if family == "t5":
        config = transformers.T5Config(d_model=32, d_ff=48, d_kv=8, num_layers=3, decoder_start_token_id=0, **SMALL)
        return randomised(transformers.T5ForConditionalGeneration(config))
    sizes = {f"{side}_{size}": 2 for side in ("encoder", "decoder") for size in ("layers", "attention_heads")}
    config = transformers.BartConfig(d_model=32, forced_eos_token_id=None, **sizes, **SMALL)
    return randomised(transformers.BartForConditionalGeneration(config))


def bert():
    return randomised(transformers.BertModel(transformers.BertConfig(**BERT)))


def tallied(call, *args, **kwargs):
    with Tally().active() as tally:
        return call(*args, **kwargs), tally


class Stack(nn.Module):
    def __init__(self, finish=lambda self, x: x):
        super().__init__()
        self.body = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)) for _ in range(2)))
        self.finish, self.calls = finish, 0

    def forward(self, x, **ignored):
        return self.finish(self, self.body(x))


@pytest.mark.parametrize("family", ["gpt2", "t5", "bart"])
def test_generate_gives_the_same_tokens_with_its_step_in_a_graph(device, family):
    model = generating(family).to(device)
    fast = optim.accelerate(model, "fusion,steady_graph")
    for _ in range(3):
        ids = torch.randint(2, 50, (2, 7), device=device)
        ids[0, :2] = 0
        given = {"attention_mask": (ids != 0).long(), "max_new_tokens": 10, "no_repeat_ngram_size": 2}
        found, tally = tallied(fast.generate, ids, **given)
        assert torch.equal(found, model.generate(ids, **given))
    if device.type == "cuda" and "could not be captured" in tally.skipped.get("steady_graph", ""):
        assert family == "bart"  # whose step reads its position on the host, in transformers 5.17
    elif device.type == "cuda":
        assert (tally.counts["steady_graph"] >= 7, list(tally.skipped)) == (True, ["fusion"]), tally.skipped
    else:
        assert tally.skipped["steady_graph"] == "CUDA graphs need a GPU"


def test_an_encoder_decoder_has_8_bit_weights_in_its_decoder_alone():
    model, ids = generating("t5"), torch.tensor([[3, 4, 5]])
    found, tally = tallied(optim.accelerate(model, "int8"), ids, decoder_input_ids=ids)
    assert 0 < relative_error(found.logits, model(ids, decoder_input_ids=ids).logits) < 0.1
    assert tally.counts == {"int8": 3 * 10}


def test_an_encoder_is_replayed_once_its_shape_comes_again(device):
    model = bert().to(device)
    fast = optim.accelerate(model, "steady_graph")
    assert inspect.signature(fast.forward) == inspect.signature(model.forward)
    results = []
    for padding in (0, 2, 1, 3):
        ids = torch.randint(1, 50, (2, 7), device=device)
        given = {"input_ids": ids, "attention_mask": torch.arange(7, device=device).expand(2, 7) >= padding}
        found, tally = tallied(fast, **given)
        results.append((found, model(**given)))
    for found, expected in results:
        assert type(found) is type(expected)
        torch.testing.assert_close(dict(found), dict(expected), atol=1e-4, rtol=1e-4)
    assert tally.counts["steady_graph"] == (device.type == "cuda"), tally.skipped


def counting(self, x):
    self.calls += 1
    return x * self.calls


@pytest.mark.parametrize(
    ("model", "given", "words"),
    [
        (Stack(counting), {}, "changes the model's own attributes"),
        (Stack(lambda self, x: SimpleNamespace(x=x)), {}, "returns a SimpleNamespace"),
        (Stack(), {"extra": object()}, "was given a object"),
        (nn.Sequential(nn.ReLU(inplace=True)), {}, "writes to an argument"),
    ],
)
def test_a_call_that_a_replay_would_get_wrong_is_never_captured(monkeypatch, model, given, words):
    monkeypatch.setattr(calls, "_on_gpu", lambda tensor: True)
    fast = optim.accelerate(model, "steady_graph")
    for _ in range(5):
        _, tally = tallied(fast, torch.randn(4, 8), **given)
    assert words in tally.skipped["steady_graph"]


@pytest.mark.gpu
def test_a_call_that_cannot_be_captured_runs_on_and_leaves_the_gpu_sound():
    model = Stack(lambda self, x: x * x.sum().item()).cuda()
    fast = optim.accelerate(model, "steady_graph")
    for _ in range(4):
        x = torch.randn(4, 8, device="cuda")
        found, tally = tallied(fast, x)
        assert torch.equal(found, model(x))
    assert "reads the GPU's values on the host" in tally.skipped["steady_graph"]
    torch.cuda.empty_cache()


@pytest.mark.gpu
def test_a_graph_keeps_a_table_that_the_models_own_cache_drops():
    """As Qwen-Image's rotary tables are dropped, once enough other sizes have come."""
    table = functools.cache(lambda: torch.arange(8.0, device="cuda"))
    model, x = Stack(lambda self, x: x + table()).cuda(), torch.randn(4, 8, device="cuda")
    fast, expected = optim.accelerate(model, "steady_graph"), model(x)
    for _ in range(2):
        tallied(fast, x)
    held = weakref.ref(table())
    table.cache_clear()
    found, tally = tallied(fast, x)
    assert (held() is not None, torch.equal(found, expected), tally.counts) == (True, True, {"steady_graph": 1})


def test_blocks_are_found_by_being_alike():
    assert transforms.repeated_blocks(Stack()) == {"body.0", "body.1"}
    assert transforms.repeated_blocks(bert()) == {"encoder.layer.0", "encoder.layer.1"}
    assert transforms.repeated_blocks(generating("t5").encoder) == {"block.1", "block.2"}  # the first has the biases


def test_a_model_that_nothing_fits_runs_with_a_reason_for_each_switch():
    model, x = nn.Conv1d(2, 2, 1), torch.randn(2, 3)
    found, tally = tallied(optim.accelerate(model, "all"), x)
    assert (torch.equal(found, model(x)), set(tally.skipped), tally.counts) == (True, set(optim.SWITCHES), {})
    with pytest.warns(UserWarning, match="fp8 was skipped: Conv1d has no linears"):
        optim.accelerate(model, "fp8")(x)
    with pytest.raises(TypeError, match="this is a function"):
        optim.accelerate(lambda x: x)


def test_a_transformed_model_that_fails_gives_way_but_a_callers_mistake_does_not():
    model, x = Stack(lambda self, x: x + next(self.body[0][0].parameters())[:1, :8]), torch.randn(4, 8)
    fast = optim.accelerate(model, "fp8")
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        fast(torch.randn(4, 9))
    found, tally = tallied(fast, x)
    assert (torch.equal(found, model(x)), "failed" in tally.skipped["fp8"]) == (True, True)


def test_gradients_take_the_stock_path():
    model, x = Stack().eval(), torch.randn(4, 8, requires_grad=True)
    with torch.enable_grad():
        found, tally = tallied(optim.accelerate(model, "int8"), x)
        assert torch.equal(*(torch.autograd.grad(y.sum(), x)[0] for y in (found, model(x))))
    assert "gradient" in tally.skipped["int8"]


def test_where_no_package_serves_a_range_only_shapes_that_repeat_are_worth_a_compile(monkeypatch, tmp_path):
    def build(*given, dynamic):
        raise tracing.Writes("needs exact sizes")

    monkeypatch.setattr(tracing, "build", build)
    fast = optim.accelerate(Stack(), "aoti", store=Store(tmp_path))

    def sought(rows):
        return "needs exact sizes" in tallied(fast, torch.randn(rows, 8))[1].skipped["aoti"]

    assert [sought(rows) for rows in (1, 2, 2, 2, 1)] == [True, False, False, True, True]
    assert sum([sought(rows) for _ in range(3)][-1] for rows in range(3, 9)) == stock.COMPILED_SHAPES - 2


def test_hidden_states_are_recorded_under_aoti(tmp_path):
    model, ids = bert(), torch.tensor([[3, 4, 5]])
    found, tally = tallied(optim.accelerate(model, "aoti", store=Store(tmp_path)), ids, output_hidden_states=True)
    torch.testing.assert_close(found.hidden_states, model(ids, output_hidden_states=True).hidden_states)
    assert "hidden states" in tally.skipped["aoti"]


def test_no_package_is_sought_during_a_capture(monkeypatch, tmp_path):
    """transformers drops a mask that has no padding, except during a capture, when it cannot read it."""
    model, ids = bert(), torch.tensor([[3, 4, 5]])
    fast, given = optim.accelerate(model, "aoti", store=Store(tmp_path, compile=False)), (ids, torch.ones_like(ids))
    assert "no package is built" in tallied(fast, *given)[1].skipped["aoti"]
    with monkeypatch.context() as capture:
        capture.setattr(torch.cuda, "is_initialized", lambda: True)
        capture.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        found, tally = tallied(fast, *given)
    torch.testing.assert_close(found[0], model(*given)[0])
    assert "while a graph is captured" in tally.skipped["aoti"]
    assert "no package is built" in tallied(fast, ids, torch.tensor([[1, 1, 0]]))[1].skipped["aoti"]


@pytest.mark.gpu
@pytest.mark.parametrize("padding", [0, 2])
@pytest.mark.parametrize("family", ["bert", "t5"])
def test_every_switch_that_fits_engages_together_on_a_gpu(family, padding, tmp_path):
    model = (bert() if family == "bert" else generating("t5")).cuda()
    fast = optim.accelerate(model, "aoti,int8,steady_graph", store=Store(tmp_path))
    for _ in range(4):
        ids = torch.randint(2, 50, (2, 7), device="cuda")
        given = {"input_ids": ids, "attention_mask": (torch.arange(7, device="cuda") < 7 - padding).repeat(2, 1)}
        given |= {"decoder_input_ids": ids[:, :1]} if family == "t5" else {}
        found, tally = tallied(fast, **given)
        assert relative_error(found[0], model(**given)[0]) < 0.1
    skipped = set() if padding else {"aoti"}
    assert tally.skipped.keys() & optim.CHOICES == skipped, tally.skipped
    assert tally.counts.keys() >= {"aoti", "int8", "steady_graph"} - skipped


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)),
        lambda: nn.utils.weight_norm(nn.Linear(8, 8)),
        lambda: nn.LSTM(8, 8),
        lambda: torch.jit.script(nn.Sequential(nn.Linear(8, 8))),
        lambda: torch.compile(nn.Linear(8, 8), backend="eager"),
    ],
    ids=["parametrized", "weight_norm", "lstm", "script", "compiled"],
)
@pytest.mark.parametrize("nested", [False, True])
def test_modules_that_torch_itself_has_wrapped_run_as_before(make, nested):
    model, x = nn.Sequential(nn.Sequential(make())) if nested else make(), torch.randn(4, 8)
    parts = list(model.modules())
    found, tally = tallied(optim.accelerate(model, "all"), x)
    torch.testing.assert_close(found, model(x), atol=0.2, rtol=0)
    assert (list(model.modules()), tally.skipped.keys() | tally.counts.keys()) == (parts, set(optim.SWITCHES))
