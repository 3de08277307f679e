"""Keep a search index of a folder of documents in Postgres. Each run pays only for the chunks that changed.

It needs the extras `documents` and `postgres`, and the connection `postgres_default`. To search, embed the
question with the same model, and run `SELECT path, text FROM kb.chunks ORDER BY response <=> $1 LIMIT 5`.
"""

from pathlib import Path

from airflow.sdk import DAG, Param
from support_tickets import CONNECTIONS

from airflow_provider_rayllm.operators import VLLMBatchInferenceOperator

with DAG(
    "rayllm_search_index",
    schedule=None,  # "@daily", once it reads your own folder
    params={
        "documents": Param(str(Path(__file__).parent / "data" / "handbook"), "The folder to index."),
        "vectors": Param("~/airflow/vectors", "The job's own folder, from which it fills the table."),
    },
    tags=["rayllm"],
    doc_md=__doc__,
):
    VLLMBatchInferenceOperator(
        task_id="index",
        model="sentence-transformers/all-MiniLM-L6-v2",
        task="embed",
        input_path="{{ params.documents }}",
        input_options={"format": "documents"},
        input_column="text",
        chunk={"tokens": 120, "overlap": 20},
        missing_input="drop",  # a deleted document leaves the index
        output_path="{{ params.vectors }}",
        output_table={"format": "postgres", "table": "kb.chunks"},
        postgres_conn_id="postgres_default",
        **CONNECTIONS,
    )
