"""A table as input_path gives the live rows of one snapshot."""

import asyncio
import datetime
import decimal
import shutil
import sys
from pathlib import Path
from urllib.parse import quote

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyiceberg.manifest import DataFileContent
from pyiceberg.transforms import DayTransform
from pyiceberg.types import StringType

from airflow_provider_rayllm.client.cli.main import main
from airflow_provider_rayllm.client.cluster.prepare import with_absolute_paths
from airflow_provider_rayllm.errors import ConfigError
from airflow_provider_rayllm.hooks import CheckpointHook
from airflow_provider_rayllm.spec.job import JobSpec
from airflow_provider_rayllm.spec.request import JobRequest
from tests.support.inputs import write
from tests.support.jobs import attempt_for
from tests.support.tables import Delta, Iceberg, tickets

CASE = Path(__file__).parent / "cases" / "delta_table"
DAYS = [datetime.date(2026, 12, day) for day in (1, 2, 3)]


@pytest.fixture
def table(kind, tmp_path):
    return kind(tmp_path)


def ids(job):
    rows = job.rows()
    assert all(row["response"] == f"echo: question {row['id']}" for row in rows)
    return sorted(row["id"] for row in rows)


def test_deleted_and_replaced_files_are_not_read(job, capsys):
    job.succeed(input_path=CASE, input_column="q")
    answers = [row["response"] for row in job.rows()]
    assert len(answers) == 5
    assert sum("mended" in answer for answer in answers) == 1
    assert main(["preview", "--input", str(CASE), "--input-column", "q"]) == 0
    assert "mended" in capsys.readouterr().out


@pytest.mark.slow
def test_a_later_run_follows_the_table_and_pays_for_new_requests_only(job, table):
    def run(**settings):
        return job.succeed(**table.as_input, rows_per_shard=2, **settings).rows_generated

    def missing():
        return CheckpointHook().missing_partitions(job.output, **table.as_input)

    for rows, day in (([0, 1, 2], 0), ([3], 0), ([4, 5], 1), ([6], 2)):
        table.append(tickets(rows, dt=DAYS[day]), ["dt"])
    assert run() == 7
    assert sorted(path.parent.name for path in job.output.glob("*/_SUCCESS")) == [f"dt={day}" for day in DAYS]

    table.delete("id = 3")
    assert missing() == ["dt=2026-12-01"]
    table.delete("id = 1")
    table.append(tickets([7], dt=DAYS[1]))
    table.compact()
    assert (run(), ids(job), missing()) == (1, [0, 2, 4, 5, 6, 7], [])

    table.delete("id = 6")  # the last of its partition
    assert (run(missing_input="keep"), ids(job)) == (0, [0, 2, 4, 5, 6, 7])
    table.append(tickets([6], dt=DAYS[0]))
    assert (run(), ids(job)) == (0, [0, 2, 4, 5, 6, 7])
    assert {row["dt"] for row in job.rows()} == {"2026-12-01", "2026-12-02"}
    assert (run(), job.model.starts()) == (0, 2)


@pytest.mark.slow
def test_an_older_version_is_read_when_named_and_replaces_nothing_unasked(job, table):
    table.append(tickets([0, 1]))
    options = {**table.as_input.get("input_options", {}), "version": table.version()}
    table.append(tickets([2]))
    job.succeed(**table.as_input)
    older = {**table.as_input, "input_options": options}
    assert "overwrite=True" in job.fail(**older).error
    assert (job.succeed(**older, overwrite=True).rows_generated, ids(job)) == (0, [0, 1])
    assert "12345" in job.fail(**{**older, "input_options": {**options, "version": 12345}}).error


@pytest.mark.slow
@pytest.mark.parametrize("next_run", ["today", None, "tomorrow"])
def test_a_retry_reads_the_snapshot_of_the_first_try(job, table, next_run):
    def attempt(task_run):
        spec = JobSpec.parse(job.settings(**table.as_input, max_engine_restarts=0))
        return asyncio.run(attempt_for(JobRequest(run=spec, task_run=task_run)).run()).summary.state

    table.append(tickets([0, 1, 2], note="a"), renamable=True)
    job.model.configure(start_error="no GPU")
    assert attempt("today") == "failed"
    table.delete("id = 0")
    table.append(tickets([3], note="a"))
    table.rename("note", "remark")
    job.model.configure(start_error=None)
    assert attempt(next_run) == "succeeded"
    if next_run != "tomorrow":
        assert (ids(job), job.rows()[0]["note"]) == ([0, 1, 2], "a")
        assert attempt(next_run) == "succeeded"  # that job is over
    assert (ids(job), job.rows()[0]["remark"]) == ([1, 2, 3], "a")


