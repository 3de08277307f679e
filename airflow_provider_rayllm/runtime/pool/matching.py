"""Which warm engine a job may take, and which one stands in its way. Nothing here talks to Ray."""

import functools
import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, TypedDict

from airflow_provider_rayllm.checkpoint.envelope import digest
from airflow_provider_rayllm.engines.protocol import EngineLimits, EngineNeeds, EngineSetup
from airflow_provider_rayllm.runtime.pool.placement import Placement, Resources, total
from airflow_provider_rayllm.spec.pool import PoolSettings

_PACKAGE = Path(__file__).parents[2]
# An engine that has more of these than a job needs gives the same answers. Every other need must be equal.
_MORE_WILL_DO = ("dry", "max_logprobs", "prompt_logprobs", "max_loras", "max_lora_rank")
_NOT_IN_THE_KEY = (
    "settings",
    "access",
    "needs",
    "workers",
    "weight_bytes",
    "grammar_context_bytes",
    "default_prompt",
)


class Listed(TypedDict):
    """The engines of one reservation. Jobs of other releases read this too, so only add to it."""

    name: str
    key: str
    needs: dict[str, Any]
    model: str
    engines: int
    resources: Resources
    nodes: list[Resources]
    """All that its nodes have."""
    seconds_idle: float
    seconds_left: float | None
    """``None`` while a job has them."""


@functools.cache
def release() -> str:
    """Two checkouts can have one version number, so the code itself counts."""
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(_PACKAGE.rglob("*.py")))).hexdigest()


def engine_key(
    setup: EngineSetup, settings: PoolSettings, placement: Placement, runtime_env: Mapping[str, Any]
) -> str:
    """All that must be equal for two jobs to share an engine, beside its needs."""
    # The two ways in differ in the CPU that they reserve by default, and in how they bring our code.
    bundles = [{name: one[name] for name in one if name != "CPU"} for one in placement.bundles]
    modules = [uri for uri in runtime_env.get("py_modules") or () if Path(uri).stem not in _PACKAGE.parts]
    variables = dict(runtime_env.get("env_vars") or {})
    variables.pop("RAY_JOB_STOP_WAIT_TIME_S", None)
    environment = {**runtime_env, "py_modules": modules, "env_vars": variables}
    return digest(
        {
            "release": release(),
            "model": [settings.model, settings.vllm_kwargs],
            "setup": [repr(value) for name, value in vars(setup).items() if name not in _NOT_IN_THE_KEY],
            "placement": [bundles, placement.strategy, placement.executor],
            "sizes": [settings.cpus_per_worker, settings.gpus_per_worker],
            "runtime_env": {name: value for name, value in environment.items() if value},
            "hub_token": setup.hub_token,  # vLLM's processes keep it
        }
    )


def needs_met_by(setup: EngineSetup, limits: EngineLimits) -> EngineNeeds:
    """A started engine may turn out to do more than it was asked for."""
    has_its_whole_context = (limits.cache_tokens or 0) >= 2 * (limits.max_model_len or 1)
    return replace(
        setup.needs,
        context_may_shrink=setup.needs.context_may_shrink and not has_its_whole_context,
        prompt_logprobs=setup.needs.prompt_logprobs or not 0 < setup.gpus < 1,
    )


def meets(engine: Mapping[str, Any], job: EngineNeeds) -> bool:
    """``engine`` has the fields of `EngineNeeds`."""
    wanted = asdict(job)
    if engine["context_may_shrink"] > wanted.pop("context_may_shrink"):
        return False
    return all(
        (engine[name] or 0) >= (value or 0) if name in _MORE_WILL_DO else engine[name] == value
        for name, value in wanted.items()
    )


def suitable(listed: Iterable[Listed], key: str, needs: EngineNeeds) -> list[Listed]:
    """Those that would end first come first."""
    return [one for one in _idle(listed) if one["key"] == key and meets(one["needs"], needs)]


def in_the_way(listed: Iterable[Listed], placement: Placement, free: Resources) -> Listed | None:
    """The idle engines to stop next, so that ``placement`` fits. ``None`` if stopping would not help."""
    wanted = total(placement.bundles)
    # A label such as accelerator_type is not used up, and says only which nodes would do.
    amounts = {name: amount for name, amount in wanted.items() if not name.startswith("accelerator_type:")}
    useful = [one for one in _idle(listed) if placement.could_use_one_of(one["nodes"])]
    at_best = total([free, *(one["resources"] for one in useful)])
    if any(at_best.get(name, 0) < amount for name, amount in amounts.items()):
        return None
    lacking = [name for name, amount in amounts.items() if free.get(name, 0) < amount]
    # If nothing is lacking in sum, it lies on the wrong nodes.
    for names in [lacking] if lacking else [["GPU"] if placement.gpus else [], list(amounts)]:
        for one in useful:
            if any(one["resources"].get(name) for name in names):
                return one
    return None


def _idle(listed: Iterable[Listed]) -> list[Listed]:
    idle = [one for one in listed if one["seconds_left"] is not None]
    return sorted(idle, key=lambda one: one["seconds_left"] or 0)
