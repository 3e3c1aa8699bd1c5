import shutil

import pytest
import torch
from torch import nn

import optim
from optim import Store, Tally, fingerprint, hardware
from tests.helpers import randomised


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)
        self.register_buffer("offset", torch.randn(8), persistent=False)

    def forward(self, x, gain):
        return self.linear(x).tanh() * gain + self.offset


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Block() for _ in range(3))

    def forward(self, x, gain=2):
        for layer in self.layers:
            x = layer(x, gain)
        return x


def attempt(model, store, *args):
    """Run a freshly compiled clone, check it against the model, and return what happened."""
    args = args or (torch.randn(2, 8),)
    with Tally().active() as tally:
        torch.testing.assert_close(optim.aoti(model, store=store)(*args), model(*args))
    return tally


def kinds(tally):
    return [cost.kind for cost in tally.paid]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    store = Store(tmp_path_factory.mktemp("store"))
    with torch.no_grad():
        return store, attempt(randomised(Stack()), store)


@pytest.fixture
def store(built, tmp_path):
    return Store(shutil.copytree(built[0].folder, tmp_path / "store"))


@pytest.fixture
def no_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "a-compiler-that-is-not-there")


def test_one_package_serves_every_layer(built):
    assert kinds(built[1]) == ["compile", "load"]
    assert built[1].counts["aoti"] == 3


def test_other_weights_load_that_package_and_need_no_compiler(store, no_compiler):
    tally = attempt(randomised(Stack()), store)
    assert (kinds(tally), tally.counts["aoti"]) == (["load"], 3)


@pytest.mark.parametrize("args", [(torch.randn(3, 8),), (torch.randn(8, 2).T,), (torch.randn(2, 8), 5)])
def test_another_shape_stride_or_python_value_never_reaches_that_package(store, no_compiler, args):
    tally = attempt(randomised(Stack()), store, *args)
    assert tally.skipped == {"aoti": "no package is built for Block, and no C++ compiler was found"}


@pytest.mark.parametrize("change", ["corrupt", "architecture", "torch", "code"])
def test_a_package_that_is_corrupt_or_for_another_target_is_not_loaded(store, no_compiler, monkeypatch, change):
    if change == "corrupt":
        (package,) = store.folder.rglob("*.pt2")
        package.write_bytes(package.read_bytes()[:-100])
    elif change == "architecture":
        monkeypatch.setattr(hardware, "architecture", lambda device: "sm_120")
    elif change == "torch":
        monkeypatch.setattr(torch, "__version__", "1.0")
    else:
        monkeypatch.setattr(fingerprint, "code_version", lambda block: "edited")
    tally = attempt(randomised(Stack()), store)
    assert (kinds(tally), list(tally.skipped)) == ([], ["aoti"])


def test_a_failed_compile_is_reported_and_leaves_nothing_behind(tmp_path, monkeypatch):
    def fail(*args, **kwargs):
        raise RuntimeError("out of luck\nand much more")

    monkeypatch.setattr(torch.export, "export", fail)
    tally = attempt(randomised(Stack()), Store(tmp_path))
    assert tally.skipped == {"aoti": "Block did not compile or load (RuntimeError: out of luck)"}
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_a_skip_that_no_tally_would_hear_is_a_warning(tmp_path, no_compiler):
    with pytest.warns(UserWarning, match="aoti was skipped"):
        optim.aoti(Stack(), store=Store(tmp_path))(torch.randn(2, 8))
