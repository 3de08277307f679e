"""Sort the tickets by urgency, and then draft and check a reply to each urgent one.

On a cluster (RAYLLM_RAY_CONN_ID), the second task takes over the engines of the first.
"""

from airflow.sdk import DAG, Param
from support_tickets import CONNECTIONS, LOCATIONS
from urgent_replies import draft_and_check

from airflow_provider_rayllm.operators import VLLMBatchInferenceOperator

with DAG(
    "rayllm_triage",
    schedule=None,
    params={
        **LOCATIONS,
        "replies": Param(
            f"{LOCATIONS['replies'].value}_triage", description="The folder that each step writes below."
        ),
    },
    default_args={"model": "{{ params.model }}", "deferrable": True, "retries": 2, **CONNECTIONS},
    tags=["rayllm"],
    doc_md=__doc__,
):
    triage = VLLMBatchInferenceOperator(
        task_id="triage",
        input_path="{{ params.tickets }}",
        output_path="{{ params.replies }}/sorted",
        input_column="question",
        output_column="priority",
        task="classify",
        labels=["Urgent", "Routine"],
        template="Ticket: {input}\n\nIs this ticket Urgent or Routine? Answer with one word.",
        keep_warm=300,
    )
    VLLMBatchInferenceOperator(
        task_id="reply",
        input_path=triage.output["output_path"],
        output_path="{{ params.replies }}/urgent",
        # A missed emergency costs more than a needless draft.
        filters=[("priority_probabilities.Urgent", ">=", 0.3)],
        row_function=draft_and_check,
        output_column="reply",
        system_prompt="You work in customer support. Answer in one sentence.",
        sampling_params={"temperature": 0, "max_tokens": 48},
    )
