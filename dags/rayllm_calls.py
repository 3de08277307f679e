"""Transcribe recorded calls, and give each a topic and a summary, in one table.

Nobody spoke the three calls in `data/calls`: they were synthesized for this example with Flite 2.2.
"""

from pathlib import Path

from airflow.sdk import DAG, Param
from support_tickets import CONNECTIONS, LOCATIONS

from airflow_provider_rayllm.operators import VLLMBatchInferenceOperator

SPOKEN = [("transcript", "!=", "")]

with DAG(
    "rayllm_calls",
    schedule=None,
    params={
        "model": LOCATIONS["model"],
        "speech_model": Param("openai/whisper-tiny", description="A Whisper model."),
        "calls": Param(str(Path(__file__).parent / "data" / "calls"), description="A folder of recordings."),
        "notes": Param(f"{LOCATIONS['replies'].value}_calls", description="The folder for the answers."),
    },
    default_args={"deferrable": True, "retries": 2, **CONNECTIONS},
    tags=["rayllm"],
    doc_md=__doc__,
):
    VLLMBatchInferenceOperator(
        task_id="take_notes",
        model="{{ params.model }}",
        input_path="{{ params.calls }}",
        input_options={"format": "files"},
        output_path="{{ params.notes }}",
        input_column="transcript",
        output_columns={
            "transcript": {
                "task": "transcribe",
                "model": "{{ params.speech_model }}",
                "input_column": "path",
            },
            "topic": {
                "when": SPOKEN,
                "task": "classify",
                "labels": ["Billing", "Shipping", "Login"],
                "template": "Call: {input}\n\nIs this call about Billing, Shipping or Login? Say one word.",
            },
            "summary": {
                "when": SPOKEN,
                "template": "Call: {input}\n\nSay in one sentence what the caller wants.",
                "sampling_params": {"temperature": 0, "max_tokens": 48},
            },
        },
    )
