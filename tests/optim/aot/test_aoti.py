import json
import re
import shutil
import subprocess
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import optim
from optim import Store, Tally, hardware
from optim.aot import compiler
from optim.aot import key as cache_key
from optim.aot.store import Target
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


@pytest.fixture
def quick_compiler(built, monkeypatch):
    """Stands in for a second compile of the same block, by copying the first."""

    def copy(self, leaves, nesting, path):
        shutil.copy(next(built[0].folder.rglob("*.pt2")), path)
        return {}

    monkeypatch.setattr(compiler.CompiledBlock, "_compile", copy)


def test_one_package_serves_every_layer(built):
    assert kinds(built[1]) == ["compile", "load"]
    assert built[1].counts["aoti"] == 3


def test_other_weights_load_that_package_and_need_no_compiler(store, no_compiler):
    tally = attempt(randomised(Stack()), store)
    assert (kinds(tally), tally.counts["aoti"]) == (["load"], 3)


def test_blocks_wrapped_as_released_share_a_package_through_a_plain_dict(store, no_compiler):
    model, runners, x = randomised(Stack()), {}, torch.randn(2, 8)
    wrapped = [compiler.CompiledBlock(layer, store, runners) for layer in model.layers]
    with Tally().active() as tally:
        for block, layer in zip(wrapped, model.layers, strict=True):
            torch.testing.assert_close(block(x, 2), layer(x, 2))
    assert (kinds(tally), tally.counts["aoti"]) == (["load"], 3)
    assert len({block.structure for block in wrapped}) == 1
    assert compiler.CompiledBlock(Block().double(), store, runners).structure != wrapped[0].structure


@pytest.mark.parametrize("args", [(torch.randn(3, 8),), (torch.randn(8, 2).T,), (torch.randn(2, 8), 5)])
def test_another_shape_stride_or_python_value_never_reaches_that_package(store, no_compiler, args):
    tally = attempt(randomised(Stack()), store, *args)
    assert tally.skipped == {"aoti": "no package is built for Block, and no C++ compiler was found"}


def spoil(change, store, monkeypatch):
    """Make the stored package unusable, and return what the reason should say of it."""
    (package,) = store.folder.rglob("*.pt2")
    manifest = package.with_name("manifest.json")
    built = json.loads(manifest.read_text())["target"]
    if change == "architecture":
        monkeypatch.setattr(hardware, "architecture", lambda device: "sm_120")
        return f"was built for architecture {built['architecture']} (this is sm_120)"
    if change == "torch":
        monkeypatch.setattr(torch, "__version__", "1.0")
        return f"was built for torch {built['torch']} (this is 1.0)"
    if change == "code":
        monkeypatch.setattr(cache_key, "code_version", lambda block: "edited")
        return f"was built for code version {built['code']} (this is edited)"
    damaged = package if change == "package" else manifest
    damaged.write_bytes(damaged.read_bytes()[:-100])
    return "is corrupt"


@pytest.mark.parametrize("change", ["package", "manifest", "architecture", "torch", "code"])
def test_a_package_that_is_corrupt_or_for_another_target_is_refused_by_name(store, monkeypatch, change):
    fault, store.compile = spoil(change, store, monkeypatch), False
    tally = attempt(randomised(Stack()), store)
    assert (kinds(tally), tally.counts["aoti"]) == ([], 0)
    assert tally.skipped == {"aoti": f"the package for Block {fault}, and compiling is turned off"}


@pytest.mark.parametrize("change", ["package", "architecture"])
def test_a_refused_package_is_replaced_with_a_note(store, monkeypatch, quick_compiler, change):
    fault = spoil(change, store, monkeypatch)
    tally = attempt(randomised(Stack()), store)
    assert (kinds(tally), tally.counts["aoti"]) == (["compile", "load"], 3)
    assert tally.skipped == {"package": f"the one stored for Block {fault}, so a new one was compiled"}
    assert attempt(randomised(Stack()), store).skipped == {}


@pytest.mark.parametrize("event", ["appears", "allowed"])
def test_a_missing_package_is_not_remembered(built, tmp_path, quick_compiler, event):
    store = Store(tmp_path, compile=False)
    fast, x = optim.aoti(randomised(Stack()), store=store), torch.randn(2, 8)
    with Tally().active() as before:
        fast(x)
    if event == "appears":
        shutil.copytree(built[0].folder, tmp_path, dirs_exist_ok=True)
    else:
        store.compile = True
    with Tally().active() as after:
        fast(x)
    assert before.skipped == {"aoti": "no package is built for Block, and compiling is turned off"}
    assert (after.skipped, after.counts["aoti"]) == ({}, 3)


