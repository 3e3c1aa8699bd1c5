import pytest
import torch

from zerostream.compare.recorded import recorded
from zerostream.serving.runner import default_options
from zerostream.workloads.registry import WORKLOADS

LEFT_OFF = {("speech", "aoti")}


@pytest.mark.parametrize("name", [name for name in WORKLOADS if name in recorded()])
def test_a_gpu_gets_no_switch_recorded_as_slowing_the_rest_and_lacks_none_that_pays(name, monkeypatch):
    workload = type(WORKLOADS[name]).create("seeded-tiny")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    chosen = default_options(workload)
    for effect in recorded()[name].effects:
        off = (name, effect.switch) in LEFT_OFF
        assert getattr(chosen, effect.switch) == (not off), effect.switch
        if off:
            assert effect.verdict == "skip", effect.switch
        else:
            assert effect.in_all.high >= 1, effect.switch
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert default_options(workload).names == []
