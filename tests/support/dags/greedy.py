"""Greedy decoding with real vLLM from S3 to S3: a task that waits, then a deferred one on its engine."""

from airflow.sdk import DAG

from airflow_provider_rayllm.operators import VLLMBatchInferenceOperator

with DAG("greedy", params={"model": "", "bucket": ""}):
    waiting, deferred = (
        VLLMBatchInferenceOperator(
            task_id=mode,
            deferrable=mode == "deferred",
            keep_warm=300 if mode == "waiting" else 0,
            model="{{ params.model }}",
            input_path=f"{{{{ params.bucket }}}}/in/{mode}",
            output_path=f"{{{{ params.bucket }}}}/out/{mode}",
            input_column="question",
            sampling_params={"temperature": 0, "max_tokens": 16},
            ray_conn_id="bare",
            aws_conn_id="greedy_s3",
            forward_aws_credentials=True,
            poll_interval=1,
        )
        for mode in ("waiting", "deferred")
    )
    waiting >> deferred
