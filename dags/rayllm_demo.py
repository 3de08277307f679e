"""Answer three days of sample support tickets, on a private Ray that the task starts by itself."""

from airflow.sdk import DAG
from support_tickets import CONNECTIONS, LOCATIONS, QUESTION

from airflow_provider_rayllm.operators import VLLMBatchInferenceOperator

with DAG("rayllm_demo", schedule=None, params=LOCATIONS, tags=["rayllm"], doc_md=__doc__) as dag:
    VLLMBatchInferenceOperator(
        task_id="answer",
        model="{{ params.model }}",
        input_path="{{ params.tickets }}",
        output_path="{{ params.replies }}",
        aws_conn_id=CONNECTIONS["aws_conn_id"],
        **QUESTION,
    )
