"""Adds a transform's steps to a dataset."""

import asyncio
import logging
import os
import uuid
from concurrent.futures import ThreadPoolExecutor
from typing import cast

import ray
from ray.data import ActorPoolStrategy, Dataset

from airflow_provider_rayllm.engines.endpoint.embeddings import INPUTS_PER_CALL
from airflow_provider_rayllm.engines.vllm.install import is_cpu_build
from airflow_provider_rayllm.planner.model import resolve_models
from airflow_provider_rayllm.planner.passes import Pass, passes_of
from airflow_provider_rayllm.runtime.pool.placement import NOTHING, Placement, Resources, plan_placement
from airflow_provider_rayllm.runtime.transform.checkpoint import open_checkpoints
from airflow_provider_rayllm.runtime.transform.cleanup import when_consumed
from airflow_provider_rayllm.runtime.transform.intake import VLLMIntake
from airflow_provider_rayllm.runtime.transform.plan import Plan
from airflow_provider_rayllm.runtime.transform.spec import TransformSpec
from airflow_provider_rayllm.runtime.transform.worker import VLLMWorker
from airflow_provider_rayllm.spec.access import Access, Secrets
from airflow_provider_rayllm.spec.pool import PoolSettings
from airflow_provider_rayllm.spec.prompts import MultimodalConfig
from airflow_provider_rayllm.tasks import task_of
from airflow_provider_rayllm.tasks.row_function.process import with_return_type

log = logging.getLogger(__name__)

# A block leaves its worker with its slowest answer, so a worker holds several engines' worth of rows.
_ENGINE_LOADS_IN_FLIGHT = 6
_MOST_BLOCKS_IN_FLIGHT = 96
_ACTOR_RESTARTS = 3
_ORDERED_ROWS, _ORDERED_BYTES, _ORDERED_ROWS_OF_UNKNOWN_SIZE = 20_000, 256 * 2**20, 4096


def add_steps(dataset: Dataset, spec: TransformSpec) -> Dataset:
    plans = _make_plans(_with_return_type(spec.with_absolute_paths()), dataset._meta_count())
    checkpoints = [one for plan in plans for one in open_checkpoints(plan).values()]
    for checkpoint in checkpoints if spec.checkpoint_config.resume_from_checkpoint else ():
        checkpoint.refuse_other_settings()
    bundles = [bundle for plan in plans for bundle in plan.placement.bundles] * spec.min_workers
    take_turns = not Placement([one for one in bundles if one != NOTHING], "PACK", None).could_fit(_nodes())
    for plan in plans:
        if take_turns and plan is not plans[0]:
            log.info("The cluster cannot hold all the models at once, so the first are answering now.")
            dataset = dataset.materialize()
        dataset = Dataset.copy(dataset, _deep_copy=True)  # it would share its context with the caller's
        context = dataset.context
        if context.execution_no_progress_timeout_s > 0:
            context.execution_no_progress_timeout_s += spec.timeouts.resources + spec.timeouts.engine_start
        if checkpoints and spec.checkpoint_config.cleanup_checkpoint and plan is plans[-1]:
            context.custom_execution_callback_classes.append(when_consumed(plans))
        dataset = _add_a_stage(dataset, plan)
    return dataset


