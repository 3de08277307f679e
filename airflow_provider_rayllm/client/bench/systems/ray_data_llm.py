"""Ray Data LLM on a private Ray, at its defaults or tuned, saving nothing."""

import os
import secrets
from typing import Any

import pyarrow as pa

from airflow_provider_rayllm.client.bench.legs import Leg, Measurement
from airflow_provider_rayllm.client.bench.systems.peers import engine_arguments, is_on_cpu, read_requests
from airflow_provider_rayllm.client.cluster.embedded import PRIVATE_VARIABLES, embedded_ray
from airflow_provider_rayllm.engines.cores import usable_cores

_PROCESSOR = {
    "ray-data": {"batch_size": 64},
    "ray-data-tuned": {"batch_size": 128, "max_concurrent_batches": 16},
}
_TUNED_ENGINE = {"max_num_seqs": 1024, "max_num_batched_tokens": 16384}
# Its stages wait for ever on a machine with fewer cores than they reserve.
_FEWEST_CPUS = 8


def measure(leg: Leg) -> Measurement:
    token = secrets.token_hex(32)
    os.environ.update(PRIVATE_VARIABLES, RAY_AUTH_TOKEN=token)  # Ray reads these as it is imported
    arguments = engine_arguments(leg.spec)
    options = [f"--num-cpus={_FEWEST_CPUS}"] if usable_cores() < _FEWEST_CPUS else []
    with embedded_ray(token=token, options=options) as private:
        import ray

        ray.init(
            (private.folder / "ray_current_cluster").read_text().strip(),
            runtime_env={"env_vars": private.cluster.job_environment},
        )
        try:
            rows = _answer(leg, arguments)
        finally:
            ray.shutdown()
    return Measurement(
        rows=len(rows),
        prompt_tokens=sum(row["prompt_tokens"] for row in rows),
        generated_tokens=sum(row["generated_tokens"] for row in rows),
        first_request_at=min(row["asked_at"] for row in rows),
        last_result_at=max(row["answered_at"] for row in rows),
        engines=leg.spec.max_workers,
    )


def _answer(leg: Leg, arguments: dict[str, Any]) -> list[dict[str, Any]]:
    import ray.data
    from ray.data.llm import build_processor, vLLMEngineProcessorConfig

    settings: dict[str, Any] = dict(_PROCESSOR[leg.system])
    settings["batch_size"] = leg.batch_size or settings["batch_size"]
    if is_on_cpu():
        settings["placement_group_config"] = {"bundles": [{"CPU": 1}]}
    if leg.system == "ray-data-tuned":
        arguments = _TUNED_ENGINE | arguments
    config = vLLMEngineProcessorConfig(
        model_source=leg.spec.model,
        engine_kwargs=arguments | {"disable_log_stats": False},  # its default, and the source of our times
        concurrency=(leg.spec.min_workers, leg.spec.max_workers),
        **settings,
    )
    # One block for each batch. Fewer blocks would keep it from running batches side by side.
    requests, size = read_requests(leg.spec), settings["batch_size"]
    blocks = [pa.Table.from_pylist(requests[first : first + size]) for first in range(0, len(requests), size)]

    def figures(row: dict[str, Any]) -> dict[str, Any]:
        # The engine's own times, so the stages before the first request and after the last are free.
        times = row["metrics"]
        seconds = times["first_token_latency"] + times["last_token_ts"] - times["first_token_ts"]
        return {
            "prompt_tokens": row["num_input_tokens"],
            "generated_tokens": row["num_generated_tokens"],
            "asked_at": times["arrival_time"],
            "answered_at": times["arrival_time"] + seconds,
        }

    return list(build_processor(config, postprocess=figures)(ray.data.from_arrow(blocks)).take_all())
