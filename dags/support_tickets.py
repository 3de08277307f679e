"""What the example DAGs share. Each `RAYLLM_*` variable below points them at your own set-up.

The daily DAG and the backfill write one output. That works because they ask the same of the same model.
"""

import os
from pathlib import Path

from airflow_provider_rayllm import ChatConfig

_HOME = Path(os.environ.get("AIRFLOW_HOME", "~/airflow")).expanduser()

# Folders with one dt=YYYY-MM-DD subfolder for each day, local or on S3. Each is also a DAG parameter.
LOCATIONS = {
    "model": os.environ.get("RAYLLM_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct"),
    "tickets": os.environ.get("RAYLLM_TICKETS", str(Path(__file__).parent / "data" / "tickets")),
    "replies": os.environ.get("RAYLLM_REPLIES", str(_HOME / "replies")),
}

# With no ray_conn_id, each task starts a private Ray on its worker.
CONNECTIONS = {
    "ray_conn_id": os.environ.get("RAYLLM_RAY_CONN_ID"),
    "aws_conn_id": os.environ.get("RAYLLM_AWS_CONN_ID"),
}

QUESTION = {
    "input_column": "question",
    "output_column": "reply",
    "prompt_config": ChatConfig(
        system_prompt="You work in customer support. Answer in one or two sentences.",
        template="Customer: {input}",
    ),
    "sampling_params": {"temperature": 0, "max_tokens": 64},
}
