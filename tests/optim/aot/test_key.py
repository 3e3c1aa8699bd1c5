import functools
import importlib
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import optim
from optim.aot import key as cache_key
from optim.aot.store import digest
from zerostream.workloads.video import config as video_config
from zerostream.workloads.video import fused as video_fused
from zerostream.workloads.video import model as video_model


def key(block):
    return digest(cache_key.settings(block), cache_key.code_version(block))


class Holder(nn.Module):
    def __init__(self, held):
        super().__init__()
        self.held = [held]


@dataclass(slots=True)
class Slotted:
    gain: float

    def scale(self, x):
        return x * self.gain


def with_default(value):
    def scale(x, gain=value, *, other=None):
        return x * gain

    return Holder(scale)


def with_class_attribute(value):
    class Local(nn.Module):
        gain = value

    return Local()


def with_closed_method(value):
    class Local(nn.Module):
        @torch.no_grad()
        def forward(self, x):
            return x * value

    return Local()


def with_hook(value):
    block = nn.Identity()
    block.register_forward_hook(lambda module, args, output: output * value)
    return block


def without_source(value):
    scope = {"nn": nn, "__name__": "__main__"}
    exec(f"class Typed(nn.Module):\n def forward(self, x): return x * {value}", scope)
    return scope["Typed"]()


def with_outside_module(value):
    outside = nn.Linear(2, 2, bias=False)
    outside.weight.fill_(value)
    return Holder(outside.forward)


MAKERS = {
    "partial": lambda value: Holder(functools.partial(F.leaky_relu, negative_slope=value)),
    "closure": lambda value: Holder(lambda x: x * value),
    "lambdas on one line": lambda value: Holder((lambda x: x + x, lambda x: x * x)[value > 0.1]),
    "builtin": lambda value: Holder(torch.sin if value > 0.1 else torch.cos),
    "operator": lambda value: Holder(torch.ops.aten.sin if value > 0.1 else torch.ops.aten.cos),
    "cached function": lambda value: Holder(functools.cache(lambda: value)),
    "bound method": lambda value: Holder(Slotted(value).scale),
    "tensor in a list": lambda value: Holder(torch.tensor(value, dtype=torch.bfloat16)),
    "array": lambda value: Holder(np.array([value])),
    "slice": lambda value: Holder(slice(value)),
    "order of a dict": lambda value: Holder(dict.fromkeys("ab" if value > 0.1 else "ba")),
    "deep": lambda value: Holder(functools.reduce(lambda inner, _: SimpleNamespace(inner=inner), range(9), value)),
    "default": with_default,
    "class attribute": with_class_attribute,
    "closure of a method": with_closed_method,
    "hook": with_hook,
    "no source": without_source,
    "outside module": with_outside_module,
}


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_a_value_that_tracing_freezes_is_in_the_key(make):
    assert key(make(0.01)) == key(make(0.01)) != key(make(0.5))


@pytest.mark.parametrize(
    ("imported", "read"),
    [("from sizes import EPS", "EPS"), ("import sizes", "sizes.EPS"), ("from sizes import eps", "eps()")],
)
def test_a_file_that_a_block_only_imports_from_is_in_the_key(tmp_path, monkeypatch, imported, read):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    source = (
        f"import torch\n{imported}\nclass B(torch.nn.Module):\n def forward(self, x): return [x + {read} for _ in x]"
    )
    (tmp_path / "a_block.py").write_text(source)

    def key_with(eps):
        (tmp_path / "sizes.py").write_text(f"EPS = {eps}\ndef eps(): return EPS")
        importlib.invalidate_caches()
        block = importlib.import_module("a_block").B()
        del sys.modules["a_block"], sys.modules["sizes"]
        return key(block)

    assert key_with(1e-6) == key_with(1e-6) != key_with(0.125)


def test_globals_and_patches_made_at_run_time_are_in_the_key(monkeypatch):
    block = video_model.AfterAttention(video_config.TINY)
    keys = [key(block)]
    for patch in ((video_model, "EPS", 0.1), (F, "gelu", lambda x: x), (nn.Linear, "forward", lambda self, x: x)):
        monkeypatch.setattr(*patch)
        keys.append(key(block))
    assert len(set(keys)) == 4


def our_blocks():
    """Each kind of block that the workloads compile, as lists of layers."""
    decoder = optim.Decoder(optim.DecoderConfig(2, 64, 64, 2, 1, 32))
    layers = video_model.Layers(video_config.TINY)
    fused = video_fused.FusedLayers(layers.before, layers.after)
    decoders = (decoder, optim.fp8(decoder), optim.fuse(decoder), optim.fuse(optim.fp8(decoder)))
    return [*(form.layers for form in decoders), layers.before, layers.after, fused.before, fused.after]


def all_keys():
    from transformers import LlamaConfig, LlamaModel

    stock = LlamaModel(LlamaConfig(hidden_size=16, intermediate_size=16, num_hidden_layers=2, num_attention_heads=2))
    before = key(stock.layers[0])
    stock(torch.tensor([[1]]))
    assert before == key(stock.layers[0]) == key(stock.layers[1])
    return [before, *(key(layers[0]) for layers in our_blocks())]


def test_our_layers_share_a_key_and_need_no_check():
    for layers in our_blocks():
        assert key(layers[0]) == key(layers[1])
        assert cache_key.is_complete(layers[0])


@pytest.mark.slow
def test_keys_are_the_same_in_another_process_and_folder(tmp_path):
    root = Path(optim.__file__).parents[1]
    home = tmp_path / "site-packages"
    home.mkdir()
    for package in ("optim", "zerostream", "tests"):
        (home / package).symlink_to(root / package)
    command = [sys.executable, "-c", f"from {__name__} import all_keys; print(all_keys())"]
    env = {**os.environ, "PYTHONHASHSEED": "7", "PYTHONPATH": str(home)}
    printed = subprocess.run(command, cwd=home, env=env, capture_output=True, text=True, check=True).stdout
    assert printed.strip() == str(all_keys())