@pytest.mark.slow
def test_neither_failed_rows_nor_a_vacuum_hold_a_job_to_its_snapshot(job, tmp_path):
    table = Delta(tmp_path)
    table.append(pa.table({"id": [0, 1], "question": ["question 0", None]}))
    assert "1 of 2 rows" in job.fail(**table.as_input, max_failed_rows=0).error
    table.table.update(new_values={"question": "question 1"}, predicate="id = 1")
    job.model.configure(start_error="no GPU")
    assert "no GPU" in job.fail(**table.as_input, max_engine_restarts=0).error
    table.delete("id = 0")
    table.table.vacuum(0, dry_run=False, enforce_retention_duration=False)
    job.model.configure(start_error=None)
    job.succeed(**table.as_input)
    assert ids(job) == [1]


@pytest.mark.slow
def test_a_retry_takes_the_rows_that_were_mended_in_the_table(job, tmp_path):
    table = Delta(tmp_path)
    table.append(pa.table({"id": [0, 1], "question": ["question 0", None]}))
    job.fail(**table.as_input, max_failed_rows=0)
    table.table.update(new_values={"question": "question 1"}, predicate="id = 1")
    assert job.retry(overwrite=True, retry_failed_rows=True).rows_generated == 1
    assert (job.succeed(**table.as_input, max_failed_rows=0).rows_generated, ids(job)) == (0, [0, 1])


@pytest.mark.slow
def test_rows_that_are_only_marked_as_deleted_are_left_out(job, table):
    table.append(tickets(range(10), lang="a/b %"), ["lang"], **{"delta.enableDeletionVectors": "true"})
    job.succeed(**table.as_input, rows_per_shard=3)
    table.mark_deleted([1, 3, 4, 5])
    summary = job.succeed(**table.as_input, rows_per_shard=3)
    assert ids(job) == sorted(table.read()["id"].to_pylist()) == [0, 2, 6, 7, 8, 9]
    assert (summary.rows_generated, summary.shards_total) == (0, 3)
    assert {row["lang"] for row in job.rows()} == {"a/b %"}


@pytest.mark.slow
def test_icebergs_deletion_vectors_count_and_its_equality_deletes_are_refused(job, tmp_path):
    table = Iceberg(tmp_path)
    table.append(tickets(range(4)))
    table.mark_deleted([0], as_vector=True)
    table.mark_deleted([2])
    job.succeed(**table.as_input)
    assert ids(job) == sorted(table.read()["id"].to_pylist()) == [1, 3]
    table.mark_deleted([1], DataFileContent.EQUALITY_DELETES)
    assert "equality deletes" in job.fail(**table.as_input).error


@pytest.mark.slow
def test_old_files_are_read_under_the_new_names(job, table):
    rows = tickets(range(5), note="a", order={"item": "lamp", "parts": [{"size": 2}]})
    extras = pa.array([[("key", {"weight": 1})]] * 5, pa.map_(pa.string(), pa.struct({"weight": pa.int64()})))
    table.append(rows.append_column("extras", extras), renamable=True)
    job.succeed(**table.as_input)
    renames = {"note": "remark", "order.item": "note", "order.parts.size": "cm", "extras.value.weight": "kg"}
    for old, new in renames.items():
        table.rename(old, new)
    assert job.succeed(**table.as_input, rows_per_shard=2).rows_generated == 0
    expected = table.read().sort_by("id")
    assert pq.read_table(job.output).select(expected.column_names).to_pylist() == expected.to_pylist()
    assert job.rows()[4]["order"] == {"note": "lamp", "parts": [{"cm": 2}]}


