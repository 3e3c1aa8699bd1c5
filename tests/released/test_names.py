"""Every public name of release 14a8ce5, under the path that it had there."""

import pickle
from importlib import import_module
from pathlib import Path

import pytest

RELEASED = [line.split() for line in Path(__file__).with_name("names.txt").read_text().splitlines()]


def test_every_released_name_is_still_at_its_path():
    for needed in ("gradio", "triton"):
        pytest.importorskip(needed)
    assert len(RELEASED) > 100
    assert [
        f"{path}.{name}" for path, *names in RELEASED for name in names if not hasattr(import_module(path), name)
    ] == []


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
