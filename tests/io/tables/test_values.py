"""output_table holds each value as it is, or the job is refused before it pays for a row."""

import datetime
import json
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from airflow_provider_rayllm.errors import ConfigError
from airflow_provider_rayllm.io.tables.writing.columns import conformed, merged
from airflow_provider_rayllm.io.tables.writing.delta import DeltaTarget
from airflow_provider_rayllm.spec import stored, tables
from airflow_provider_rayllm.spec.job import JobSpec
from tests.support.inputs import write
from tests.support.tables import Delta, Iceberg, tickets

pytestmark = pytest.mark.slow
MONEY = pa.decimal128(10, 2)


@pytest.fixture
def table(kind, tmp_path):
    return kind(tmp_path, "replies")


def put(job, day, **columns):
    rows = pa.table(columns)
    rows = rows.append_column("question", pa.repeat(day, len(rows)))
    pq.write_table(rows, write(job.input / f"dt={day}/1.parquet", ""))


def run(job, table, day, **settings):
    paths = {"input_path": job.input / f"dt={day}", "output_path": job.output / f"dt={day}"}
    return job.run(**paths, output_table=table.as_output, **settings)


def refusal(job, table, day="a", **settings):
    starts, summary = job.model.starts(), run(job, table, day, **settings)
    assert (summary.state, job.model.starts()) == ("failed", starts)
    return summary.error


def create(table, *fields, key=None, **properties):
    table.append(pa.schema([*fields, key or ("dt", pa.string())]).empty_table(), ["dt"], **properties)


def column(table, name):
    return table.read().sort_by("dt")[name].to_pylist()


def test_names_that_differ_in_case_are_one_column(job, table):
    put(job, "a", id=[1], order=[[{"item": "lamp"}]])
    put(job, "b", ID=[2], Order=[[{"ITEM": "desk"}]])
    put(job, "c", id=[3], ID=[4])
    assert (run(job, table, "a").error, run(job, table, "b", output_column="Response").error) == (None, None)
    assert (column(table, "id"), column(table, "response")) == ([1, 2], ["echo: a", "echo: b"])
    assert column(table, "order") == [[{"item": "lamp"}], [{"item": "desk"}]]
    assert all(name.islower() for name in table.read().column_names)
    assert "'ID' differs from another column only in its case" in refusal(job, table, "c")


def test_a_narrower_column_takes_the_values_that_it_holds_and_no_others(job, table):
    create(table, ("share", pa.float32()), ("price", MONEY))
    put(job, "a", share=[0.5, 1234567.89], price=[19.99, 0.0], id=[1, 2])
    put(job, "b", price=[0.001])
    assert "1234567.89 would become 1234567.875" in refusal(job, table)
    assert "0.001 would become 0.00" in refusal(job, table, "b")
    assert run(job, table, "a", filters=[("id", "=", 1)]).error is None
    assert (column(table, "share"), column(table, "price")) == ([0.5], [Decimal("19.99")])


@pytest.mark.parametrize(("kind", "overwrite"), [(Delta, True), (Iceberg, False)])
def test_a_fraction_after_whole_numbers_needs_a_new_table_which_costs_no_answer(job, table, kind, overwrite):
    put(job, "a", price=[10, 11])
    assert run(job, table, "a").error is None
    put(job, "b", price=[10.5])
    assert "'price' is int64 in the table and double" in refusal(job, table, "b")
    if not overwrite:  # then each day keeps its own types
        job.succeed(input_path=job.input / "dt=b", output_path=job.output / "dt=b")
    wider = kind(job.folder, "wider")
    job.succeed(output_table=wider.as_output, overwrite=overwrite)
    assert job.model.answered() == ["a", "a", "b"]
    put(job, "c", price=[12])
    assert (run(job, wider, "c").error, column(wider, "price")) == (None, [10, 11, 10.5, 12])


