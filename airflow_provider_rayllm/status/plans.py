"""A partition's plan, and what it tells about the output's rows."""

import pyarrow as pa

from airflow_provider_rayllm.checkpoint.plan import Plan, decode_schema
from airflow_provider_rayllm.io.columns import find_column
from airflow_provider_rayllm.io.storage.store import Store
from airflow_provider_rayllm.status.partitions import PartitionStatus


def load_plan(storage: Store, partition: PartitionStatus) -> Plan | None:
    return Plan.load(storage, partition.layout.plan(partition.state.plan)) if partition.state else None


def telling_column(plan: Plan) -> str:
    """The output's column by which people know a row."""
    if plan.spec.output_format == "openai":
        return "custom_id"
    schema = decode_schema(plan.input_schema)
    kept = {find_column(name, schema.names) for name in plan.selection.keep_columns or schema.names}
    written = [name for name in schema.names if name in kept]
    if asked := plan.spec.input_column and find_column(plan.spec.input_column, written):
        return asked
    # An earlier job's answer and its bookkeeping, if this one reads an output.
    answers = [name for name in schema.names if f"{name}_finish_reason" in schema.names]
    prefixes = tuple(f"{name}_" for name in answers)

    def rank(name: str) -> tuple[bool, ...]:
        is_text = schema.field(name).type in (pa.string(), pa.large_string())
        is_named = name in plan.named_columns
        return not name.startswith(prefixes), is_named and is_text, name not in answers, is_text, is_named

    return max(reversed(written), key=rank, default="")  # ids and keys usually come before the text
