"""Three tasks that write other rows than they read, or use a second model. All lies under one folder."""

from airflow.sdk import DAG

from airflow_provider_rayllm.operators import VLLMBatchInferenceOperator

COMMON = {"model": "{{ params.folder }}/model", "ray_conn_id": "ray", "deferrable": True, "poll_interval": 2}
TASKS = {
    "pages": {
        "input_options": {"format": "pages"},
        "input_column": "image",
        "prompt_config": {"template": "{image} {text}"},
        "keep_columns": ["path", "page"],
    },
    "samples": {"input_column": "question", "explode": True, "sampling_params": {"n": 2}},
    "proxy": {
        "input_column": "question",
        "task": "classify",
        "labels": ["bill", "spam"],
        "proxy": {"model": "{{ params.folder }}/encoder", "agreement": 0.98},
    },
}

with DAG("pages_samples_proxy", params={"folder": ""}, default_args=COMMON, max_active_tasks=1):
    for name, settings in TASKS.items():
        VLLMBatchInferenceOperator(
            task_id=name,
            input_path=f"{{{{ params.folder }}}}/in/{name}",
            output_path=f"{{{{ params.folder }}}}/out/{name}",
            **settings,
        )
