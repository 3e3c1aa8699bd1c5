import pytest
import torch

from zerostream.compare.recorded import recorded
from zerostream.serving.runner import default_options
from zerostream.workloads.registry import WORKLOADS


@pytest.mark.parametrize(("name", "left_off"), [("speech", {"aoti"}), ("text", set()), ("video", set())])
def test_a_gpu_gets_no_switch_recorded_as_slowing_the_rest_and_lacks_none_that_pays(name, left_off, monkeypatch):
    workload = type(WORKLOADS[name]).create("seeded-tiny")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    chosen = default_options(workload)
    for effect in recorded()[name].effects:
        assert getattr(chosen, effect.switch) == (effect.switch not in left_off), effect.switch
        assert effect.verdict == "skip" if effect.switch in left_off else effect.in_all.high >= 1, effect.switch
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert default_options(workload).names == []