@pytest.mark.slow
def test_a_dropped_columns_values_do_not_come_back_under_its_name(job, tmp_path):
    table = Iceberg(tmp_path)
    rows = tickets([0], note="old", order={"item": "old", "count": 1})
    pq.write_table(rows, tmp_path / "without-ids.parquet")
    table.append(rows)
    table.table.add_files([str(tmp_path / "without-ids.parquet")])
    table.rename("question", "text")
    with table.table.update_schema() as schema:
        schema.delete_column("note").delete_column("order.item")
    with table.table.update_schema() as schema:
        schema.add_column("comment", StringType()).add_column(("order", "item"), StringType())
    table.rename("comment", "note")
    job.succeed(**table.as_input, input_column="text")
    first, second = sorted(job.rows(), key=lambda row: row["order"]["item"] or "")
    assert (first["note"], first["order"]) == (None, {"count": 1, "item": None})
    assert first["response"] == second["response"] == "echo: question 0"


@pytest.mark.slow
def test_partitions_filters_columns_and_trials(job, table):
    for rows, day, price in (([0, 1], DAYS[0], "1.10"), ([2, 3, 4], DAYS[1], "2.50"), ([5], None, "1.10")):
        rows = tickets(rows, price=decimal.Decimal(price))
        table.append(rows.append_column("dt", pa.array([day] * len(rows), pa.date32())), ["dt"])
    settings = {"filters": [("dt", ">", "2026-12-01"), ("id", "!=", 3)], "keep_columns": ["id"]}
    settings |= {**table.as_input, "template": "{input} {dt} {price}"}
    assert job.succeed(**settings, limit=1).rows_generated == 1
    summary = job.succeed(**settings)
    assert (summary.rows_generated, summary.rows_reused, summary.rows_skipped) == (1, 1, 4)
    assert [row["response"] for row in job.rows()] == [f"echo: question {n} 2026-12-02 2.50" for n in (2, 4)]
    assert "price" not in job.rows()[0]

    some = {**table.as_input, "output_path": job.folder / "some"}
    assert job.succeed(**some, partitions={"end": "2026-12-01"}).rows_total == 2
    assert job.succeed(**some, partitions=["dt=__HIVE_DEFAULT_PARTITION__"]).rows_total == 1
    assert pq.read_table(job.folder / "some").num_rows == 3
    assert "no rows for the partition dt=2027" in job.fail(**some, partitions=["dt=2027"]).error


@pytest.mark.slow
def test_icebergs_hidden_partitions_and_a_change_of_them(job, tmp_path):
    table = Iceberg(tmp_path)
    table.append(tickets([0], at=datetime.datetime(2026, 12, 1, 9)))
    with table.table.update_spec() as spec:
        spec.add_field("at", DayTransform())
    table.append(tickets([1], at=datetime.datetime(2026, 12, 2, 9)))
    assert job.succeed(**table.as_input).rows_generated == 2
    assert len(list(job.output.glob("*.parquet"))) == 2
    table.compact()
    assert job.succeed(**table.as_input).rows_generated == 0
    assert [(row["id"], row["at_day"]) for row in job.rows()] == [(0, "2026-12-01"), (1, "2026-12-02")]


@pytest.mark.slow
def test_an_empty_table_gives_a_file_with_its_columns(job, table):
    table.append(tickets([0]))
    job.succeed(**table.as_input)
    table.delete("id = 0")
    assert job.succeed(**table.as_input).rows_total == 0
    assert (job.rows(), pq.read_table(job.output).column_names[:3]) == ([], ["id", "question", "response"])


@pytest.mark.slow
def test_iceberg_by_its_metadata_file_or_version_hint(job, tmp_path):
    table = Iceberg(tmp_path)
    table.append(tickets([0, 1]))
    table.delete("id = 0")
    newest = table.table.metadata_location
    assert Path(newest).name in job.fail(input_path=table.path).error
    job.succeed(input_path=newest)
    assert ids(job) == [1]
    table.append(tickets([2]))
    shutil.copy(
        table.table.metadata_location.removeprefix("file://"), f"{table.path}/metadata/v7.metadata.json"
    )
    Path(table.path, "metadata/version-hint.text").write_text("7")
    assert (job.succeed(input_path=table.path).rows_generated, ids(job)) == (1, [1, 2])
    assert (
        "no Iceberg table support.other" in job.fail(**table.as_input | {"input_path": "support.other"}).error
    )


