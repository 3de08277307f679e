"""Greedy decoding with real vLLM, to compare with transformers."""

from airflow.sdk import DAG

from airflow_provider_rayllm.operators import VLLMBatchInferenceOperator

with DAG("greedy", params={"model": "", "input": "", "output": "", "ray_conn_id": ""}):
    VLLMBatchInferenceOperator(
        task_id="answer",
        model="{{ params.model }}",
        input_path="{{ params.input }}",
        output_path="{{ params.output }}",
        input_column="question",
        sampling_params={"temperature": 0, "max_tokens": 24},
        ray_conn_id="{{ params.ray_conn_id }}",
        poll_interval=2,
    )
