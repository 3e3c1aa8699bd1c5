"""A checkpoint's `config.json`, in Wan's format. Every setting in it is used, or refused by name."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from zerostream.core.errors import CheckpointError
from zerostream.weights.checkpoints import read_json
from zerostream.workloads.video.config import BLOCK_LATENTS, CHANNELS, EPS, FULL, WINDOW_BLOCKS, VideoConfig
from zerostream.workloads.video.model import TIME_WIDTH

SIZES = {
    "num_layers": "layers",
    "dim": "width",
    "ffn_dim": "mlp_width",
    "num_heads": "heads",
    "text_dim": "text_width",
    "text_len": "text_tokens",
}
FIXED = {
    "model_type": "t2v",
    "eps": EPS,
    "freq_dim": TIME_WIDTH,
    "in_dim": CHANNELS,
    "out_dim": CHANNELS,
    "patch_size": [1, 2, 2],
    "qk_norm": True,
    "cross_attn_norm": True,
    "window_size": [-1, -1],
    "local_attn_size": WINDOW_BLOCKS * BLOCK_LATENTS,
    "sink_size": BLOCK_LATENTS,
    "num_frame_per_block": BLOCK_LATENTS,
    "independent_first_frame": False,
    "timestep_shift": 5,
    "denoising_step_list": [1000, 750, 500, 250],
    "warp_denoising_step": True,
    "context_noise": 0,
}
WITHOUT_EFFECT = {"architectures", "dtype", "torch_dtype", "transformers_version"}


def read_config(path: Path) -> VideoConfig:
    sizes = {}
    for name, value in read_json(path).items():
        if name in SIZES:
            if type(value) is not int or value < 1:
                raise CheckpointError(f"{name} in {path} must be a whole number above 0, not {value!r}.")
            sizes[SIZES[name]] = value
        elif name in FIXED and value != FIXED[name]:
            counted = ", the sink included" if name == "local_attn_size" else ""
            raise CheckpointError(f"{name} is {value!r} in {path}, and only {FIXED[name]!r} is supported{counted}.")
        elif name not in FIXED and name not in WITHOUT_EFFECT and not name.startswith("_"):
            raise CheckpointError(f"The setting {name} in {path} is not supported. Remove it if it has no effect.")
    config = replace(FULL, **sizes)  # type: ignore[arg-type]
    if config.width % (2 * config.heads):
        raise CheckpointError(f"dim in {path} must be a multiple of twice num_heads.")
    return config
