"""Transcribe recorded calls, and give each a topic and a summary, in one table.

The default models are small enough for a CPU, and often wrong: choose larger ones for real calls.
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
                "labels": ["Password", "Delivery", "Refund"],
                "template": "Classify the call as Password, Delivery or Refund.\n\nCall: {input}\n\n"
                "One word only.",
            },
            "summary": {
                "when": SPOKEN,
                "template": 'A customer called and said: "{input}"\n\nWhat does the customer want? '
                "Answer in one sentence.",
                "sampling_params": {"temperature": 0, "max_tokens": 48},
            },
        },
    )
