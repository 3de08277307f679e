"""How many engines share one GPU."""

from dataclasses import dataclass

from airflow_provider_rayllm.engines.protocol import EngineSetup
from airflow_provider_rayllm.engines.vllm.gpu_memory import GIB, cache_bytes
from airflow_provider_rayllm.runtime.pool.placement import Placement
from airflow_provider_rayllm.spec.pool import PoolSettings

# With a small model, an engine's Python scheduler is slower than the GPU. Two engines fill the GPU,
# and a third would only take cache from them.
_VLLM_ENGINES = 2
_LARGEST_WEIGHT_SHARE = 0.09
# With a grammar for each answer, it is slower even with an 8B model.
_LARGEST_WEIGHT_SHARE_WITH_GRAMMARS = 0.2
_CORES_PER_ENGINE = 3
_ROWS_PER_ENGINE = 2000
# A small encoder has no cache, and one Python process cannot feed it a tenth of what the GPU could take.
MOST_ENGINES = 8
_CORES_PER_ENCODER = 2
_ROWS_PER_ENCODER = 20_000


@dataclass(frozen=True)
class GPU:
    memory: int | None
    cores: float
    """The node's cores for each of its GPUs."""


def may_pack(spec: PoolSettings, placement: Placement) -> bool:
    """Whoever sizes an engine by hand gets exactly that engine."""
    sized = {"gpu_memory_utilization", "kv_cache_memory_bytes", "num_gpu_blocks_override"} & set(
        spec.vllm_kwargs
    )
    return placement.gpus == 1 and placement.executor != "ray" and spec.gpus_per_worker is None and not sized


def engines_per_gpu(gpu: GPU, setup: EngineSetup, rows: int) -> tuple[int, str]:
    """The number, and the reason for the log."""
    weight_bytes, context_bytes = setup.weight_bytes, setup.grammar_context_bytes
    if not (gpu.memory and weight_bytes):
        return 1, "the size of the GPU or of the model is not known"
    share = weight_bytes / gpu.memory
    sizes = f"the weights take {share:.0%} of the GPU's {gpu.memory / GIB:.0f} GiB"
    cache = cache_bytes(0.9 * gpu.memory / _VLLM_ENGINES, weight_bytes) or 0
    fits_with_grammars = (
        context_bytes and context_bytes <= cache and share <= _LARGEST_WEIGHT_SHARE_WITH_GRAMMARS
    )
    if not (fits_with_grammars or (cache and share <= _LARGEST_WEIGHT_SHARE)):
        return 1, f"{sizes}, so more would not be faster"
    if gpu.cores < _VLLM_ENGINES * _CORES_PER_ENGINE:
        return 1, f"the GPU has only {gpu.cores:g} cores"
    if rows < _VLLM_ENGINES * _ROWS_PER_ENGINE:
        return 1, f"about {rows} rows are too few for more"
    engines = _VLLM_ENGINES
    if setup.encoder:
        room = _VLLM_ENGINES * _LARGEST_WEIGHT_SHARE / share
        most = min(MOST_ENGINES, room, gpu.cores / _CORES_PER_ENCODER, rows / _ROWS_PER_ENCODER)
        engines = max(engines, int(most))
    return engines, f"{sizes}, and one engine cannot keep a GPU busy with this job"
