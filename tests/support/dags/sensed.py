"""A backfill on S3 with a sensor in each mode, for the tests of the sensor and of the live report."""

from airflow.sdk import DAG, Asset, task

from airflow_provider_rayllm import CheckpointConfig
from airflow_provider_rayllm.hooks import CheckpointHook
from airflow_provider_rayllm.operators import VLLMBatchInferenceOperator
from airflow_provider_rayllm.sensors import PartitionCheckpointSensor

COMMON = {"output_path": "{{ params.output }}", "aws_conn_id": "sensed_s3"}
SENSING = {**COMMON, "producer_task_id": "answer", "poke_interval": 2}

with DAG("sensed_backfill", params={"model": "", "input": "", "output": ""}):
    VLLMBatchInferenceOperator(
        task_id="answer",
        model="{{ params.model }}",
        input_path="{{ params.input }}",
        input_column="question",
        rows_per_shard=1,
        checkpoint_config=CheckpointConfig(checkpoint_interval=1),
        ray_conn_id="ray",
        forward_aws_credentials=True,
        deferrable=True,
        poll_interval=2,
        **COMMON,
    )
    PartitionCheckpointSensor(task_id="poke", partition="day=1", outlets=[Asset("sensed_day")], **SENSING)
    PartitionCheckpointSensor(
        task_id="reschedule",
        partition="day=2",
        min_share=0.5,
        mode="reschedule",
        **{**SENSING, "poke_interval": 8},
    )

    @task
    def missing(params=None):
        return CheckpointHook("sensed_s3").missing_partitions(params["output"], partitions=["day=1", "day=2"])

    PartitionCheckpointSensor.partial(task_id="deferred", deferrable=True, **SENSING).expand(
        partition=missing()
    )
