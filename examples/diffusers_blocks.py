"""Compile a diffusers transformer's blocks, which `aoti` finds through `_repeated_blocks`.

The model is a small LTX-Video transformer with random weights, so there is nothing to download and no picture to see.
In a pipeline, the same call is `pipe.transformer = optim.aoti(pipe.transformer)`.

    python examples/diffusers_blocks.py
"""

from typing import Any

import torch
from diffusers import LTXVideoTransformer3DModel

import optim

torch.set_grad_enabled(False)
device = "cuda" if torch.cuda.is_available() else "cpu"
model: Any = LTXVideoTransformer3DModel(
    num_layers=4, num_attention_heads=2, attention_head_dim=32, cross_attention_dim=64, caption_channels=32
)
model = model.to(device).eval()
given = {
    "hidden_states": torch.randn(1, 2 * 4 * 4, 128, device=device),
    "encoder_hidden_states": torch.randn(1, 8, 32, device=device),
    "encoder_attention_mask": torch.ones(1, 8, device=device),
    "timestep": torch.tensor([500], device=device),
    "num_frames": 2,
    "height": 4,
    "width": 4,
}

fast = optim.aoti(model)

with optim.Tally().active() as tally:
    found, expected = fast(**given).sample, model(**given).sample
print(f"Random weights. Blocks: {model._repeated_blocks}")
print(f"Ran: {dict(tally.counts)}\nSkipped: {tally.skipped}")
print(f"Relative error: {(found - expected).norm() / expected.norm():.1e}")
print("Optimised against original:", optim.compare(lambda: model(**given), lambda: fast(**given)))
