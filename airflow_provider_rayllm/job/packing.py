"""How many engines share one card."""

from __future__ import annotations

from dataclasses import dataclass

from airflow_provider_rayllm.job.engines.gpu_memory import GIB, cache_bytes
from airflow_provider_rayllm.job.placement import Placement
from airflow_provider_rayllm.spec.inference import InferenceSpec

# With a small model, an engine's Python scheduler is slower than the card. The limit is the largest share
# of the card that the weights may take for that many engines.
_ENGINES_BY_WEIGHT_SHARE = ((3, 0.04), (2, 0.09))
_CORES_PER_ENGINE = 3
_ROWS_PER_ENGINE = 2000


@dataclass(frozen=True)
class Card:
    memory: int | None
    cores: float
    """The node's cores for each of its cards."""


def may_pack(spec: InferenceSpec, placement: Placement) -> bool:
    """Whoever sizes an engine by hand gets exactly that engine."""
    sized = {"gpu_memory_utilization", "kv_cache_memory_bytes", "num_gpu_blocks_override"} & set(
        spec.vllm_kwargs
    )
    return placement.gpus == 1 and placement.executor != "ray" and spec.gpus_per_worker is None and not sized


def engines_per_card(card: Card, weight_bytes: int | None, rows: int) -> tuple[int, str]:
    """The number, and the reason for the log."""
    if not (card.memory and weight_bytes):
        return 1, "the size of the card or of the model is not known"
    share = weight_bytes / card.memory
    sizes = f"the weights take {share:.0%} of the card's {card.memory / GIB:.0f} GiB"
    limits = {
        f"{sizes}, so more would not be faster": next(
            (
                engines
                for engines, most in _ENGINES_BY_WEIGHT_SHARE
                if share <= most and cache_bytes(0.9 * card.memory / engines, weight_bytes)
            ),
            1,
        ),
        f"the card has only {card.cores:g} cores": int(card.cores // _CORES_PER_ENGINE),
        f"about {rows} rows are too few for more": rows // _ROWS_PER_ENGINE,
    }
    reason = min(limits, key=limits.__getitem__)
    if limits[reason] <= 1:
        return 1, reason
    return limits[reason], f"{sizes}, and one engine cannot keep a card busy with so small a model"
