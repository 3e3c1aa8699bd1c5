import pytest
import torch

from optim import DecoderConfig
from optim.fusion.prefill import fused_prefill
from tests.helpers import random_decoder, relative_error


def test_padding_after_a_prompt_changes_nothing(device):
    model = random_decoder(DecoderConfig(2, 48, 80, 6, 2, 16), device)
    rows, outputs = torch.randn(16, 48, device=device), []
    for prompt in ((rows[:5],), (rows, torch.tensor([5], device=device))):
        cache = model.new_cache(16)
        outputs.append(torch.cat([model.prefill(prompt[0], cache, *prompt[1:]), model.step(rows[-1:], cache)]))
    assert relative_error(*outputs) < 1e-5


@pytest.mark.parametrize("features", [{}, {"qk_norm": False, "attention_bias": True, "mlp_bias": True}])
def test_a_fused_prefill_leaves_the_same_state_as_the_plain_one(device, features):
    model = random_decoder(DecoderConfig(3, 48, 80, 6, 2, 16, **features), device)
    rows, plain, fused = torch.randn(16, 48, device=device), model.new_cache(32), model.new_cache(32)
    expected = model.prefill(rows[:5], plain), model.step(rows[-1:], plain)
    found = fused_prefill(model, rows, fused, torch.tensor([5], device=device)), model.step(rows[-1:], fused)
    assert relative_error(torch.cat(found), torch.cat(expected)) < 1e-5
