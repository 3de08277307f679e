"""For whoever is on call: finish or repair any output. A failed task's **Report** fills this form in.

Only `output_path` is needed. The model, the prompt and the cluster are those of the output's last run, and
saved answers are not paid for again. Afterwards, clear the task that failed.
"""

from airflow.sdk import DAG, Param
from support_tickets import CONNECTIONS, LOCATIONS

from airflow_provider_rayllm.operators import RetryFailedShardsOperator


def optional(kind, description, default=None, **schema):
    return Param(default, type=["null", kind], description=description, **schema)


FORM = {
    "output_path": Param(
        LOCATIONS["replies"].value,
        type="string",
        minLength=1,
        description="The folder that the job wrote to.",
    ),
    "shards": optional(
        "array",
        "Only these partitions or shards, one on each line, such as dt=2026-12-01 or "
        "dt=2026-12-01/part-000003. Left empty, all of the output.",
    ),
    "overwrite": Param(
        False,
        type="boolean",
        description="Take the input as it is now, after you have mended it. Only new requests are paid for. "
        "Rows that have left the input leave the output too.",
    ),
    "retry_failed_rows": Param(False, type="boolean", description="Try the rows that have an error again."),
    "max_failed_rows": Param(
        None,
        # Forms send it as text, since a browser writes the number 1.0 as 1.
        type=["null", "string", "number"],
        description="Publish a partition with up to this many failed rows: a count such as 10, or a share "
        "such as 0.05. 1 allows one row, and 1.0 allows all.",
        examples=["10", "0.05", "1.0"],  # without them, Airflow's own dialog would read the text as JSON
        pattern=r"^(\d+|0?\.\d+|1\.0+)$",
        minimum=0,
    ),
    "max_tokens": optional("integer", "Redo the answers that were cut off, with this limit.", minimum=1),
    "num_workers": optional("integer", "How many workers answer rows side by side.", minimum=1),
    "gpus_per_worker": optional(
        "number", "The GPUs of each worker, such as 1, or 0.5 to share one.", minimum=0
    ),
    "accelerator_type": optional("string", "The kind of GPU, as Ray names it, such as H100 or L4."),
    "vllm_kwargs": optional(
        "object",
        'Resize the engine: {"max_num_seqs": 64} needs less memory, and {"max_model_len": 16384} takes '
        "longer prompts.",
    ),
    "timeouts": optional("object", 'Seconds to wait, such as {"resources": 3600, "engine_start": 3600}.'),
    "max_engine_restarts": optional(
        "integer", "How often an engine may be replaced without getting further.", minimum=0
    ),
    "max_gpu_hours": optional("number", "Stop this retry once it has used so many GPU-hours.", minimum=0),
    "max_cost": optional(
        "number", "Stop this retry once it has cost so much, at the job's prices.", minimum=0
    ),
    "ray_conn_id": optional("string", "The connection of another cluster to run on."),
    "aws_conn_id": optional(
        "string", "The connection that reads the output, if that is on S3.", CONNECTIONS["aws_conn_id"]
    ),
    "gcp_conn_id": optional(
        "string", "The connection that reads the output, if that is on Google Cloud Storage."
    ),
    "azure_conn_id": optional("string", "The connection that reads the output, if that is on Azure."),
    "postgres_conn_id": optional("string", "Another connection to the database of the output's table."),
}

with DAG(
    "rayllm_retry",
    schedule=None,
    is_paused_upon_creation=False,  # a run of a paused DAG would wait without a word
    params=FORM,
    tags=["rayllm"],
    doc_md=__doc__,
):
    RetryFailedShardsOperator(
        task_id="retry",
        **{name: "{{ params." + name + " }}" for name in FORM if name != "shards"},
        shards="{{ params.shards or '' }}",
        truncated_rows="{{ params.max_tokens is not none }}",
        deferrable=True,
    )
