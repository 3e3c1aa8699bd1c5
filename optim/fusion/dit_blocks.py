"""diffusers' FLUX, Qwen-Image and Wan blocks, with one kernel between each two matrix products.

Each function here takes the place of a block's `forward`, and uses that block's own linears and norm weights.
Between them, a stream of tokens is [batch * tokens, width].
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from optim.fusion.attention import attend
from optim.kernels.dit.reference import Product, Rows
from optim.measure import tally
from optim.quantisation.w8a8 import W8A8Linear, product, row_kernels


class _Stream(NamedTuple):
    """The text's or the picture's half of a block that attends over both."""

    x: Tensor
    modulation: Tensor
    """[batch, 6 * width]: a shift, a scale and a gate for the attention, and then for the MLP."""
    norms: tuple[Any, Any]
    mlp: Any


def flux_double(
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    image_rotary_emb: Any = None,
    joint_attention_kwargs: Any = None,
) -> Any:
    if reason := _obstacle(hidden_states, encoder_hidden_states, temb, joint_attention_kwargs):
        given = hidden_states, encoder_hidden_states, temb, image_rotary_emb, joint_attention_kwargs
        return _unfused(block, reason, *given)
    first, own, time = block.norm1_context, block.norm1, F.silu(temb)
    text = _Stream(encoder_hidden_states, first.linear(time), (first.norm, block.norm2_context), block.ff_context)
    picture = _Stream(hidden_states, own.linear(time), (own.norm, block.norm2), block.ff)
    return _joint(block.attn, text, picture, _rotary(image_rotary_emb), None)


def flux_single(
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    image_rotary_emb: Any = None,
    joint_attention_kwargs: Any = None,
) -> Any:
    if reason := _obstacle(hidden_states, encoder_hidden_states, temb, joint_attention_kwargs):
        given = hidden_states, encoder_hidden_states, temb, image_rotary_emb, joint_attention_kwargs
        return _unfused(block, reason, *given)
    tally.count("fusion")
    both, attn, run = torch.cat((encoder_hidden_states, hidden_states), 1), block.attn, row_kernels(hidden_states)
    shift, scale, gate = _modulations(block.norm.linear(F.silu(temb)), 3)
    linears, x = _projections(attn), _flat(both)
    _, rows = run.add_norm(x, None, None, 1 + scale, shift, block.norm.norm.eps, _fp8(*linears, block.proj_mlp))
    heads = _new_heads(both, both.shape[1], attn.heads)
    _place(_products(linears, rows), (attn.norm_q, attn.norm_k), _rotary(image_rotary_emb), heads, 0)
    attended = _flat(attend(*heads).flatten(2))
    rows = run.activate(product(block.proj_mlp, rows), True, _fp8(block.proj_out), attended)
    both = run.add(x, product(block.proj_out, rows), gate).view(both.shape)
    return both.split_with_sizes([encoder_hidden_states.shape[1], hidden_states.shape[1]], 1)


def qwen_image(
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    encoder_hidden_states_mask: Tensor | None,
    temb: Tensor,
    image_rotary_emb: Any = None,
    joint_attention_kwargs: Any = None,
    modulate_index: Tensor | None = None,
) -> Any:
    mask = encoder_hidden_states_mask
    if reason := _obstacle(hidden_states, encoder_hidden_states, temb, joint_attention_kwargs):
        given = mask, temb, image_rotary_emb, joint_attention_kwargs, modulate_index
        return _unfused(block, reason, hidden_states, encoder_hidden_states, *given)
    text = _Stream(encoder_hidden_states, block.txt_mod(temb), (block.txt_norm1, block.txt_norm2), block.txt_mlp)
    picture = _Stream(hidden_states, block.img_mod(temb), (block.img_norm1, block.img_norm2), block.img_mlp)
    turns = image_rotary_emb and torch.cat([torch.view_as_real(part).float() for part in image_rotary_emb[::-1]])
    if mask is not None:
        mask = torch.cat((mask, mask.new_ones(hidden_states.shape[:2])), 1)[:, None, None]
    return _joint(block.attn, text, picture, turns, mask)


def wan(block: Any, hidden_states: Tensor, encoder_hidden_states: Tensor, temb: Tensor, rotary_emb: Any) -> Tensor:
    if reason := _obstacle(hidden_states, encoder_hidden_states, temb, None):
        return _unfused(block, reason, hidden_states, encoder_hidden_states, temb, rotary_emb)
    tally.count("fusion")
    x, run, own, cross = _flat(hidden_states), row_kernels(hidden_states), block.attn1, block.attn2
    table = block.scale_shift_table + temb.float()  # for each sample or, in Wan 2.2, for each token
    if temb.ndim == 4:
        table = table.expand(*hidden_states.shape[:2], -1, -1)
    shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = _modulations(table.flatten(-2).flatten(0, -2), 6)

    linears, heads = _projections(own), _new_heads(hidden_states, hidden_states.shape[1], own.heads)
    _, rows = run.add_norm(x, None, None, 1 + scale, shift, block.norm1.eps, _fp8(*linears))
    _place(_products(linears, rows), (own.norm_q, own.norm_k), _rotary(rotary_emb), heads, 0)
    delta, norm = _project(own.to_out[0], attend(*heads).flatten(2)), block.norm2
    x, rows = run.add_norm(x, delta, gate, norm.weight, norm.bias, norm.eps, _fp8(cross.to_q))

    q, prompt = torch.empty_like(heads[0]), encoder_hidden_states
    run.place_heads(product(cross.to_q, rows), cross.norm_q.weight, cross.norm_q.eps, None, q, 0)
    linears = [cross.to_kv] if cross.fused_projections else [cross.to_k, cross.to_v]
    if cross.add_k_proj is None:
        attended = _attend_to(q, prompt, linears, cross.norm_k)
    else:  # a picture's tokens come ahead of the text's 512
        attended = _attend_to(q, prompt[:, -512:], linears, cross.norm_k)
        linears = [cross.to_added_kv] if cross.fused_projections else [cross.add_k_proj, cross.add_v_proj]
        attended = attended + _attend_to(q, prompt[:, :-512], linears, cross.norm_added_k)
    delta = _project(cross.to_out[0], attended.flatten(2))
    return _mlp(block.ffn, block.norm3, x, delta, None, mlp_shift, mlp_scale, mlp_gate).view(hidden_states.shape)


def _joint(attn: Any, text: _Stream, picture: _Stream, rotary: Tensor | None, mask: Tensor | None) -> Any:
    tally.count("fusion")
    run, lengths = row_kernels(picture.x), [text.x.shape[1], picture.x.shape[1]]
    heads = _new_heads(picture.x, lengths[0] + lengths[1], attn.heads)
    added = [attn.add_q_proj, attn.add_k_proj, attn.add_v_proj]
    halves = (
        (text, [attn.to_added_qkv] if _merged(attn) else added, (attn.norm_added_q, attn.norm_added_k), 0),
        (picture, _projections(attn), (attn.norm_q, attn.norm_k), lengths[0]),
    )
    modulations = [_modulations(stream.modulation, 6) for stream in (text, picture)]
    for (stream, linears, norms, start), (shift, scale, *_) in zip(halves, modulations, strict=True):
        _, rows = run.add_norm(_flat(stream.x), None, None, 1 + scale, shift, stream.norms[0].eps, _fp8(*linears))
        _place(_products(linears, rows), norms, rotary, heads, start)
    attended = attend(*heads, mask).flatten(2).split_with_sizes(lengths, 1)
    return tuple(
        _mlp(stream.mlp, stream.norms[1], _flat(stream.x), _project(out, part), *own[2:]).view(stream.x.shape)
        for stream, out, part, own in zip(
            (text, picture), (attn.to_add_out, attn.to_out[0]), attended, modulations, strict=True
        )
    )


def _mlp(mlp: Any, norm: Any, x: Tensor, delta: Product, delta_gate: Tensor | None, *modulation: Tensor) -> Tensor:
    """Add the attention's `delta` to `x`, and then the MLP's."""
    run, up, down, (shift, scale, gate) = row_kernels(x), mlp.net[0].proj, mlp.net[2], modulation
    x, rows = run.add_norm(x, delta, delta_gate, 1 + scale, shift, norm.eps, _fp8(up))
    return run.add(x, product(down, run.activate(product(up, rows), True, _fp8(down))), gate)


def _attend_to(q: Tensor, prompt: Tensor, linears: Sequence[nn.Module], norm: Any) -> Tensor:
    keys, values, _ = _new_heads(prompt, prompt.shape[1], q.shape[2])
    _place(_products(linears, _rows(prompt, *linears), 2), (norm,), None, (keys, values), 0)
    return attend(q, keys, values)


def _place(products: Sequence[Product], norms: Any, rotary: Tensor | None, heads: Sequence[Tensor], start: int) -> None:
    """The values come last, and are neither normed nor rotated."""
    run = row_kernels(heads[0])
    if rotary is not None and rotary.shape[0] != heads[0].shape[1]:  # the kernel would read out of bounds
        raise ValueError(f"There are {heads[0].shape[1]} tokens, and {rotary.shape[0]} rotary positions.")
    for each, norm, out in zip(products, norms, heads, strict=False):
        run.place_heads(each, norm.weight, norm.eps, rotary, out, start)
    run.place_heads(products[-1], None, 0.0, None, heads[-1], start)


def _projections(attn: Any) -> list[nn.Module]:
    return [attn.to_qkv] if _merged(attn) else [attn.to_q, attn.to_k, attn.to_v]


def _merged(attn: Any) -> bool:
    """Whether the stock processor uses what `fuse_qkv_projections` has made. Qwen-Image's never does."""
    return attn.fused_projections and type(attn).__name__ != "Attention"