def test_a_further_folder_is_searched_and_never_written(built, store, tmp_path, monkeypatch, quick_compiler):
    spoil("package", store, monkeypatch)
    tally = attempt(randomised(Stack()), Store(store.folder, also=[built[0].folder], compile=False))
    assert (tally.skipped, tally.counts["aoti"]) == ({}, 3)
    before = {path: path.read_bytes() for path in store.folder.rglob("*.pt2")}
    own = Store(tmp_path / "own", also=[store.folder])
    assert kinds(attempt(randomised(Stack()), own)) == ["compile", "load"]
    assert {path: path.read_bytes() for path in store.folder.rglob("*.pt2")} == before


def test_a_loaded_package_leaves_no_unpacked_copy(store):
    def mapped():
        lines = Path("/proc/self/maps").read_text().splitlines()
        return {line.split()[5] for line in lines if "/aotinductor/" in line}

    before, fast = mapped(), optim.aoti(randomised(Stack()), store=store)
    x = torch.randn(2, 8)
    first = fast(x)
    (library,) = mapped() - before
    assert not Path(library).parents[4].exists()
    assert torch.equal(fast(x), first)


def test_each_block_and_variant_has_a_readable_folder(built):
    (folder,) = built[0].folder.iterdir()
    assert re.fullmatch("Block-[0-9a-f]{12}", folder.name)
    assert cache_key.label(optim.fp8(Stack()).layers[0]) == "Block.fp8"


def test_the_code_version_follows_every_file_that_a_block_can_reach(tmp_path, monkeypatch):
    copy = shutil.copytree(Path(optim.__file__).parent, tmp_path / "optim")
    monkeypatch.setattr(cache_key, "__file__", str(copy / "aot" / "key.py"))
    monkeypatch.setattr(cache_key, "_library", cache_key._library.__wrapped__)
    versions = [cache_key.code_version(Block())]
    for name in (
        "quantisation/weight_only",
        "layers/sampling",
        "measure/tally",
        "kernels/decode/add_norm",
        "a_new_file",
    ):
        with (copy / f"{name}.py").open("a") as file:
            file.write(f"# {name}")
        versions.append(cache_key.code_version(Block()))
    assert len(set(versions)) == len(versions)


class Unusual(nn.Module):
    """Has what stock blocks have: an index, a config, a loose tensor, and nested arguments and results."""

    def __init__(self, index):
        super().__init__()
        self.linear, self.loose = nn.Linear(8, 8), torch.randn(8)
        self.layer_idx, self.config = index, SimpleNamespace(gain=3)

    def forward(self, x, *, rotary, extras=None):
        y = self.linear(x) * rotary[0] + rotary[1] * extras["scale"] + self.loose
        return {"hidden": y.tanh() * self.config.gain, "rest": (extras["bias"] + y, None)}


class Listed(nn.Module):
    _repeated_blocks = ("Unusual",)

    def __init__(self):
        super().__init__()
        self.first, self.others = Unusual(0), nn.Sequential(Unusual(1), Unusual(2))

    def forward(self, x, **given):
        for block in (self.first, *self.others):
            result = block(x * block.config.gain, **given)
            x = result["hidden"]
        return result


def test_repeated_blocks_take_keyword_nested_and_strided_arguments(tmp_path):
    model, store = randomised(Listed()), Store(tmp_path)

    def run(model):
        rotary = (torch.randn(2, 16)[:, ::2], torch.randn(8).expand(2, 8))
        x, given = torch.randn(2, 8), {"rotary": rotary, "extras": {"scale": 0.5, "bias": torch.randn(8)}}
        with Tally().active() as tally:
            torch.testing.assert_close(optim.aoti(model, store=store)(x, **given), model(x, **given))
        return tally

    tally = run(model)
    assert (kinds(tally), tally.counts["aoti"], tally.skipped) == (["compile", "load"], 3, {})
    store.compile, model.first.config.gain = False, 4
    tally = run(model)
    assert (kinds(tally), tally.counts["aoti"], list(tally.skipped)) == (["load"], 2, ["aoti"])


def test_a_block_that_computes_with_its_index_gets_no_shared_package(tmp_path):
    class Numbered(Block):
        def forward(self, x, gain):
            return x * 2 if self.layer_idx == 0 else x + 1

    model = Stack()
    model.layers = nn.ModuleList(Numbered() for _ in range(2))
    model.layers[0].layer_idx, model.layers[1].layer_idx = 0, 1
    assert "computes with its layer_idx" in attempt(model, Store(tmp_path)).skipped["aoti"]


def test_an_object_argument_or_autocast_is_a_skip_that_names_it(store):
    class Gain:
        def __rmul__(self, x):
            return x * 2

    assert "was given a Gain" in attempt(Stack(), store, torch.randn(2, 8), Gain()).skipped["aoti"]
    with torch.autocast("cpu"):
        assert "autocast" in attempt(Stack(), store).skipped["aoti"]


