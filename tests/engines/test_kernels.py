"""Our kernels against attention by its definition: on a GPU, or else in Triton's interpreter."""

import itertools
import os
import subprocess
import sys
from importlib import import_module

import pytest

from airflow_provider_rayllm.engines.vllm.internals.attention.packed_tree import PackedTree
from tests.support.engines import ON_A_GPU

KERNELS = "airflow_provider_rayllm.engines.vllm.internals.attention"
TOLERANCES = {"float32": 1e-4, "float16": 3e-3, "bfloat16": 2e-2}

pytestmark = pytest.mark.slow


def test_the_kernels_attend_as_the_definition_does():
    pytest.importorskip("triton")
    # Triton reads the variable as it is imported, so this needs a process of its own.
    interpreted = {} if ON_A_GPU else {"TRITON_INTERPRET": "1"}
    subprocess.run([sys.executable, __file__], env=os.environ | interpreted, check=True)


@pytest.mark.parametrize("module", ["decode_kernel", "tree_kernel"])
def test_the_kernel_compiles_for_a_hopper_gpu(module):
    triton = pytest.importorskip("triton")
    kernel = import_module(f"{KERNELS}.{module}")._attend
    types = dict.fromkeys(["queries", "cache", "outputs"], "*bf16") | {"shared_lse": "*fp32", "scale": "fp32"}
    types |= dict.fromkeys(["block_table", "lengths", "pieces", "ends"], "*i32")
    constants = {name: 16 for name in kernel.arg_names if name.isupper()}
    signature = {
        name: "constexpr" if name in constants else types.get(name, "i32") for name in kernel.arg_names
    }
    source = triton.compiler.ASTSource(kernel, signature, constants)
    assert triton.compile(source, triton.backends.compiler.GPUTarget("cuda", 90, 32)).asm["cubin"]


def attention_over(tokens, query, cache, blocks):
    """With the logarithm of its denominator."""
    import torch

    heads, size = query.shape
    own = cache[blocks].transpose(0, 1).flatten(1, 2)[:, tokens].repeat_interleave(heads // 2, 0).double()
    scores = torch.einsum("hd,htd->ht", query.double(), own[..., :size]) * size**-0.5
    return torch.einsum("ht,htd->hd", scores.softmax(1), own[..., size:]), scores.logsumexp(1)


def compare_trees(group, size, precision):
    import torch

    dtype, heads = getattr(torch, precision), 2 * group
    paths = [(), (1, 2, 3), (1, 2, 3, 4), (1, 5), *((first, 7, 8) for first in range(10, 22))]
    tree, nodes = PackedTree.of(dict.fromkeys(paths, (0,))), 41
    cache = torch.randn(64, 16, 2, 2 * size, dtype=dtype).transpose(1, 2)
    table = torch.randperm(64, dtype=torch.int32).view(4, 16)
    query = torch.randn(120, 3 * heads, size, dtype=dtype)[:, :heads]
    # A whole tree, the end of one whose start an earlier step computed, and the start of another.
    pieces = [(0, 5, 0, nodes, 131, 0), (2, 20, 30, nodes, 1, nodes), (3, 100, 0, 1, 64, 0)]
    output, expected = torch.zeros(120, heads, size, dtype=dtype), torch.zeros(120, heads, size).double()
    for sequence, row, first, last, prompt, _ in pieces:
        for node in range(first, last):
            seen = [*range(prompt), *(prompt + at for at in range(node + 1) if node < tree.ends[at])]
            expected[row + node] = attention_over(seen, query[row + node], cache, table[sequence])[0]
    numbers = (torch.tensor(one, dtype=torch.int32) for one in (pieces, tree.ends * 2))
    import_module(f"{KERNELS}.tree_kernel").attend(query, cache, table, *numbers, output, size**-0.5, nodes)
    torch.testing.assert_close(
        output.double(), expected, atol=TOLERANCES[precision], rtol=TOLERANCES[precision]
    )


def compare_decoding(group, size, shared, precision):
    import torch

    attend = import_module(f"{KERNELS}.decode_kernel").attend
    dtype, tolerance = getattr(torch, precision), TOLERANCES[precision]
    lengths, heads, scale = [shared + own for own in (1, 16, 64, 131)], 2 * group, size**-0.5
    cache = torch.randn(64, 16, 2, 2 * size, dtype=dtype).transpose(1, 2)
    table = torch.randperm(64, dtype=torch.int32).view(4, 16)
    query = torch.randn(4, 3 * heads, size, dtype=dtype)[:, :heads]  # a view, as of a fused projection

    def by_definition(row, tokens):
        return attention_over(slice(tokens), query[row], cache, table[row])

    output, lse = torch.full((4, heads, size), torch.nan, dtype=dtype), torch.full((heads, 4), torch.nan)
    for row in range(4 if shared else 0):
        output[row], lse[:, row] = by_definition(row, shared)
    attend(query, cache, table, torch.tensor(lengths, dtype=torch.int32), output, scale, shared, lse)
    expected = torch.stack([by_definition(row, length)[0] for row, length in enumerate(lengths)])
    torch.testing.assert_close(output.double(), expected, atol=tolerance, rtol=tolerance)

    attend(query, cache, table, torch.zeros(4, dtype=torch.int32), output, scale, 0, lse)
    assert not output.any(), "the rows that pad a CUDA graph must stay finite"


if __name__ == "__main__":
    shapes, precisions = [(1, 64), (3, 64), (4, 128)], ["float32"]
    if ON_A_GPU:
        import torch

        torch.set_default_device("cuda")
        shapes, precisions = [*shapes, (7, 64), (1, 128), (16, 128)], ["float16", "bfloat16"]
    for (group, size), precision in itertools.product(shapes, precisions):
        compare_trees(group, size, precision)
        for shared in (0, 37):
            compare_decoding(group, size, shared, precision)
