"""Attention for the nodes of a tree, each of which sees the prompt, its ancestors and itself."""

import torch
import triton
import triton.language as tl

_ROWS = 64
_LAUNCH = {"ROWS": _ROWS, "TILE": 64, "num_warps": 4, "num_stages": 2}


def attend(
    query: torch.Tensor,
    cache: torch.Tensor,
    block_table: torch.Tensor,
    pieces: torch.Tensor,
    ends: torch.Tensor,
    output: torch.Tensor,
    scale: float,
    most_nodes: int,
) -> None:
    """``cache`` is (block, head, token, key and value), and ``query`` and ``output`` (row, head, size).

    A row of ``pieces`` has a sequence, the row of its tree's first node, the first node to compute and the
    one after the last, the prompt's length, and where in ``ends`` the tree's own begin.
    """
    (_, heads, size), (_, cache_heads, block_size, _) = query.shape, cache.shape
    group = heads // cache_heads
    _attend[(triton.cdiv(most_nodes * group, _ROWS), len(pieces), cache_heads)](
        *(query, cache, block_table, pieces, ends, output, scale),
        *(*query.stride()[:2], output.stride(0), block_table.stride(0), *cache.stride()[:3]),
        *(group, size, block_size),
        **_LAUNCH,
    )


@triton.jit  # type: ignore[untyped-decorator]
def _attend(
    queries: tl.tensor,
    cache: tl.tensor,
    block_table: tl.tensor,
    pieces: tl.tensor,
    ends: tl.tensor,
    outputs: tl.tensor,
    scale: tl.tensor,
    query_stride: tl.tensor,
    query_head_stride: tl.tensor,
    output_stride: tl.tensor,
    table_stride: tl.tensor,
    BLOCK_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    TOKEN_STRIDE: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    # One program serves some nodes of one tree, with their query heads that read the same head of the cache.
    piece, cache_head = pieces + 6 * tl.program_id(1), tl.program_id(2)
    sequence, row, first, last = tl.load(piece), tl.load(piece + 1), tl.load(piece + 2), tl.load(piece + 3)
    prompt, own_ends = tl.load(piece + 4), ends + tl.load(piece + 5)
    if first + tl.program_id(0) * ROWS // GROUP >= last:
        return
    places, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, SIZE)[None, :]
    nodes, heads = (first + places // GROUP)[:, None], (cache_head * GROUP + places % GROUP)[:, None]
    rows = (row + nodes).to(tl.int64)
    query = tl.load(
        queries + rows * query_stride + heads * query_head_stride + columns, nodes < last, other=0.0
    )

    # A running softmax, in powers of two.
    top, total = tl.full([ROWS], float("-inf"), tl.float32), tl.zeros([ROWS], tl.float32)
    weighted = tl.zeros([ROWS, SIZE], tl.float32)
    for start in range(0, prompt + last, TILE):
        tokens = start + tl.arange(0, TILE)
        is_token = tokens < prompt + last
        blocks = tl.load(block_table + sequence * table_stride + tokens // BLOCK_SIZE, is_token, other=0)
        slots = blocks.to(tl.int64) * BLOCK_STRIDE + tokens % BLOCK_SIZE * TOKEN_STRIDE
        keys = cache + cache_head * HEAD_STRIDE + slots[:, None] + columns
        scores = tl.dot(query, tl.trans(tl.load(keys, is_token[:, None], other=0.0))) * (scale * 1.44269504)
        values = tl.load(keys + SIZE, is_token[:, None], other=0.0)
        if start + TILE > prompt:
            others = tokens - prompt
            end = tl.load(own_ends + others, is_token & (others >= 0), other=last)
            scores = tl.where((others[None, :] <= nodes) & (nodes < end[None, :]), scores, -1e30)
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        weighted = tl.dot(weights.to(values.dtype), values, weighted * decay[:, None])
        top, total = new_top, total * decay + tl.sum(weights, 1)
    output = outputs + rows * output_stride + heads * SIZE + columns
    tl.store(output, (weighted / total[:, None]).to(query.dtype), nodes < last)
