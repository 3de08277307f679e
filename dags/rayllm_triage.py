"""Sort the tickets by urgency, and draft and check a reply to each urgent one, in one table."""

from airflow.sdk import DAG, Param
from support_tickets import CONNECTIONS, LOCATIONS
from urgent_replies import draft_and_check

from airflow_provider_rayllm.operators import VLLMBatchInferenceOperator

with DAG(
    "rayllm_triage",
    schedule=None,
    params={
        **LOCATIONS,
        "replies": Param(f"{LOCATIONS['replies'].value}_triage", description="The folder for the answers."),
    },
    default_args={"model": "{{ params.model }}", "deferrable": True, "retries": 2, **CONNECTIONS},
    tags=["rayllm"],
    doc_md=__doc__,
):
    VLLMBatchInferenceOperator(
        task_id="triage",
        input_path="{{ params.tickets }}",
        output_path="{{ params.replies }}",
        input_column="question",
        output_columns={
            "priority": {
                "task": "classify",
                "labels": ["Urgent", "Routine"],
                "template": "Ticket: {input}\n\nIs this ticket Urgent or Routine? Answer with one word.",
            },
            "reply": {
                # A missed emergency costs more than a needless draft.
                "when": [("priority_probabilities.Urgent", ">=", 0.3)],
                "row_function": draft_and_check,
                "system_prompt": "You work in customer support. Answer in one sentence.",
                "sampling_params": {"temperature": 0, "max_tokens": 48},
            },
        },
    )
