"""One schema for all files of an input."""

from collections.abc import Mapping

import pyarrow as pa

from airflow_provider_rayllm.errors import InputError
from airflow_provider_rayllm.io.columns import align, fold
from airflow_provider_rayllm.io.partitions import folder_values
from airflow_provider_rayllm.io.sources.contract import Scan
from airflow_provider_rayllm.io.sources.files import limits
from airflow_provider_rayllm.io.sources.files.scan import Columns
from airflow_provider_rayllm.io.sources.files.widening import holds, settle, widen_field


def unify_schemas(scans: Mapping[str, Scan[Columns]], base: pa.Schema | None = None) -> pa.Schema:
    """Columns in order of appearance. They follow ``base`` as far as it holds the files' values."""
    fields: dict[str, pa.Field] = {}
    from_json: set[str] = set()
    # A file with no rows has its say only if all are like that: its writer had no values to go by.
    for path, scan in ({path: scan for path, scan in scans.items() if scan.splits} or scans).items():
        aligned = align(scan.columns.schema.names, list(fields))
        for field in scan.columns.schema:
            name = aligned.get(field.name, field.name)
            fields[name] = widen_field(fields.get(name, field), field)
            if scan.columns.from_json:
                from_json.add(name)
        if len(fields) > limits.MAX_COLUMNS:
            raise limits.too_many_columns(path)
    causes = [scan.columns.unreadable for scan in scans.values() if scan.columns.unreadable]
    if causes and not fields:
        raise InputError(f"No record of the input can be read. {causes[0]}")
    if base is not None:
        fields, from_json = _on_top_of(base, fields, from_json)
    return pa.schema(
        settle(field) if name in from_json or pa.types.is_null(field.type) else pa.field(name, field.type)
        for name, field in fields.items()
    )


def _on_top_of(
    base: pa.Schema, own: dict[str, pa.Field], from_json: set[str]
) -> tuple[dict[str, pa.Field], set[str]]:
    fields, unsettled = {field.name: field for field in base}, set()
    aligned = align(list(own), base.names)
    for own_name, field in own.items():
        name = aligned.get(own_name, own_name)
        if not holds(fields[name].type if name in fields else pa.null(), field):
            fields[name] = widen_field(fields.get(name, field), field)
            if own_name in from_json:
                unsettled.add(name)
    return fields, unsettled


def check_fits(path: str, scan: Scan[Columns], schema: pa.Schema) -> None:
    """Refuse a file whose values the output's fixed schema cannot hold."""
    if not scan.splits:
        return
    aligned = align(scan.columns.schema.names, schema.names)
    in_the_path = {fold(key) for key in folder_values(path.split("/")[:-1])}
    for field in scan.columns.schema:
        if field.name in aligned:
            target = schema.field(aligned[field.name]).type
            if holds(target, field):
                continue
            cause = f"its column {field.name!r} is {field.type}, but the output has {target}"
        elif fold(field.name) in in_the_path or pa.types.is_null(field.type):
            continue
        else:
            cause = f"it has the column {field.name!r}, which the output lacks"
        raise InputError(
            f"{path} does not fit the output that is already written: {cause}.", code="file_does_not_fit"
        )
