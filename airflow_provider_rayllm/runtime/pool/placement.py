"""What one worker reserves on the cluster. Plain arithmetic: nothing here talks to Ray."""

import logging
from collections import Counter
from dataclasses import dataclass
from typing import Any

from airflow_provider_rayllm.errors import ConfigError
from airflow_provider_rayllm.spec.pool import PoolSettings

log = logging.getLogger(__name__)

Resources = dict[str, float]
NOTHING = {"CPU": 0.01}
"""The bundle of a worker that asks for no resource."""
TP_ACROSS_NODES = (
    "Tensor parallelism spans nodes, which can halve the throughput. Keep tensor_parallel_size within "
    "one node's GPUs, and use pipeline_parallel_size across nodes."
)


@dataclass(frozen=True)
class Placement:
    """One placement group. The engine's actor runs in ``bundles[actor_bundle]``."""

    bundles: list[Resources]
    strategy: str
    executor: str | None
    actor_bundle: int = 0

    @property
    def gpus(self) -> float:
        return sum(bundle.get("GPU", 0) for bundle in self.bundles)

    def actor_options(self, engines: int = 1) -> dict[str, Any]:
        """For one of ``engines`` actors that share the bundle."""
        share = {
            name: _round_down(amount / engines) for name, amount in self.bundles[self.actor_bundle].items()
        }
        # With the ray executor, vLLM's own workers take the GPUs. Taking one here would reserve it twice.
        gpus = 0 if self.executor == "ray" else share.get("GPU", 0)
        return {"num_cpus": share.get("CPU", 0), "num_gpus": gpus}

    def could_fit(self, nodes: list[Resources]) -> bool:
        """``False`` only if these nodes can never hold the group."""
        everything = total(self.bundles)
        if self.strategy == "STRICT_PACK":
            return any(_holds(node, everything) for node in nodes)
        if self.strategy == "STRICT_SPREAD" and len(nodes) < len(self.bundles):
            return False
        each_has_a_node = all(any(_holds(node, bundle) for node in nodes) for bundle in self.bundles)
        return each_has_a_node and _holds(total(nodes), everything)

    def could_use_one_of(self, nodes: list[Resources]) -> bool:
        return any(_holds(node, bundle) for node in nodes for bundle in self.bundles)

    def explain_the_wait(self, nodes: list[Resources], free: Resources) -> str:
        wanted = total(self.bundles)
        shapes = Counter(_show(node, wanted) for node in nodes)
        present = "; ".join(f"{count} node(s) with {shape}" for shape, count in shapes.items())
        return (
            f"One worker needs {_show(wanted, wanted)} in {len(self.bundles)} bundle(s), {self.strategy}. "
            f"The cluster has {present}. "
            f"Free now: {_show(free, wanted)}."
        )


def plan_placement(spec: PoolSettings, nodes: list[Resources], cpu_build: bool) -> Placement:
    """``cpu_build`` says that the installed vLLM cannot use a GPU."""
    config, executor = spec.placement_group_config, spec.distributed_executor_backend
    strategy = config.strategy if config else "PACK"
    gpus = spec.gpus_per_worker
    if gpus is None:
        on_cpu = spec.endpoint is not None or (cpu_build and spec.accelerator_type is None)
        gpus = 0 if on_cpu else spec.ranks
    label = {f"accelerator_type:{spec.accelerator_type}": 0.001} if spec.accelerator_type else {}
    cpus = 1.0 if spec.cpus_per_worker is None else spec.cpus_per_worker
    for_the_actor = {"CPU": cpus, **spec.resources_per_worker}

    if config and config.bundles:
        bundles = [dict(bundle) for bundle in config.bundles]
        spread = sum(bool(bundle.get("GPU")) for bundle in bundles) > 1
        executor = executor or ("ray" if spread else None)
    else:
        if executor is None and gpus > 1 and not _fits_one_node(spec, nodes, label, strategy):
            executor = "ray"
        bundles = [{"GPU": 1.0} for _ in range(int(gpus))] if executor == "ray" else [{"GPU": gpus}]
    if executor == "ray" and not any(bundle.get("GPU") for bundle in bundles):
        raise ConfigError("vLLM's ray executor needs GPUs. On a CPU, use distributed_executor_backend='mp'.")

    actor_bundle = next((index for index, bundle in enumerate(bundles) if bundle.get("GPU")), 0)
    if config and config.bundles and spec.cpus_per_worker is None:
        del for_the_actor["CPU"]
    bundles[actor_bundle] = {**for_the_actor, **bundles[actor_bundle]}
    bundles = [{**bundle, **label} if bundle.get("GPU") else bundle for bundle in bundles]
    # Ray refuses an amount of 0, and a bundle with nothing in it.
    bundles = [{name: amount for name, amount in one.items() if amount} or NOTHING for one in bundles]
    return Placement(bundles, strategy, executor or ("mp" if spec.ranks > 1 else None), actor_bundle)


def _fits_one_node(spec: PoolSettings, nodes: list[Resources], label: Resources, strategy: str) -> bool:
    if strategy in ("SPREAD", "STRICT_SPREAD"):
        return False
    sizes = [node["GPU"] for node in nodes if node.get("GPU") and _holds(node, label)]
    if strategy == "STRICT_PACK" or not sizes:  # a cluster that scales from zero shows no node sizes
        return strategy == "STRICT_PACK" or spec.ranks == spec.tensor_parallel_size
    return max(sizes) >= spec.ranks


def splits_a_tensor_group(node_of_each_gpu: list[str], tensor_parallel_size: int) -> bool:
    return any(count % tensor_parallel_size for count in Counter(node_of_each_gpu).values())


def total(parts: list[Resources]) -> Resources:
    names = dict.fromkeys(name for part in parts for name in part)
    return {name: sum(part.get(name, 0) for part in parts) for name in names}


def _holds(node: Resources, bundle: Resources) -> bool:
    return all(node.get(name, 0) >= amount for name, amount in bundle.items())


def _round_down(amount: float) -> float:
    return int(amount * 10_000 + 1e-6) / 10_000  # Ray's precision


def _show(resources: Resources, wanted: Resources) -> str:
    labels = [name for name in resources if name.startswith("accelerator_type:")]
    names = dict.fromkeys(
        name for name in ("GPU", "CPU", *wanted) if not name.startswith("accelerator_type:")
    )
    return ", ".join([*(f"{resources.get(name, 0):g} {name}" for name in names), *labels])
