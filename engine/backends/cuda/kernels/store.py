"""Rotates a step's queries and keys, and stores its keys and values, in one launch."""

import triton
import triton.language as tl
from torch import Tensor

from engine.backends.cuda.kernels.paging import BlockTables, slots_of
from engine.backends.cuda.kernels.rows import ELEMENTS_PER_PROGRAM, with_contiguous_columns


@triton.jit
def load_rotated(
    source: tl.tensor, is_real: tl.tensor, dims: tl.tensor, angles: tl.tensor, PAIRS: tl.constexpr
) -> tl.tensor:
    """Dimension i is paired with i + PAIRS. Those beyond the pairs pass through."""
    values = tl.load(source, is_real, 0.0).to(tl.float32)
    is_first = dims < PAIRS
    is_second = (dims >= PAIRS) & (dims < 2 * PAIRS)
    pair = dims % PAIRS
    cosines = tl.load(angles + pair, dims < 2 * PAIRS, 1.0).to(tl.float32)
    sines = tl.load(angles + PAIRS + pair, dims < 2 * PAIRS, 0.0).to(tl.float32)
    later = tl.load(source + PAIRS, is_real & is_first, 0.0).to(tl.float32)
    earlier = tl.load(source - PAIRS, is_real & is_second, 0.0).to(tl.float32)
    return values * cosines + (earlier - later) * sines


@triton.jit
def store_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    angles: tl.tensor,
    rotated_queries: tl.tensor,
    kv: tl.tensor,
    positions: tl.tensor,
    blocks: tl.tensor,
    table_starts: tl.tensor,
    QUERY_STRIDE: tl.constexpr,
    KEY_STRIDE: tl.constexpr,
    VALUE_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    PAIRS: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    HEADS_AT_ONCE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * HEADS_AT_ONCE + tl.arange(0, HEADS_AT_ONCE)[:, None]
    dims = tl.arange(0, PADDED_WIDTH)[None, :]
    columns = heads * WIDTH + dims
    is_query = (heads < HEADS) & (dims < WIDTH)
    is_kv = (heads < KV_HEADS) & (dims < WIDTH)

    if angles is None:
        key = tl.load(keys + row * KEY_STRIDE + columns, is_kv, 0.0)
    else:
        own_angles = angles + row * (2 * PAIRS)
        key = load_rotated(keys + row * KEY_STRIDE + columns, is_kv, dims, own_angles, PAIRS)
        query = load_rotated(queries + row * QUERY_STRIDE + columns, is_query, dims, own_angles, PAIRS)
        tl.store(rotated_queries + row * (HEADS * WIDTH) + columns, query, is_query)

    slot = slots_of(blocks + tl.load(table_starts + row), tl.load(positions + row), True)
    target = kv + slot * (2 * KV_HEADS * WIDTH) + columns
    tl.store(target, key, is_kv)
    tl.store(target + KV_HEADS * WIDTH, tl.load(values + row * VALUE_STRIDE + columns, is_kv, 0.0), is_kv)


def store(
    kv: Tensor,
    positions: Tensor,
    tables: BlockTables,
    keys: Tensor,
    values: Tensor,
    queries: Tensor | None = None,
    angles: Tensor | None = None,
) -> Tensor | None:
    """`kv` is one layer of the paged cache. Given queries and angles, it returns the rotated queries."""
    _, _, kv_heads, width = kv.shape
    keys, values = with_contiguous_columns(keys), with_contiguous_columns(values)
    rotated, heads, query_stride, pairs = None, kv_heads, 0, 0
    if queries is not None and angles is not None:
        queries, angles = with_contiguous_columns(queries), angles.contiguous()
        rotated = queries.new_empty(queries.shape)
        heads, query_stride, pairs = queries.shape[1] // width, queries.stride(0), angles.shape[1] // 2
    padded_width = triton.next_power_of_2(width)
    heads_at_once = max(ELEMENTS_PER_PROGRAM // padded_width, 1)
    store_kernel[keys.shape[0], triton.cdiv(heads, heads_at_once)](
        queries,
        keys,
        values,
        angles,
        rotated,
        kv,
        positions,
        tables.blocks,
        tables.starts,
        QUERY_STRIDE=query_stride,
        KEY_STRIDE=keys.stride(0),
        VALUE_STRIDE=values.stride(0),
        HEADS=heads,
        KV_HEADS=kv_heads,
        WIDTH=width,
        PAIRS=pairs,
        PADDED_WIDTH=padded_width,
        HEADS_AT_ONCE=heads_at_once,
    )
    return rotated
