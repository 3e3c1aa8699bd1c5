import pytest
import torch

import optim
from optim import DecoderConfig, Graphed, Tally, hardware
from tests.helpers import random_decoder


class Total:
    def __init__(self, device="cuda"):
        self.value = torch.zeros(1, device=device)


def accumulate(x, total):
    total.value += x.sum()
    return total.value * 1


def ones(count):
    return torch.ones(count, device="cuda")


def test_without_a_gpu_the_step_runs_and_the_graph_is_reported_as_skipped():
    with Tally().active() as tally:
        assert Graphed(accumulate, "predictor_graph")(torch.ones(2), Total("cpu")) == 2
    assert (tally.skipped, tally.counts) == ({"predictor_graph": "CUDA graphs need a GPU"}, {})


@pytest.mark.gpu
def test_state_advances_once_a_call_and_results_are_not_overwritten():
    step, total = Graphed(accumulate), Total()
    with Tally().active() as tally:
        results = [step(ones(2) * index, total) for index in range(1, 5)]
    assert [result.item() for result in results] == [2, 6, 12, 20]
    assert (tally.counts["steady_graph"], len(tally.paid)) == (3, 1)


@pytest.mark.gpu
def test_each_state_gets_its_own_graph_and_shapes_past_the_limit_run_eagerly():
    step, first, second = Graphed(accumulate, limit=2), Total(), Total()
    with Tally().active() as tally:
        for _ in range(3):
            step(ones(1), first)
            step(ones(1), second)
            step(ones(10), second)
    assert (first.value.item(), second.value.item()) == (3, 33)
    assert tally.counts["steady_graph"] == 4
    assert "limit of 2 graphs" in tally.skipped["steady_graph"]


@pytest.mark.gpu
@pytest.mark.parametrize("supported", [True, False])
def test_dependent_launch_changes_no_bit_and_its_absence_is_reported(supported, monkeypatch):
    if not supported:
        monkeypatch.setattr(hardware, "dependent_launch_obstacle", lambda device: "too old")
    elif reason := hardware.dependent_launch_obstacle(torch.device("cuda")):
        pytest.skip(reason)
    model = optim.fuse(random_decoder(DecoderConfig(4, 1024, 3072, 16, 8, 128), "cuda", torch.bfloat16))
    rows = torch.randn(300, 1, 1024).to(model.norm.weight)
    outputs = []
    with Tally().active() as tally:
        for step in (model.step, Graphed(model.step)):
            cache = model.new_cache(4096)
            outputs.append(torch.cat([step(row, cache) for row in rows]))
    assert torch.equal(*outputs)
    assert (tally.counts["dependent_launch"] >= 299 * 20) == supported
    assert tally.skipped == ({} if supported else {"dependent_launch": "too old"})


@pytest.mark.gpu
def test_launches_are_counted_with_and_without_the_graph():
    found = []
    for enabled in (False, True):
        step, total = Graphed(accumulate, enabled=enabled), Total()
        with Tally(launches={}).active() as tally:
            for _ in range(2):
                step(ones(2), total)
        assert total.value.item() == 4
        found.append(tally.launches["accumulate"])
    assert found == [(3, 3), (5, 3)]  # a sum, an add and a product; then also a copy in and a copy out


@pytest.mark.gpu
def test_buckets_in_one_pool_keep_their_results_and_add_little_memory():
    def step(x):
        return (x.repeat(1, 2**18) + 1).sum(1)

    graphed, inputs = Graphed(step, one_pool=True), [torch.rand(rows, 1, device="cuda") for rows in (64, 48, 32)]
    for x in inputs * 2:
        torch.testing.assert_close(graphed(x), step(x))
    first, *later = (capture.pool_bytes for capture in graphed._captures.values())
    assert sum(later) < first / 4


@pytest.mark.gpu
def test_random_draws_still_work_after_a_capture_that_cuda_invalidated():
    with Tally().active() as counted:
        Graphed(lambda x: x * x.sum().item())(torch.ones(4, device="cuda"))
    assert "could not be captured" in counted.skipped["steady_graph"]
    assert torch.randn(8, device="cuda").std() > 0
    torch.cuda.empty_cache()
