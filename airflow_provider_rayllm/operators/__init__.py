"""Run vLLM batch inference on Ray, publish what is held back, and retry what failed."""

from airflow_provider_rayllm.operators.inference import VLLMBatchInferenceOperator
from airflow_provider_rayllm.operators.publish import PublishOutputOperator
from airflow_provider_rayllm.operators.retry import RetryFailedShardsOperator

__all__ = ["PublishOutputOperator", "RetryFailedShardsOperator", "VLLMBatchInferenceOperator"]
