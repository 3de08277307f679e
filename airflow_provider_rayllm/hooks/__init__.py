"""Ray's jobs and the checkpoints, for Python code in a DAG."""

from airflow_provider_rayllm.hooks.checkpoint import CheckpointHook
from airflow_provider_rayllm.hooks.ray_job import RayJobHook

__all__ = ["CheckpointHook", "RayJobHook"]
