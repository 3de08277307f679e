"""Run vLLM batch inference on Ray, and retry what failed."""

from airflow_provider_rayllm.operators.inference import VLLMBatchInferenceOperator
from airflow_provider_rayllm.operators.retry import RetryFailedShardsOperator

__all__ = ["RetryFailedShardsOperator", "VLLMBatchInferenceOperator"]
