"""A proxied step's embedding step, and its answers to and from the numbers that the classifier knows."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_rayllm.checkpoint.answers import ANSWERED_BY, BY_PROXY, as_saved
from airflow_provider_rayllm.spec.step import Step
from airflow_provider_rayllm.spec.template import Template, root_of
from airflow_provider_rayllm.tasks.proxy.classifier import NO_LABEL

# Any other of the job's arguments could take a small encoder from its own engine.
_ARGUMENTS_OF_THE_MACHINE = ("enforce_eager", "gpu_memory_utilization")


def embedding_step(step: Step) -> Step:
    """It reads the row's own cells. The instructions around them would fill a small model's context."""
    assert step.proxy
    names = (name for name in Template(step.prompt_template).names if root_of(name) not in step.template_vars)
    return Step(
        task="embed",
        model=step.proxy.model,
        input_column=step.input_column,
        input_is_json=step.input_is_json,
        template="\n".join(f"{{{name}}}" for name in dict.fromkeys(names)),
        truncate_prompts="right",
        vllm_kwargs={
            name: one for name, one in step.vllm_kwargs.items() if name in _ARGUMENTS_OF_THE_MACHINE
        },
    )


def label_numbers(step: Step, saved: pa.Table) -> np.ndarray:
    """An error row has none, even if it has kept a label."""
    name = step.output_column
    numbers = pc.index_in(saved[name], pa.array(step.labels, pa.string()))
    return np.asarray(pc.if_else(saved[f"{name}_error"].is_null(), numbers, None).fill_null(NO_LABEL))


def proxy_answers(step: Step, schema: pa.Schema, rows: np.ndarray, labels: np.ndarray) -> pa.Table:
    """As a chunk holds them. Probabilities stay null, since only the model's belong there."""
    name, count = step.output_column, len(rows)
    cells = {
        name: pa.array(step.labels, pa.string()).take(labels),
        name + ANSWERED_BY: pa.repeat(BY_PROXY, count),
        **{f"{name}_{kind}_tokens": pa.repeat(0, count) for kind in ("prompt", "generated")},
    }
    columns = [cells.get(field.name, pa.nulls(count, field.type)) for field in schema]
    return as_saved(pa.table(columns, schema=schema), rows.tolist())
