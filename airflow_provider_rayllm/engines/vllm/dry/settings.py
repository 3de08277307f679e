"""One request's DRY settings, and their way to the sampler through vLLM's ``extra_args``."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple

from airflow_provider_rayllm.spec.sampling import SamplingParams

if TYPE_CHECKING:
    import vllm

_KEY = "rayllm_dry"
_LOG_OF_FLOAT32_MAX = 88.7228391
_ANY_LENGTH = 2**30


class DrySettings(NamedTuple):
    multiplier: float
    base: float
    allowed_length: int
    window: int
    breakers: tuple[str, ...]

    @property
    def max_exponent(self) -> int:
        return min(int(_LOG_OF_FLOAT32_MAX / math.log(self.base)), _ANY_LENGTH) if self.base > 1 else 0


def extra_args(sampling: SamplingParams) -> dict[str, Any]:
    window = sampling.dry_penalty_last_n
    return {
        _KEY: [
            sampling.dry_multiplier,
            sampling.dry_base,
            min(sampling.dry_allowed_length, _ANY_LENGTH),
            _ANY_LENGTH if window < 0 else min(window, _ANY_LENGTH),
            sorted(set(sampling.dry_sequence_breakers) - {""}),
        ]
    }


def read_settings(vllm_sampling: vllm.SamplingParams) -> DrySettings | None:
    """``None`` for a request without DRY. This runs in the engine's step, where an exception is fatal."""
    try:
        multiplier, base, allowed_length, window, breakers = (vllm_sampling.extra_args or {})[_KEY]
        allowed_length, window = (max(1, min(int(one), _ANY_LENGTH)) for one in (allowed_length, window))
        return DrySettings(float(multiplier), float(base), allowed_length, window, tuple(map(str, breakers)))
    except (TypeError, KeyError, ValueError, OverflowError):
        return None
