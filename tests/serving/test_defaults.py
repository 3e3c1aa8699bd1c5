import pytest
import torch

from zerostream.compare.recorded import recorded
from zerostream.serving.runner import default_options
from zerostream.workloads.registry import WORKLOADS


@pytest.mark.parametrize("name", [name for name in WORKLOADS if name in recorded()])
def test_a_gpu_gets_every_switch_but_those_recorded_as_slowing_the_rest(name, monkeypatch):
    workload = type(WORKLOADS[name]).create("seeded-tiny")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    chosen = default_options(workload)
    for effect in recorded()[name].effects:
        assert getattr(chosen, effect.switch) == (effect.in_all.high >= 1), effect.switch
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert default_options(workload).names == []
