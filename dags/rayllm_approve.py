"""Answer the tickets, check the replies, and publish them once someone has approved.

The request waits under **Required Actions**. After a rejection, readers keep what they had.
"""

from airflow.providers.standard.operators.hitl import ApprovalOperator
from airflow.sdk import DAG, Asset, Param
from support_tickets import CONNECTIONS, LOCATIONS, QUESTION

from airflow_provider_rayllm import DriftCheck, ShareCheck
from airflow_provider_rayllm.operators import PublishOutputOperator, VLLMBatchInferenceOperator

with DAG(
    "rayllm_approve",
    schedule=None,
    params={
        **LOCATIONS,
        "replies": Param(f"{LOCATIONS['replies'].value}_approved", description="The folder for the replies."),
        "baseline": Param(
            LOCATIONS["replies"].value, description="The output to compare their lengths with."
        ),
    },
    default_args={"retries": 2},
    tags=["rayllm"],
    doc_md=__doc__,
):
    answer = VLLMBatchInferenceOperator(
        task_id="answer",
        model="{{ params.model }}",
        input_path="{{ params.tickets }}",
        output_path="{{ params.replies }}",
        checks=[
            ShareCheck(name="answered", where=[("reply", "!=", "")], at_least=0.98),
            DriftCheck(against="{{ params.baseline }}", at_most=0.3, severity="warn"),
        ],
        publish=False,
        **QUESTION,
        **CONNECTIONS,
    )
    approve = ApprovalOperator(
        task_id="approve", subject="Publish the replies?", body=answer.output["review"]
    )
    approve >> PublishOutputOperator(
        task_id="publish", output_path=answer.output["output_path"], outlets=[Asset("approved_replies")]
    )
