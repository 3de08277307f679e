"""What the example DAGs share. Each `RAYLLM_*` variable below points them at your own set-up.

The daily DAG and the backfill write one output. That works because they ask the same of the same model.
"""

import os
from pathlib import Path

from airflow.sdk import Param

_HOME = Path(os.environ.get("AIRFLOW_HOME", "~/airflow")).expanduser()


def _location(variable, default, description):
    return Param(os.environ.get(variable, str(default)), type="string", minLength=1, description=description)


LOCATIONS = {
    "model": _location(
        "RAYLLM_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct", "A name on the Hugging Face hub, or a folder."
    ),
    "tickets": _location(
        "RAYLLM_TICKETS",
        Path(__file__).parent / "data" / "tickets",
        "The input: a folder, local or in a bucket, with a dt=YYYY-MM-DD subfolder for each day.",
    ),
    "replies": _location("RAYLLM_REPLIES", _HOME / "replies", "The folder that the answers are written to."),
}

# With no ray_conn_id, each task starts a private Ray on its worker.
CONNECTIONS = {
    "ray_conn_id": os.environ.get("RAYLLM_RAY_CONN_ID"),
    "aws_conn_id": os.environ.get("RAYLLM_AWS_CONN_ID"),
}

QUESTION = {
    "input_column": "question",
    "output_column": "reply",
    "system_prompt": "You work in customer support. Answer in one or two sentences.",
    "template": "Customer: {input}",
    "sampling_params": {"temperature": 0, "max_tokens": 64},
}
