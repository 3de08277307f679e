"""What keeps deltalake from replacing rows in a table. It says so itself only in the commit."""

import tempfile
from collections.abc import Iterable, Iterator

import pyarrow as pa
from deltalake import DeltaTable, write_deltalake
from deltalake.exceptions import DeltaError

from airflow_provider_rayllm.errors import ConfigError
from airflow_provider_rayllm.io.tables.types import plain

_WRITER_FEATURES = {
    *("appendOnly", "changeDataFeed", "checkConstraints", "checkpointProtection", "columnMapping"),
    *("deletionVectors", "domainMetadata", "generatedColumns", "inCommitTimestamp", "invariants"),
    *("timestampNtz", "v2Checkpoint", "vacuumProtocolCheck", "variantType", "variantType-preview"),
}
_CONSTRAINT = "delta.constraints."


def refuse_unwritable(table: DeltaTable, path: str, schema: pa.Schema, rows: Iterable[pa.Table]) -> None:
    if obstacles := list(_obstacles(table, schema, rows)):
        raise ConfigError(
            f"output_table: the job cannot commit to {path}, since {'; and '.join(obstacles)}. Change that "
            "in the table, or choose one that the job can create."
        )


def _obstacles(table: DeltaTable, schema: pa.Schema, rows: Iterable[pa.Table]) -> Iterator[str]:
    settings, protocol = table.metadata().configuration, table.protocol()
    if settings.get("delta.appendOnly", "").lower() == "true":
        yield "it has delta.appendOnly, and a commit replaces a partition's rows"
    features = ["identityColumns"] if protocol.min_writer_version == 6 else protocol.writer_features or ()
    if unknown := set(features) - _WRITER_FEATURES:
        yield f"deltalake cannot write its feature {', '.join(sorted(unknown))}"
    known = pa.schema(table.schema().to_arrow())
    new = [field.name for field in schema if field not in known]
    if new and settings.get("delta.columnMapping.mode", "none") != "none":
        yield f"it lacks all or part of {', '.join(new)}, which deltalake cannot add under column mapping"
    for field in known:
        if {b"delta.generationExpression", b"delta.invariants"} & set(field.metadata or ()):
            yield f"its column {field.name!r} is generated, or has an invariant"
    rules = {
        name.removeprefix(_CONSTRAINT): rule
        for name, rule in settings.items()
        if name.startswith(_CONSTRAINT)
    }
    if rules and (broken := next(filter(None, (_broken(rules, some) for some in rows)), None)):
        yield f"a row of the input breaks its constraint {broken}, or would as an error row with no answer"


def _broken(rules: dict[str, str], rows: pa.Table) -> str | None:
    """deltalake tries a rule only on a table."""
    with tempfile.TemporaryDirectory() as folder:
        write_deltalake(folder, rows.cast(pa.schema(map(plain, rows.schema))))
        for name, rule in rules.items():
            try:
                DeltaTable(folder).alter.add_constraint({name: rule})
            except DeltaError:
                return f"{name} ({rule})"
    return None
