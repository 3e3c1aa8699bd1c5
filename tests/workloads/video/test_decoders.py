import pytest
import torch
import torch.nn.functional as F

from tests.helpers import CPU, relative_error
from zerostream.workloads.video.decoders import WanVae
from zerostream.workloads.video.fused_taehv import fuse_taehv


def streamed(decoder, latents):
    state = {}
    blocks = [decoder(block, state) for block in latents.split(3)]
    assert [len(block) for block in blocks] == [9, 12, 12]
    return torch.cat(blocks)


def whole_taehv(weights, x):
    """The published layers in their published order, over the whole clip at once."""

    def conv(x, name):
        weight = weights[f"decoder.{name}.weight"]
        return F.conv2d(x, weight, weights.get(f"decoder.{name}.bias"), padding=weight.shape[-1] // 2)

    x = conv(3 * torch.tanh(x / 3), 1).relu()
    for stage in (3, 9, 15):
        for index in range(stage, stage + 3):
            both = torch.cat((x, torch.cat((torch.zeros_like(x[:1]), x[:-1]))), 1)
            x = (
                x + conv(conv(conv(both, f"{index}.conv.0").relu(), f"{index}.conv.2").relu(), f"{index}.conv.4")
            ).relu()
        x = F.interpolate(x, scale_factor=2)
        x = conv(conv(x, f"{stage + 4}.conv").reshape(-1, *x.shape[1:]), stage + 5)
    return conv(x.relu(), 22)[3:]


@pytest.mark.parametrize("fused", [False, True])
def test_taehv_block_by_block_equals_a_whole_decode(video, device, fused):
    decoder, latents = video.parts.decoder("taehv", CPU, torch.float32), 2 * torch.randn(9, 16, 4, 6)
    expected = whole_taehv(decoder.state_dict(), latents)
    found = streamed((fuse_taehv(decoder) if fused else decoder).to(device), latents.to(device)).cpu()
    assert relative_error(found, expected) < (5e-3 if device.type == "cuda" else 1e-5)  # cuDNN uses TF32


def test_the_wan_vae_block_by_block_equals_a_whole_decode():
    vae, latents = pytest.importorskip("diffusers").AutoencoderKLWan(base_dim=4).eval(), torch.randn(9, 16, 4, 6)
    mean, std = (torch.tensor(values).view(16, 1, 1, 1) for values in (vae.config.latents_mean, vae.config.latents_std))
    whole = vae.decode((latents.transpose(0, 1) * std + mean)[None]).sample[0].transpose(0, 1)
    assert relative_error((2 * streamed(WanVae(vae), latents) - 1).clamp(-1, 1), whole) < 1e-5