@pytest.mark.parametrize(
    ("kind", "fits", "changes"),
    [
        (pa.int32(), [7, None], [2**31]),
        (pa.int64(), [10.0], [float("nan")]),
        (pa.float64(), [2**53], [2**53 + 1]),
        (pa.float32(), [float("inf"), float("nan")], [1e300]),
        (pa.float64(), [Decimal("19.99")], [Decimal("12345678901234567.89")]),
        (MONEY, [Decimal("1.500")], [Decimal("1.505")]),
        (MONEY, [-19.99], [1e9]),
        (MONEY, [10], [10**8]),
        (pa.string(), [b"text"], [b"\xff"]),
        (pa.list_(pa.struct({"a": pa.float32()})), [[{"A": 0.5}, None], None], [[{"A": 0.1}]]),
        (pa.struct([pa.field("a", pa.int64(), False)]), [{"a": 1}, None], [{"a": None}, {"a": 1}]),
        (
            pa.map_(pa.string(), pa.float32()),
            *(pa.array([[("a", one)]], pa.map_(pa.string(), pa.float64())) for one in (0.5, 0.1)),
        ),
    ],
)
def test_no_cast_changes_a_value(kind, fits, changes):
    schema = pa.schema({"x": kind})
    assert conformed(pa.table({"x": fits}), schema, {}).schema == schema
    with pytest.raises(ConfigError, match="the column 'x"):
        conformed(pa.table({"x": changes}), schema, {})


def test_a_new_field_in_a_map_is_kept():
    old, new = (pa.map_(pa.string(), pa.struct({name: pa.int64()})) for name in "ab")
    schema = merged(pa.schema({"x": old}), pa.schema({"x": new}))
    rows = conformed(pa.table({"x": pa.array([[("key", {"b": 1})]], new)}), schema, {})
    assert rows["x"].to_pylist() == [[("key", {"a": None, "b": 1})]]


@pytest.mark.parametrize(
    ("field", "columns", "cause"),
    [
        (pa.field("id", pa.int64(), False), {"id": [1, None]}, "'id' is NOT NULL"),
        (pa.field("owner", pa.string(), False), {"id": [1]}, "'owner' is NOT NULL"),
        (pa.field("response", pa.string(), False), {"id": [1]}, "'response' is NOT NULL"),
        (("response_prompt_tokens", pa.int8()), {"id": [1]}, "not every answer would fit"),
        (("id", pa.int64()), {"took": [datetime.timedelta(1)]}, "'took' is duration"),
    ],
)
def test_what_else_a_table_cannot_hold(job, field, columns, cause):
    create(table := Delta(job.folder), field)
    put(job, "a", **columns)
    assert cause in refusal(job, table)


def test_a_partition_has_one_value_and_one_folder(job):
    create(table := Delta(job.folder), ("id", pa.int64()), key=("dt", pa.int64()))
    put(job, "7", id=[1])
    put(job, "07", id=[2])
    assert "are one partition" in job.fail(output_table=table.as_output).error
    flat = {"input_path": job.write([{"question": "a", "DT": 8}], "../flat.jsonl")}
    error = job.fail(**flat, output_path=job.output / "dt=9", output_table=table.as_output).error
    assert ("other values than its partition" in error, job.model.starts()) == (True, 0)


def with_feature(table, feature):
    table.log({"protocol": {"minReaderVersion": 1, "minWriterVersion": 7, "writerFeatures": [feature]}})


def with_a_generated_column(table):
    metadata = table.last("metaData")
    schema = json.loads(metadata["schemaString"])
    schema["fields"][0]["metadata"] = {"delta.generationExpression": "1"}
    table.log({"metaData": {**metadata, "schemaString": json.dumps(schema)}})


def append_only(table):
    table.table.alter.set_table_properties({"delta.appendOnly": "true"})


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (append_only, "delta.appendOnly"),
        (lambda table: with_feature(table, "rowTracking"), "rowTracking"),
        (lambda table: with_feature(table, "identityColumns"), "identityColumns"),
        (with_a_generated_column, "'id' is generated"),
    ],
)
def test_a_delta_table_that_cannot_be_written_is_refused_by_its_feature(job, change, cause):
    create(table := Delta(job.folder), ("id", pa.int64()))
    change(table)
    put(job, "a", id=[1])
    assert cause in refusal(job, table)


def test_a_table_that_changes_while_the_job_runs_is_not_taken_for_a_rival(job, mocker):
    table, real = Delta(job.folder), DeltaTarget.replace
    put(job, "a", id=[1])
    mocker.patch.object(DeltaTarget, "replace", lambda *given: (append_only(table), real(*given)))
    assert "delta.appendOnly" in run(job, table, "a").error


