"""Every public name of releases 14a8ce5 and ddff3e0, under the path that it had there."""

import inspect
import pickle
import pkgutil
from importlib import import_module
from pathlib import Path

import pytest
import torch

RELEASED = [line.split() for file in Path(__file__).parent.glob("names*.txt") for line in file.read_text().splitlines()]


def test_every_released_name_is_still_at_its_path():
    for needed in ("gradio", "triton"):
        pytest.importorskip(needed)
    assert len(RELEASED) > 100
    assert [
        f"{path}.{name}" for path, *names in RELEASED for name in names if not hasattr(import_module(path), name)
    ] == []


def takes(function, parameters):
    """`parameters` are written `name`, `*name` if keyword-only, and with a final `=` if optional."""
    signature = inspect.signature(function)
    released = getattr(function.__init__ if inspect.isclass(function) else function, "released", {})
    names = {each: released.get(name := each.strip("*="), name) for each in parameters}
    needed = [each for each in parameters if not each.endswith("=")]
    for given in (parameters, needed):
        signature.bind(
            *[None for each in given if each == "self"], **{names[each]: None for each in given if each != "self"}
        )
    positional = [names[each] for each in parameters if not each.startswith("*")]
    bound = signature.bind_partial(*positional).arguments
    return all(value == name for name, value in bound.items() if isinstance(value, str))


def test_every_released_function_and_method_takes_its_arguments_by_name_and_in_order():
    for needed in ("gradio", "triton"):
        pytest.importorskip(needed)
    broken = []
    for path, *parameters in map(str.split, Path(__file__).with_name("signatures.txt").read_text().splitlines()):
        try:
            found = pkgutil.resolve_name(path)
            assert not parameters or takes(found, parameters)
        except (AttributeError, AssertionError, TypeError) as error:
            broken.append(f"{path}: {error}")
    assert broken == []


def test_a_released_keyword_reaches_its_parameter():
    from optim.kernels.dit_reference import rotate

    quarter_turn = torch.tensor([[[0.0, 1.0]]])
    assert rotate(torch.tensor([[1.0, 2.0]]), turns=quarter_turn).tolist() == [[-2.0, 1.0]]


def test_a_released_path_gives_the_very_objects_and_patches_reach_them(monkeypatch):
    from zerostream.speech import listener
    from zerostream.speech.picker import Picker

    import optim
    from zerostream.workloads.speech import router, transcription

    assert Picker is router.Router
    assert optim.quantise.fp8 is optim.fp8
    assert pickle.loads(b"czerostream.speech.picker\nPicker\n.") is Picker
    monkeypatch.setattr(listener, "DEFAULT_WHISPER", "patched")
    assert transcription.DEFAULT_WHISPER == "patched"
    with pytest.raises(ImportError):
        from zerostream.worker import Nothing  # noqa: F401
