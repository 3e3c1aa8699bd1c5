"""Reading embedding tables. A negative token counts from the end, so the sampler's INVALID is safe."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from optim.kernels.launch import launch, power_of_two, release_consumer, wait_for_producer

SUMMED_COLUMNS = 64


@triton.jit
def chained_lookup(Table, Token, Y, V: tl.constexpr, H: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr):
    ready = release_consumer(CHAINED) + wait_for_producer(CHAINED)
    columns = tl.arange(0, BLOCK)
    row = tl.load(Token + ready)
    row += tl.where(row < 0, V, 0)
    tl.store(Y + ready + columns, tl.load(Table + row * H + columns, mask=columns < H), mask=columns < H)


# fmt: off
@triton.jit
def chained_sum_rows(
    First, Rest, Tokens, Y,
    FIRST: tl.constexpr, EACH: tl.constexpr, TABLES: tl.constexpr, H: tl.constexpr,
    BLOCK_T: tl.constexpr, BLOCK_H: tl.constexpr, CHAINED: tl.constexpr,
):
    tables = wait_for_producer(CHAINED) + tl.arange(0, BLOCK_T)
    tokens = tl.load(Tokens + tables, tables < TABLES, 0)
    rows = tl.where(tables == 0, tokens, (tables - 1) * EACH + tokens)
    rows += tl.where(rows < 0, tl.where(tables == 0, FIRST, (TABLES - 1) * EACH), 0)
    columns = tl.program_id(0) * BLOCK_H + tl.arange(0, BLOCK_H)
    Rows = tl.where(tables == 0, First + rows * H, Rest + rows * H)
    found = tl.load(Rows[:, None] + columns[None, :], (tables[:, None] < TABLES) & (columns[None, :] < H), 0.0)
    tl.store(Y + columns, tl.sum(found.to(tl.float32), 0).to(found.dtype), columns < H)


def sum_rows(first: Tensor, rest: Tensor, tokens: Tensor) -> Tensor:
    tables, width = len(tokens), first.shape[1]
    y = first.new_empty(1, width)
    launch(
        chained_sum_rows, (-(-width // SUMMED_COLUMNS),), first, rest, tokens.contiguous(), y,
        FIRST=len(first), EACH=len(rest) // (tables - 1), TABLES=tables, H=width,
        BLOCK_T=power_of_two(tables), BLOCK_H=SUMMED_COLUMNS, num_warps=1,
    )
    return y
# fmt: on


def lookup(table: Tensor, token: Tensor) -> Tensor:
    rows, width = table.shape
    y = table.new_empty(1, width)
    launch(chained_lookup, (1,), table, token, y, V=rows, H=width, BLOCK=power_of_two(width))
    return y