def test_deltas_constraints_are_tried_on_the_input(job):
    create(table := Delta(job.folder), ("id", pa.int64()))
    table.table.alter.add_constraint({"positive": "id > 0"})
    put(job, "a", id=[1, 0])
    put(job, "b", id=[1])
    assert "constraint positive (id > 0)" in refusal(job, table)
    assert run(job, table, "b").error is None


def test_delta_with_column_mapping_is_written_if_it_has_the_columns(job):
    plain, mapped = Delta(job.folder, "plain"), Delta(job.folder, "mapped")
    put(job, "a", id=[1], order=[{"items": ["lamp"]}])
    put(job, "b", id=[2], late=[1])
    assert run(job, plain, "a").error is None
    mapped.append(plain.read().slice(0, 0), ["dt"], renamable=True)
    assert run(job, mapped, "a").error is None
    assert mapped.read().to_pylist() == plain.read().to_pylist()
    assert "late, which deltalake cannot add under column mapping" in refusal(job, mapped, "b")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format-version": 3, "next-row-id": 0}, "format version 3"),
        ({"properties": {"write.format.default": "orc"}}, "orc files"),
    ],
)
def test_an_iceberg_table_that_cannot_be_written_is_refused(job, change, cause):
    (table := Iceberg(job.folder)).append(tickets([9], dt="z"), ["dt"])
    file = Path(table.table.metadata_location.removeprefix("file://"))
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    put(job, "a", id=[1])
    assert cause in refusal(job, table)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((name, "hunter2") for name in ("adls.connection-string", "gcp.bigquery.credentials-info", "new")),
        *((name, "hunter2") for name in ("header.Cookie", "header.X-Session-Id", "s3.secret-access-key")),
        ("uri", "postgresql://me:hunter2/x@127.0.0.1/lake"),
        ("uri", "https://hunter2@127.0.0.1/lake"),
        ("uri", "mssql+pyodbc:///?odbc_connect=PWD%3Dhunter2"),
        ("warehouse", "abfss://lake@acme.dfs.core.windows.net/?sv=1&sig=hunter2"),
    ],
)
def test_a_catalog_takes_no_property_that_may_be_a_secret(job, name, value):
    table = {"format": "iceberg", "table": "a.b", "catalog": {"name": "lake", name: value}}
    with pytest.raises(ConfigError, match="PYICEBERG_CATALOG__LAKE__") as refused:
        JobSpec.parse(job.settings(output_table=table))
    assert "hunter2" not in str(refused.value)


def test_a_catalog_takes_its_plain_properties(job):
    catalog = {
        "uri": "postgresql+psycopg2://me@127.0.0.1:5432/lake?sslmode=require",
        "warehouse": "abfss://lake@acme.dfs.core.windows.net/a=b",
        **dict.fromkeys(("type", "glue.id", "s3.region", "pool_pre_ping", "header.Content-Type"), "x"),
    }
    assert JobSpec.parse(job.settings(input_options={"catalog": catalog})).input_options.catalog == catalog


def test_a_catalogs_error_shows_no_password_from_its_variables(job, mocker):
    mocker.patch(
        "pyiceberg.catalog._ENV_CONFIG.config", {"catalog": {"lake": {"uri": "odd://me:hunter2@db"}}}
    )
    job.write(1)
    error = job.fail(output_table={"format": "iceberg", "table": "a.b", "catalog": "lake"}).error
    assert "odd://...@db" in error


def test_a_plan_that_holds_a_secret_is_retried_without_it(job, mocker):
    table = Iceberg(job.folder)
    table.properties["adls.connection-string"] = "AccountKey=hunter2"
    job.write(1)
    job.model.configure(start_error="no GPU")
    for module in (stored, tables):
        mocker.patch.object(module, "may_be_stored", return_value=True)
    job.fail(output_table=table.as_output, max_engine_restarts=0)
    mocker.stopall()
    job.model.configure(start_error=None)
    assert (job.retry().error, table.read()["id"].to_pylist()) == (None, [0])
