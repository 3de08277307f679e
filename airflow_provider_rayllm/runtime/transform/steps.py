"""Adds a transform's steps to a dataset."""

import asyncio
import os
import uuid
from concurrent.futures import ThreadPoolExecutor
from typing import cast

import ray
from ray.data import ActorPoolStrategy, Dataset

from airflow_provider_rayllm.engines.endpoint.embeddings import INPUTS_PER_CALL
from airflow_provider_rayllm.engines.vllm.install import is_cpu_build
from airflow_provider_rayllm.planner.model import resolve_model
from airflow_provider_rayllm.runtime.pool.placement import plan_placement
from airflow_provider_rayllm.runtime.transform.checkpoint import open_checkpoint
from airflow_provider_rayllm.runtime.transform.cleanup import when_consumed
from airflow_provider_rayllm.runtime.transform.intake import VLLMIntake
from airflow_provider_rayllm.runtime.transform.plan import Plan
from airflow_provider_rayllm.runtime.transform.spec import TransformSpec
from airflow_provider_rayllm.runtime.transform.worker import VLLMWorker
from airflow_provider_rayllm.spec.access import Access, Secrets
from airflow_provider_rayllm.spec.prompts import MultimodalConfig
from airflow_provider_rayllm.tasks import task_of
from airflow_provider_rayllm.tasks.row_function.process import with_return_type

# A block leaves its worker with its slowest answer, so a worker holds several engines' worth of rows.
_ENGINE_LOADS_IN_FLIGHT = 6
_MOST_BLOCKS_IN_FLIGHT = 96
_ACTOR_RESTARTS = 3
_ORDERED_ROWS, _ORDERED_BYTES, _ORDERED_ROWS_OF_UNKNOWN_SIZE = 20_000, 256 * 2**20, 4096


def add_steps(dataset: Dataset, spec: TransformSpec) -> Dataset:
    plan = _make_plan(_with_return_type(spec.with_absolute_paths()), dataset._meta_count())
    checkpoint = open_checkpoint(plan)
    if checkpoint and spec.checkpoint_config.resume_from_checkpoint:
        checkpoint.refuse_other_settings()

    dataset = Dataset.copy(dataset, _deep_copy=True)  # it would share its context with the caller's
    context = dataset.context
    if (retry_timeout := context.execution_no_progress_timeout_s) > 0:
        context.execution_no_progress_timeout_s = (
            retry_timeout + spec.timeouts.resources + spec.timeouts.engine_start
        )
    if checkpoint and spec.checkpoint_config.cleanup_checkpoint:
        context.custom_execution_callback_classes.append(when_consumed(plan))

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
            VLLMIntake, batch_size=_rows_to_order(dataset, spec), compute=ActorPoolStrategy(size=1), **options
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

    if spec.row_function and spec.runtime_env:  # it may import what only that has
        return cast(
            TransformSpec, ray.get(ray.remote(num_cpus=0, runtime_env=spec.runtime_env)(load).remote())
        )
    with ThreadPoolExecutor(1) as thread:  # a notebook's own thread has an event loop already
        return thread.submit(load).result()


def _rows_to_order(dataset: Dataset, spec: TransformSpec) -> int | None:
    """How many the intake takes at once, from as many blocks as that needs. ``None`` for one block."""
    if not task_of(spec).gains_from_order or dataset.context.execution_options.preserve_order:
        return None
    known = dataset._logical_plan.dag.infer_metadata()
    if known.num_rows and known.size_bytes:
        return max(1, min(_ORDERED_ROWS, int(_ORDERED_BYTES * known.num_rows / known.size_bytes)))
    # A row with images can have any size.
    return None if isinstance(spec.prompt_config, MultimodalConfig) else _ORDERED_ROWS_OF_UNKNOWN_SIZE


def _make_plan(spec: TransformSpec, rows: int | None) -> Plan:
    secrets = Secrets(
        hf_token=os.environ.get("HF_TOKEN") or None,
        endpoint_api_key=os.environ.get("RAYLLM_ENDPOINT_API_KEY") or None,
    )
    model = resolve_model(spec, Access(secrets=secrets, retry_timeout=spec.timeouts.storage))
    spec = cast(TransformSpec, model.step)
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]] if ray.is_initialized() else []
    has_bundles = spec.placement_group_config and spec.placement_group_config.bundles
    takes_no_cpu = spec.cpus_per_worker is None and not has_bundles
    sizing = spec.model_copy(update={"cpus_per_worker": 0}) if takes_no_cpu else spec
    placement = plan_placement(sizing, nodes, is_cpu_build())
    return Plan(f"VLLM_{uuid.uuid4().hex[:8]}", spec, model, placement, rows)


def _sequences_per_engine(plan: Plan) -> int:
    """A guess, since only a running engine knows."""
    if plan.spec.endpoint:
        return plan.spec.endpoint.max_concurrency * (INPUTS_PER_CALL if task_of(plan.spec).pooling else 1)
    return int(plan.spec.vllm_kwargs.get("max_num_seqs") or (1024 if plan.placement.gpus else 64))
