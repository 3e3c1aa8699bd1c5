"""The transformer and its window, against diffusers' Wan with a window kept the plain way."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from optim import Options, Store
from tests.helpers import relative_error
from zerostream.workloads.video import loader
from zerostream.workloads.video.config import SIGMAS, TINY
from zerostream.workloads.video.denoiser import Conditioning
from zerostream.workloads.video.model import VideoNetwork

diffusers = pytest.importorskip("diffusers")

TO_WAN = {
    "condition_embedder.text_embedder.linear_1": "text_embedding.0",
    "condition_embedder.text_embedder.linear_2": "text_embedding.2",
    "condition_embedder.time_embedder.linear_1": "time_embedding.0",
    "condition_embedder.time_embedder.linear_2": "time_embedding.2",
    "condition_embedder.time_proj": "time_projection.1",
    "attn1": "self_attn",
    "attn2": "cross_attn",
    "to_out.0": "o",
    "to_": "",
    "norm2": "norm3",
    "net.0.proj": "0",
    "net.2": "2",
    ".scale_shift_table": ".modulation",
    "scale_shift_table": "head.modulation",
    "proj_out": "head.head",
}


class Windowed:
    """Keeps unrotated K/V for every block, and gives the sink and the newest three their positions afresh."""

    def __init__(self, rope, span, config):
        self.rope, self.span, self.config, self.kept, self.block = rope, span, config, {}, 0

    def __call__(self, attn, x, *_):
        q, k, v = attn.norm_q(attn.to_q(x)), attn.norm_k(attn.to_k(x)), attn.to_v(x)
        self.kept[self.block] = k, v
        seen = sorted({0, *range(max(0, self.block - 2), self.block + 1)})
        end = min(3 * self.block + 3, self.span)
        frames = [0, 1, 2, *range(end - 3 * (len(seen) - 1), end)]
        k, v = (torch.cat([self.kept[block][part] for block in seen], 1) for part in (0, 1))
        q, k, v = (part.unflatten(2, (attn.heads, -1)) for part in (q, k, v))
        q, k = self.rotated(q, frames[-3:]), self.rotated(k, frames)
        attended = F.scaled_dot_product_attention(*(part.transpose(1, 2) for part in (q, k, v)))
        return attn.to_out[0](attended.transpose(1, 2).flatten(2))

    def rotated(self, x, frames):
        tables = self.rope(torch.empty(1, 16, 21, *self.config.latent_shape[2:]))
        cos, sin = (table.unflatten(1, (21, -1))[:, frames].flatten(1, 2) for table in tables)
        return x * cos + torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2) * sin


def stock():
    model = diffusers.WanTransformer3DModel(
        num_attention_heads=TINY.heads,
        attention_head_dim=TINY.head_size,
        text_dim=TINY.text_width,
        ffn_dim=TINY.mlp_width,
        num_layers=TINY.layers,
    )
    for parameter in model.parameters():
        noise = torch.randn_like(parameter)
        drawn = 1 + 0.3 * noise if parameter.ndim == 1 else noise / parameter[0].numel() ** 0.5
        parameter.data = drawn.bfloat16().float()  # the loader keeps BF16
    return model.eval()


def wan_names(model, writer):
    for name, tensor in model.state_dict().items():
        for theirs, ours in TO_WAN.items():
            name = name.replace(theirs, ours)
        parts = name.split(".")
        if writer:
            place = -1 if parts[0] == "blocks" else 0
            parts[place] = f"memory_{parts[place]}"
        yield ".".join(["model", *parts]), tensor


@pytest.mark.parametrize("switches", ["none", "fusion"])
@pytest.mark.parametrize(
    ("sets", "span", "picture"), [(2, 12, (64, 96)), (1, 21, (64, 96)), (2, 12, (112, 80)), (2, 12, (64, 144))]
)
def test_single_passes_match_diffusers_through_evictions(sets, span, picture, switches, tmp_path):
    config = replace(TINY, picture=picture)
    oracles, path = [stock() for _ in range(sets)], tmp_path / "model.pt"
    torch.save({"generator_ema": {k: v for role, one in enumerate(oracles) for k, v in wan_names(one, role)}}, path)
    model = VideoNetwork(*loader.weight_sets(loader.read_generator(path), TINY, path)).float()
    windows = [Windowed(oracles[0].rope, span, config) for _ in range(TINY.layers)]
    for oracle in oracles:
        for block, window in zip(oracle.blocks, windows, strict=True):
            block.attn1.set_processor(window)

    def expected(oracle, latent, time):
        return oracle(latent.transpose(0, 1)[None], torch.tensor([time]), text[None]).sample[0].transpose(0, 1)

    context, text = Conditioning(model, Store(), picture=picture), torch.randn(TINY.text_tokens, TINY.text_width)
    text[picture[1] // 8 if sets == 2 else len(text) :] = 0  # padding, which the fused layer takes as one key
    context.prompt(text)
    denoiser = context.denoiser(Options.parse(switches))
    for index in range(10):
        for window in windows:
            window.block = index
        noisy, clean = torch.randn(2, *config.latent_shape)
        time = (1000, 937.5, 833.3333, 625)[index % len(SIGMAS)]
        assert relative_error(denoiser.velocity(noisy, index % len(SIGMAS)), expected(oracles[0], noisy, time)) < 2e-5
        denoiser.commit(clean)
        expected(oracles[-1], clean, 0.0)