def test_blocks_that_are_not_there_or_already_compiled_are_errors():
    with pytest.raises(ValueError, match=r"no nn\.ModuleList 'blocks' in Stack\. Its lists include 'layers'"):
        optim.aoti(Stack(), blocks="blocks")
    stack = Stack()
    stack._repeated_blocks = ["Missing"]
    with pytest.raises(ValueError, match=r"no Missing \(its _repeated_blocks\)"):
        optim.aoti(stack)
    for model in (Stack(), Listed()):
        with pytest.raises(ValueError, match="already"):
            optim.aoti(optim.aoti(model))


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


@pytest.mark.parametrize("stage", ["compile", "load"])
@pytest.mark.parametrize("error", [torch.OutOfMemoryError("CUDA"), RuntimeError("NVML_SUCCESS == r INTERNAL ASSERT")])
def test_running_out_of_memory_is_raised_and_not_remembered(tmp_path, quick_compiler, monkeypatch, stage, error):
    def fail(*args):
        raise error

    fast, x = optim.aoti(randomised(Stack()), store=Store(tmp_path)), torch.randn(2, 8)
    failing = (compiler.CompiledBlock, "_compile") if stage == "compile" else (compiler, "LoadedPackage")
    with monkeypatch.context() as patch:
        patch.setattr(*failing, fail)
        with pytest.raises(RuntimeError) as raised:
            fast(x)
    with Tally().active() as tally:
        fast(x)
    assert (raised.value, tally.counts["aoti"], tally.skipped) == (error, 3, {})


def test_a_package_whose_key_may_be_incomplete_is_checked_against_each_layer(tmp_path, quick_compiler):
    gain = ContextVar("gain", default=1)  # its value cannot be seen from outside

    class Swayed(Block):
        def forward(self, x, given):
            return super().forward(x, given * gain.get())

    model = Stack()
    model.layers = nn.ModuleList(Swayed() for _ in range(3))
    assert attempt(randomised(model), Store(tmp_path)).counts["aoti"] == 3
    gain.set(2)
    tally = attempt(model, Store(tmp_path))
    assert (tally.counts["aoti"], "differs from the block" in tally.skipped["aoti"]) == (0, True)


def test_a_change_after_wrapping_does_not_reach_the_old_package(store, no_compiler):
    fast, x = optim.aoti(randomised(Stack()), store=store), torch.randn(2, 8)
    with Tally().active() as tally:
        fast(x)
        fast.train(not fast.training)(x)
    assert (tally.counts["aoti"], list(tally.skipped)) == (3, ["aoti"])


def test_a_block_that_reaches_outside_weights_is_skipped_by_name(store):
    model, outside = Stack(), torch.zeros(2**22 + 1)
    for layer in model.layers:
        layer.tables = [outside]
    assert "large tensors that are not its parameters" in attempt(model, store).skipped["aoti"]


@pytest.mark.parametrize("corrupt", [False, True])
def test_builders_of_one_package_all_succeed_and_agree(tmp_path, corrupt):
    target, together = Target("cpu", "2", "code"), threading.Barrier(8)

    def add(name, number):
        def build(path):
            path.write_bytes(bytes([number]))
            together.wait(30)
            return {"builder": number}

        return Store(tmp_path).add(name, target, build).counts

    for name in map(str, range(30)):
        if corrupt:
            (tmp_path / name / str(target) / "rubbish").mkdir(parents=True)
        with ThreadPoolExecutor(8) as pool:
            counts = list(pool.map(add, [name] * 8, range(8)))
        stored = Store(tmp_path).find(name, target).counts
        assert stored in counts if corrupt else counts == [stored] * 8
        assert [home.name for home in (tmp_path / name).iterdir()] == [str(target)]


def test_the_library_in_a_package_asks_for_no_executable_stack(built, tmp_path):
    with zipfile.ZipFile(next(built[0].folder.rglob("*.pt2"))) as archive:
        library = archive.extract(next(name for name in archive.namelist() if name.endswith(".so")), tmp_path)
    headers = subprocess.run(["readelf", "-lW", library], capture_output=True, text=True, check=True).stdout
    assert re.search(r"GNU_STACK.* (RWE?) ", headers)[1] == "RW"


def test_a_gpu_without_the_cuda_toolkit_is_named_before_compiling(tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "kernel_obstacle", lambda device: None)
    for name in ("CUDA_HOME", "CPATH", "CPLUS_INCLUDE_PATH"):
        monkeypatch.setenv(name, str(tmp_path))
    assert "CUDA toolkit" in hardware.aoti_obstacle(torch.device("cuda"))
    (tmp_path / "include").mkdir()
    (tmp_path / "include" / "cuda.h").touch()
    assert hardware.aoti_obstacle(torch.device("cuda")) is None
