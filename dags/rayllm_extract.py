"""Read typed fields from each ticket. The column `fields` is a struct that SQL can query."""

from typing import Literal

from airflow.sdk import DAG, Param
from pydantic import BaseModel, Field
from support_tickets import CONNECTIONS, LOCATIONS

from airflow_provider_rayllm.operators import VLLMBatchInferenceOperator


class Ticket(BaseModel):
    topic: Literal["account", "billing", "shipping", "other"]
    subject: str = Field(max_length=60)


with DAG(
    "rayllm_extract",
    schedule=None,
    params={
        **LOCATIONS,
        "replies": Param(f"{LOCATIONS['replies'].value}_fields", description="The folder for the fields."),
    },
    tags=["rayllm"],
    doc_md=__doc__,
):
    VLLMBatchInferenceOperator(
        task_id="extract",
        model="{{ params.model }}",
        input_path="{{ params.tickets }}",
        output_path="{{ params.replies }}",
        input_column="question",
        output_column="fields",
        system_prompt="Give the ticket's topic and a short subject, as JSON.",
        output_schema=Ticket,
        sampling_params={"temperature": 0},
        retries=2,
        **CONNECTIONS,
    )