def _add_a_stage(dataset: Dataset, plan: Plan) -> Dataset:
    spec = plan.spec
    sequences = _sequences_per_engine(plan)
    block_rows = max(4, sequences // 2 if plan.model.encoder else min(64, sequences // 8))
    blocks = max(4, min(_MOST_BLOCKS_IN_FLIGHT, _ENGINE_LOADS_IN_FLIGHT * sequences // block_rows))
    pool = ActorPoolStrategy(
        min_size=spec.min_workers,
        max_size=spec.max_workers,
        # Ray Data adds workers only when blocks queue up at the ones that it has.
        max_tasks_in_flight_per_actor=blocks if spec.min_workers == spec.max_workers else 2 * blocks,
        enable_true_multi_threading=True,
    )
    # These actors reserve nothing. If they took CPUs, the tasks that feed them could be left with none.
    options = {
        "batch_format": "pyarrow",
        "fn_constructor_args": (plan,),
        "num_cpus": 0,
        "max_restarts": _ACTOR_RESTARTS,
        "max_task_retries": _ACTOR_RESTARTS,
    }
    worker = type(plan.name, (VLLMWorker,), {"__module__": __name__})  # Ray Data names the step after it
    return (
        dataset.map_batches(
            VLLMIntake, batch_size=_rows_to_order(dataset, plan), compute=ActorPoolStrategy(size=1), **options
        )
        .repartition(target_num_rows_per_block=block_rows, strict=True)
        .map_batches(
            worker,
            batch_size=None,
            compute=pool,
            max_concurrency=blocks,
            runtime_env=spec.runtime_env or None,
            **options,
        )
    )


def _with_return_type(spec: TransformSpec) -> TransformSpec:
    def load() -> TransformSpec:
        return asyncio.run(with_return_type(spec))

    if spec.runtime_env and any(step.row_function for step in spec.steps):  # it may import what only that has
        return cast(
            TransformSpec, ray.get(ray.remote(num_cpus=0, runtime_env=spec.runtime_env)(load).remote())
        )
    with ThreadPoolExecutor(1) as thread:  # a notebook's own thread has an event loop already
        return thread.submit(load).result()


def _rows_to_order(dataset: Dataset, plan: Plan) -> int | None:
    """How many the intake takes at once, from as many blocks as that needs. ``None`` for one block."""
    if not plan.gains_from_order or dataset.context.execution_options.preserve_order:
        return None
    known = dataset._logical_plan.dag.infer_metadata()
    if known.num_rows and known.size_bytes:
        return max(1, min(_ORDERED_ROWS, int(_ORDERED_BYTES * known.num_rows / known.size_bytes)))
    # A row with images can have any size.
    has_images = any(isinstance(step.prompt_config, MultimodalConfig) for step in plan.steps)
    return None if has_images else _ORDERED_ROWS_OF_UNKNOWN_SIZE


def _make_plans(spec: TransformSpec, rows: int | None) -> list[Plan]:
    """A stage takes as many of one model's passes as need no other model in between."""
    secrets = Secrets(
        hf_token=os.environ.get("HF_TOKEN") or None,
        endpoint_api_key=os.environ.get("RAYLLM_ENDPOINT_API_KEY") or None,
    )
    models = resolve_models(spec.steps, spec, Access(secrets=secrets, retry_timeout=spec.timeouts.storage))
    left, steps, plans = passes_of(models, PoolSettings.part_of(spec)), tuple(one.step for one in models), []
    answered = frozenset[int]()
    while left:
        group, stage = left[0].group, list[Pass]()
        for one in left:
            if one.group is group and all(other in stage or other not in left for other in one.after):
                stage.append(one)
        pool = group.pool
        has_bundles = pool.placement_group_config and pool.placement_group_config.bundles
        takes_no_cpu = pool.cpus_per_worker is None and not has_bundles
        sizing = pool.model_copy(update={"cpus_per_worker": 0}) if takes_no_cpu else pool
        placement = plan_placement(sizing, _nodes(), is_cpu_build())
        plans.append(Plan(f"VLLM_{uuid.uuid4().hex[:8]}", spec, steps, stage, placement, rows, answered))
        left, answered = [one for one in left if one not in stage], answered.union(plans[-1].models)
    return plans


def _nodes() -> list[Resources]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]] if ray.is_initialized() else []


def _sequences_per_engine(plan: Plan) -> int:
    """A guess, since only a running engine knows."""
    if endpoint := (step := plan.model.step).endpoint:
        return endpoint.max_concurrency * (INPUTS_PER_CALL if task_of(step).pooling else 1)
    return int(step.vllm_kwargs.get("max_num_seqs") or (1024 if plan.placement.gpus else 64))
