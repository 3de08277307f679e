"""Attention for sequences that each add one token, which is bound by reading their cache."""

import torch
import triton
import triton.language as tl

_LAUNCH = {"TILE": 64, "num_warps": 4, "num_stages": 2}


def attend(
    query: torch.Tensor,
    cache: torch.Tensor,
    block_table: torch.Tensor,
    lengths: torch.Tensor,
    output: torch.Tensor,
    scale: float,
    shared: int,
    shared_lse: torch.Tensor,
) -> None:
    """``cache`` is (block, head, token, key and value), and ``query`` and ``output`` (sequence, head, size).

    The first ``shared`` tokens are not read. ``output`` comes with the attention over those, and
    ``shared_lse`` (head, sequence) with the logarithm of its denominator.
    """
    (sequences, heads, size), (_, cache_heads, block_size, _) = query.shape, cache.shape
    group = heads // cache_heads
    _attend[(sequences * cache_heads,)](
        *(query, cache, block_table, lengths, output, shared_lse, scale, shared, shared_lse.stride(0)),
        *(*query.stride()[:2], output.stride(0), block_table.stride(0), *cache.stride()[:3]),
        *(cache_heads, group, max(16, triton.next_power_of_2(group)), size, block_size),
        **_LAUNCH,
    )


@triton.jit(do_not_specialize=["shared", "lse_stride"])  # type: ignore[untyped-decorator]
def _attend(
    queries: tl.tensor,
    cache: tl.tensor,
    block_table: tl.tensor,
    lengths: tl.tensor,
    outputs: tl.tensor,
    shared_lse: tl.tensor,
    scale: tl.tensor,
    shared: tl.tensor,
    lse_stride: tl.tensor,
    query_stride: tl.tensor,
    query_head_stride: tl.tensor,
    output_stride: tl.tensor,
    table_stride: tl.tensor,
    BLOCK_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    TOKEN_STRIDE: tl.constexpr,
    CACHE_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    # One program serves the query heads of one sequence that read the same head of the cache.
    sequence, cache_head = tl.program_id(0) // CACHE_HEADS, tl.program_id(0) % CACHE_HEADS
    length = tl.load(lengths + sequence)
    heads, is_head = cache_head * GROUP + tl.arange(0, ROWS), tl.arange(0, ROWS) < GROUP
    columns = tl.arange(0, SIZE)[None, :]
    query = queries + sequence * query_stride + heads[:, None] * query_head_stride + columns
    query = tl.load(query, is_head[:, None], other=0.0)
    output = outputs + sequence * output_stride + heads[:, None] * SIZE + columns

    # A running softmax. The shared tokens enter it as one, whose score is their log-sum-exp.
    has_shared = is_head & (shared > 0)
    top = tl.load(shared_lse + heads * lse_stride + sequence, has_shared, other=float("-inf"))
    weighted = tl.load(output, has_shared[:, None], other=0.0).to(tl.float32)
    total = tl.full([ROWS], 1.0, tl.float32)
    for start in range(shared, length, TILE):
        tokens = start + tl.arange(0, TILE)
        is_token = tokens < length
        blocks = tl.load(block_table + sequence * table_stride + tokens // BLOCK_SIZE, is_token, other=0)
        rows = blocks.to(tl.int64) * BLOCK_STRIDE + tokens % BLOCK_SIZE * TOKEN_STRIDE
        keys = cache + cache_head * HEAD_STRIDE + rows[:, None] + columns
        scores = tl.dot(query, tl.trans(tl.load(keys, is_token[:, None], other=0.0))) * scale
        scores = tl.where(is_token[None, :], scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        values = tl.load(keys + SIZE, is_token[:, None], other=0.0)
        weighted = tl.dot(weights.to(values.dtype), values, weighted * decay[:, None])
        top, total = new_top, total * decay + tl.sum(weights, 1)
    tl.store(output, (weighted / total[:, None]).to(query.dtype), is_head[:, None])
