"""This product as ``rayllm run`` runs it: on a private Ray, with checkpoints, writing its output."""

from airflow_provider_rayllm.client.bench.legs import Leg, Measurement
from airflow_provider_rayllm.client.cluster.prepare import secrets_from_environment
from airflow_provider_rayllm.client.cluster.progress import ProgressLines
from airflow_provider_rayllm.client.cluster.run import run_job
from airflow_provider_rayllm.errors import RayLLMError
from airflow_provider_rayllm.spec.request import JobRequest


def measure(leg: Leg) -> Measurement:
    request, secrets = JobRequest(run=leg.spec), secrets_from_environment()
    summary = run_job(request, secrets, on_line=print, on_status=ProgressLines(print).update).summary
    print(summary.model_dump_json(indent=2))
    if summary.state != "succeeded" or summary.first_request_at is None or not summary.rows_per_second:
        raise RayLLMError(summary.error or f"the job ended as {summary.state}, with no rate")
    return Measurement(
        rows=summary.rows_done - (0 if leg.spec.task == "classify" else summary.rows_failed),
        prompt_tokens=summary.prompt_tokens,
        generated_tokens=summary.generated_tokens,
        cached_tokens=summary.cached_tokens,
        first_request_at=summary.first_request_at,
        last_result_at=summary.first_request_at + summary.rows_done / summary.rows_per_second,
        engines=summary.engines,
        summary=summary,
    )
