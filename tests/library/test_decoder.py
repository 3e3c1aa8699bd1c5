import torch

from optim import DecoderConfig
from tests.helpers import random_decoder, relative_error


def test_padding_after_a_prompt_changes_nothing(device):
    model = random_decoder(DecoderConfig(2, 48, 80, 6, 2, 16), device)
    rows, outputs = torch.randn(16, 48, device=device), []
    for prompt in ((rows[:5],), (rows, torch.tensor([5], device=device))):
        cache = model.new_cache(16)
        outputs.append(torch.cat([model.prefill(prompt[0], cache, *prompt[1:]), model.step(rows[-1:], cache)]))
    assert relative_error(*outputs) < 1e-5