def _products(linears: Sequence[nn.Module], rows: Rows, count: int = 3) -> list[Product]:
    """`count` products, from as many linears or from the one that `fuse_qkv_projections` has made of them."""
    if len(linears) > 1:
        return [product(linear, rows) for linear in linears]
    raw, scale, bias = product(linears[0], rows)
    biases = [None] * count if bias is None else bias.chunk(count)
    return [Product(part.contiguous(), scale, own) for part, own in zip(raw.chunk(count, 1), biases, strict=True)]


def _project(linear: nn.Module, x: Tensor) -> Product:
    return product(linear, _rows(x, linear))


def _rows(x: Tensor, *linears: nn.Module) -> Rows:
    return row_kernels(x).activate(Product(_flat(x)), quantise=True) if _fp8(*linears) else (_flat(x),)


def _fp8(*linears: nn.Module) -> bool:
    return all(isinstance(linear, W8A8Linear) for linear in linears)


def _flat(x: Tensor) -> Tensor:
    return x.contiguous().flatten(0, 1)


def _new_heads(like: Tensor, tokens: int, heads: int) -> tuple[Tensor, Tensor, Tensor]:
    shape = like.shape[0], tokens, heads, int(like.shape[2]) // heads
    return like.new_empty(shape), like.new_empty(shape), like.new_empty(shape)


def _modulations(table: Tensor, count: int) -> list[Tensor]:
    return [part.contiguous() for part in table.float().chunk(count, 1)]


def _rotary(table: Sequence[Tensor] | None) -> Tensor | None:
    """From cosines and sines that are each given twice, to [tokens, size / 2, (cos, sin)]."""
    if table is None:
        return None
    cos, sin = (part.flatten(0, -2).float() for part in table)
    return torch.stack((cos[:, 0::2], sin[:, 1::2]), -1)


def _obstacle(picture: Tensor, text: Tensor, temb: Tensor, extras: Any) -> str | None:
    if extras:
        return f"the fused blocks take no {next(iter(extras))}"
    if not picture.shape[0] == text.shape[0] == temb.shape[0] or picture.dtype != text.dtype:
        return "the picture, the prompt and the timestep differ in batch size or type"
    return None


def _unfused(block: Any, reason: str, *given: Any) -> Any:
    tally.skip("fusion", reason)
    return type(block).forward(block, *given)
