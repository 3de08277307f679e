"""DAGs for the lifecycle tests. A run names its model, its paths and its cluster in its parameters."""

from datetime import timedelta

from airflow.sdk import DAG, Asset, AssetAlias, task

from airflow_provider_rayllm import CheckpointConfig
from airflow_provider_rayllm.operators import VLLMBatchInferenceOperator

PARAMS = {"model": "", "input": "", "output": "", "ray_conn_id": "ray", "aws_conn_id": ""}
SETTINGS = {
    "model": "{{ params.model }}",
    "input_column": "question",
    "ray_conn_id": "{{ params.ray_conn_id }}",
    "checkpoint_config": CheckpointConfig(checkpoint_interval=1),
    "cpus_per_worker": 0.5,
    "poll_interval": 2,
}
PATHS = {"input_path": "{{ params.input }}", "output_path": "{{ params.output }}"}
VARIANTS = {
    "": {},
    "_retrying": {"retries": 1, "retry_delay": timedelta(seconds=1)},
    "_timed": {"execution_timeout": timedelta(seconds=25)},
}

for mode, deferrable in (("waiting", False), ("deferred", True)):
    for suffix, arguments in VARIANTS.items():
        with DAG(f"lifecycle_{mode}{suffix}", params=PARAMS, default_args={**SETTINGS, **arguments}):
            VLLMBatchInferenceOperator(task_id="answer", deferrable=deferrable, **PATHS)

with DAG("lifecycle_s3", params=PARAMS, default_args=SETTINGS):
    VLLMBatchInferenceOperator(
        task_id="answer",
        aws_conn_id="{{ params.aws_conn_id }}",
        forward_aws_credentials=True,
        deferrable=True,
        **PATHS,
    )

with DAG("lifecycle_mapped", params=PARAMS, default_args=SETTINGS):

    @task
    def paths(params=None):
        return [
            {"input_path": f"{params['input']}/{day}", "output_path": f"{params['output']}/{day}"}
            for day in ("dt=2026-12-01", "dt=2026-12-02")
        ]

    VLLMBatchInferenceOperator.partial(
        task_id="answer",
        template="{{ literally }} {input}",
        deferrable=True,
        outlets=[Asset("mapped_replies"), AssetAlias("mapped_days")],
    ).expand_kwargs(paths())

with DAG("lifecycle_consumer", schedule=[Asset("mapped_replies")]):

    @task
    def consume(triggering_asset_events=None):
        return [event.extra for events in triggering_asset_events.values() for event in events]

    consume()
