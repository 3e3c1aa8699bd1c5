import pytest
import torch

from benchmarks.soak import soak, usual_sets


@pytest.mark.slow
def test_a_short_soak_gives_no_wrong_result_and_ends_with_level_memory(device, monkeypatch):
    pytest.importorskip("av")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: device.type == "cuda")
    result = soak(120, "seeded-tiny", usual_sets(), ["single", "batched"], error_every=150)
    outcomes, held = result["outcomes"], result["held_bytes"]
    assert (outcomes["wrong"], result["left_running"]) == (0, 0), outcomes
    assert outcomes["equal to solo"] > 45
    assert min(outcomes[kind] for kind in ("cancelled", "bad input", "memory errors injected")) > 0
    assert held["end"] <= 1.01 * held["start"], held