def test_a_tables_files_are_never_read_raw(job, table):
    table.append(tickets([0], dt="a"), ["dt"])
    [file] = Path(table.path).rglob("*.parquet")
    above = Path(table.path).parent
    any_table = above / "*" / file.parent.relative_to(table.path) / "*.parquet"
    for path in (file, file.parent, [file], f"{table.path}/**/*.parquet", above, any_table):
        error = job.fail(input_path=path, input_options={"format": "parquet"}).error
        assert f"{table.path} is a table in the {type(table).__name__} format" in error


def test_hudi_is_refused(job):
    write(job.input / ".hoodie/hoodie.properties", "hoodie.table.name=tickets")
    write(job.input / "2026/december/.hoodie_partition_metadata", "partitionDepth=2")
    job.write(1, "2026/december/a.jsonl")
    for path in (job.input, job.input / "2026", job.folder):
        assert "Hudi table" in job.fail(input_path=path).error


@pytest.mark.parametrize("feature", ["catalogManaged", "variantShredding", "fromTheFuture"])
def test_a_delta_feature_that_cannot_be_read_is_named(job, tmp_path, feature):
    table = Delta(tmp_path)
    table.append(tickets([0]))
    versions = {"minReaderVersion": 3, "minWriterVersion": 7}
    table.log({"protocol": {**versions, "readerFeatures": [feature], "writerFeatures": [feature]}})
    assert feature.lower() in job.fail(**table.as_input).error.lower()


def test_deltas_widened_types(job, tmp_path):
    table = Delta(tmp_path)
    table.append(tickets([7]).cast(pa.schema({"id": pa.int32(), "question": pa.string()})))
    metadata, features = table.last("metaData"), ["typeWidening"]
    protocol = {
        "minReaderVersion": 3,
        "minWriterVersion": 7,
        "readerFeatures": features,
        "writerFeatures": features,
    }
    wider = metadata["schemaString"].replace("integer", "long")
    table.log({"protocol": protocol}, {"metaData": {**metadata, "schemaString": wider}})
    job.succeed(**table.as_input)
    assert pq.read_table(job.output)["id"] == pa.chunked_array([[7]], pa.int64())


@pytest.mark.slow
@pytest.mark.parametrize("start", ["file:", "file://", "", "dbfs:"])
def test_a_delta_log_may_name_a_file_by_its_whole_path(job, tmp_path, start):
    source, clone = Delta(tmp_path, "the source"), Delta(tmp_path, "clone")
    source.append(tickets([0, 1]))
    clone.append(tickets([2]), **{"delta.enableDeletionVectors": "true"})
    file = source.last("add")
    clone.log({"add": {**file, "path": f"{start}{quote(source.path)}/{file['path']}"}})
    clone.mark_deleted([0])
    if start == "dbfs:":
        assert "Cannot use 'dbfs:" in job.fail(**clone.as_input).error
    else:
        job.succeed(**clone.as_input)
        assert sorted(row["id"] for row in job.rows()) == [1, 2]


def test_a_missing_extra_is_named(job, table, mocker):
    table.append(tickets([0]))
    name = type(table).__name__.lower()
    mocker.patch.dict(
        sys.modules, {one: None for one in sys.modules if one.startswith(("deltalake", "pyiceberg"))}
    )
    for loaded in [one for one in sys.modules if ".io.tables." in one and one.endswith(name)]:
        del sys.modules[loaded]
    job.write(1)
    for settings in (table.as_input, {"output_table": table.as_output}):
        assert f"pip install 'airflow-provider-rayllm[{name}]'" in job.fail(**settings).error


def test_a_tables_name_stays_a_name_and_a_catalog_holds_no_secret(job):
    spec = JobSpec.parse(job.settings(input_path="support.tickets", input_options={"catalog": "lake"}))
    assert with_absolute_paths(JobRequest(run=spec)).run.input_path == "support.tickets"
    for name, value in (("token", "hunter2"), ("uri", "postgresql://me:hunter2@127.0.0.1/lake")):
        with pytest.raises(ConfigError, match=f"PYICEBERG_CATALOG__LAKE__{name.upper()}") as refusal:
            JobSpec.parse(job.settings(input_options={"catalog": {"name": "lake", name: value}}))
        assert "hunter2" not in str(refusal.value)
    job.write(1)
    assert "not a Delta or Iceberg table" in job.fail(input_options={"version": 3}).error
