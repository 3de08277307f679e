"""output_table holds each finished partition's rows once."""

import datetime
import decimal
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from airflow_provider_rayllm.client.cluster.run import run_job
from airflow_provider_rayllm.io.storage.router import Storage
from airflow_provider_rayllm.io.tables.writing.delta import DeltaTarget
from airflow_provider_rayllm.io.tables.writing.iceberg import IcebergTarget
from airflow_provider_rayllm.spec.job import JobSpec
from airflow_provider_rayllm.spec.request import JobRequest
from tests.support.inputs import write
from tests.support.jobs import read_output
from tests.support.s3 import KEY_ID, SECRET
from tests.support.tables import Delta, Iceberg, tickets

pytestmark = pytest.mark.slow
TARGETS = {Delta: DeltaTarget, Iceberg: IcebergTarget}


@pytest.fixture
def table(kind, tmp_path):
    return kind(tmp_path, "replies")


def answers(table):
    return sorted((row["dt"], row["id"], row["response"]) for row in table.read().to_pylist())


def echoes(day, ids, before=""):
    return [(day, number, f"echo: {before}question {number}") for number in ids]


def test_each_partition_is_committed_once_and_a_redone_one_replaces_its_rows(job, table):
    job.write(3, "dt=a/1.jsonl")
    job.write(2, "dt=it's/1.jsonl", first=3)
    settings = {"output_table": table.as_output, "rows_per_shard": 2}
    job.succeed(**settings, limit=2)
    assert table.version() is None
    job.succeed(**settings)
    assert answers(table) == echoes("a", range(3)) + echoes("it's", [3, 4])
    version = table.version()
    job.succeed(**settings)
    assert table.version() == version

    job.write(1, "dt=a/2.jsonl", first=5)
    job.succeed(**settings)
    day = {"input_path": job.input / "dt=it's", "output_path": job.output / "dt=it's"}
    job.succeed(**settings, **day, template="Again: {input}", overwrite=True)
    assert answers(table) == echoes("a", [0, 1, 2, 5]) + echoes("it's", [3, 4], "Again: ")

    job.write([], "dt=it's/1.jsonl")
    write(job.input / "dt=it's/1.csv", "id,question\n")
    job.succeed(**settings, **day, overwrite=True)
    assert answers(table) == echoes("a", [0, 1, 2, 5])


def test_a_finished_output_fills_a_table_without_an_engine_and_a_retry_mends_it(job, table):
    job.write(2, "dt=a/1.jsonl")
    job.model.configure(max_prompt_words=1)
    job.succeed(max_failed_rows=1.0)
    job.succeed(max_failed_rows=1.0, output_table=table.as_output)
    assert (answers(table), job.model.starts()) == ([("a", 0, None), ("a", 1, None)], 1)
    job.model.configure(max_prompt_words=None)
    assert job.retry(retry_failed_rows=True).state == "succeeded"
    assert answers(table) == echoes("a", [0, 1])


def test_a_failed_commit_withholds_success_and_costs_no_answer(job, table, kind, mocker):
    job.write(2, "dt=a/1.jsonl")
    outage = mocker.patch.object(TARGETS[kind], "replace", side_effect=OSError("the catalog is down"))
    assert "the catalog is down" in job.fail(output_table=table.as_output).error
    assert not list(job.output.rglob("_SUCCESS"))
    mocker.stop(outage)
    assert job.retry().state == "succeeded"
    assert (answers(table), job.model.starts()) == (echoes("a", [0, 1]), 1)


def test_a_kill_at_any_step_leaves_each_row_once(job, table, kind, mocker, tmp_path_factory):
    """A copy of everything after a write is what a kill at that moment leaves."""
    job.write(2, "dt=a/1.jsonl")
    job.succeed(output_table=table.as_output)
    job.write(1, "dt=a/2.jsonl", first=2)
    copies, lock = [], threading.RLock()

    def copied_after(owner, name):
        def call(*arguments):
            # pyiceberg writes through `Storage`, on threads of its own.
            with nullcontext() if owner is IcebergTarget else lock:
                result = real(*arguments)
            with lock:
                copies.append(shutil.copytree(job.folder, tmp_path_factory.mktemp("killed") / "all"))
            return result

        real = getattr(owner, name)
        mocker.patch.object(owner, name, call)

    for owner, name in ((Storage, "write"), (Storage, "delete"), (TARGETS[kind], "replace")):
        copied_after(owner, name)
    job.succeed(output_table=table.as_output)
    mocker.stopall()
    before, after, landed = echoes("a", range(2)), echoes("a", range(3)), set()
    for left in copies:
        shutil.rmtree(job.folder)
        shutil.copytree(left, job.folder)
        version, found = table.version(), answers(table)
        assert found in (before, after)
        landed.add(found == after)
        job.succeed(output_table=table.as_output)
        assert answers(table) == after
        assert (table.version() == version) == (found == after)
    assert landed == {False, True}


@pytest.mark.parametrize("rival", ["the same job", "a newer prompt", "another day"])
@pytest.mark.parametrize("has_rows", [False, True])
def test_a_run_that_is_overtaken_in_its_commit(job, table, kind, mocker, rival, has_rows):
    def run(day="a", **settings):
        paths = {"input_path": job.input / f"dt={day}", "output_path": job.output / f"dt={day}"}
        return job.run(**paths, output_table=table.as_output, overwrite=True, **settings)

    job.write(2, "dt=a/1.jsonl")
    job.write(1, "dt=b/1.jsonl")
    if has_rows:
        run(template="Old: {input}")
    settings, state, expected = {
        "the same job": ({}, "failed", echoes("a", [0, 1])),
        "a newer prompt": ({"template": "New: {input}"}, "failed", echoes("a", [0, 1], "New: ")),
        "another day": ({"day": "b"}, "succeeded", echoes("a", [0, 1]) + echoes("b", [0])),
    }[rival]
    real, rivals = TARGETS[kind].replace, []

    def overtaken(target, partition, schema, rows, marks):
        rows = list(rows)
        mocker.stopall()
        rivals.append(run(**settings).state)
        real(target, partition, schema, rows, marks)

    mocker.patch.object(TARGETS[kind], "replace", overtaken)
    assert (run().state, rivals, answers(table)) == (state, ["succeeded"], expected)


def test_an_iceberg_table_that_allows_rival_appends_gets_no_row_twice(job, mocker):
    table = Iceberg(job.folder)
    job.write(1, "dt=b/1.jsonl")
    job.succeed(output_table=table.as_output)
    with table.table.transaction() as change:
        change.set_properties({f"write.{kind}.isolation-level": "snapshot" for kind in ("delete", "update")})
    job.write(2, "dt=a/1.jsonl")
    real = IcebergTarget.replace

    def overtaken(*arguments):
        mocker.stopall()
        job.succeed(output_table=table.as_output)
        real(*arguments)

    mocker.patch.object(IcebergTarget, "replace", overtaken)
    assert "Another run took over" in job.fail(output_table=table.as_output).error
    assert answers(table) == echoes("a", [0, 1]) + echoes("b", [0])


def test_days_that_run_at_once_create_one_table(job, table):
    def run(day):
        job.write(2, f"dt={day}/1.jsonl")
        paths = {"input_path": job.input / f"dt={day}", "output_path": job.output / f"dt={day}"}
        job.succeed(**paths, output_table=table.as_output)

    with ThreadPoolExecutor(4) as runs:
        list(runs.map(run, "abcd"))
    assert answers(table) == [row for day in "abcd" for row in echoes(day, [0, 1])]


def test_a_table_follows_a_table_with_its_partitions_types(job, table, kind):
    source = kind(job.folder)
    keys = {
        "dt": datetime.date(2026, 12, 1),
        "the hour": 7,
        "open": True,
        "at": datetime.datetime(2026, 12, 1, 7, 30, tzinfo=datetime.UTC),
        "rate": decimal.Decimal("1.50"),
        "path": 'a\\b/"c"',
    }
    source.append(tickets([0, 1], **keys), list(keys))
    nulls = tickets([2, 3], **dict.fromkeys(keys)).cast(tickets([0], **keys).schema)
    source.append(nulls)
    for condition in ("id = 0", "id = 2", "id = 1"):
        source.delete(condition)
        job.succeed(**source.as_input, output_table=table.as_output)
        expected = source.read().sort_by("id")
        assert table.read().sort_by("id").select(expected.column_names).to_pylist() == expected.to_pylist()


def test_types_that_tables_lack_and_columns_that_come_later(job, table):
    def day(name, **columns):
        pq.write_table(pa.table({"question": ["a"], **columns}), write(job.input / f"{name}.parquet", ""))
        paths = {"input_path": job.input / f"{name}.parquet", "output_path": job.output / f"dt={name}"}
        return job.run(**paths, task="embed", output_table=table.as_output)

    odd = {
        "count": pa.array([2**64 - 1], pa.uint64()),
        "at": pa.array([1001], pa.timestamp("ns", "Europe/Paris")),
        "label": pa.array(["x"]).dictionary_encode(),
        "time": [datetime.time(7, 30)],
        "void": pa.nulls(1),
        "key": pa.array([bytes(16)], pa.uuid()),
        "cents": pa.array([decimal.Decimal(1)], pa.decimal32(5, 0)),
        "order": [{"item": "lamp"}],
    }
    assert day("a", **odd).error is None
    assert day("b", late=[1], order=[{"size": 2}]).error is None
    first, second = table.read().sort_by("dt").to_pylist()
    assert (first["count"], first["label"], first["time"][:8]) == (2**64 - 1, "x", "07:30:00")
    assert first["at"] == datetime.datetime(1970, 1, 1, microsecond=1, tzinfo=datetime.UTC)
    assert (first["late"], first["order"], len(first["response"])) == (
        None,
        {"item": "lamp", "size": None},
        3,
    )
    assert (second["late"], second["order"], second["count"]) == (1, {"item": None, "size": 2}, None)
    starts = job.model.starts()
    assert "'late' is int64 in the table" in day("c", late=["text"]).error
    assert job.model.starts() == starts


def test_rows_from_elsewhere_are_not_replaced_unasked(job, table):
    table.append(tickets([9], dt="a"), ["dt"])
    job.write(1, "dt=a/1.jsonl")
    assert "did not come from it" in job.fail(output_table=table.as_output).error
    flat = {"input_path": job.write(1, "../flat.jsonl"), "output_path": job.folder / "flat"}
    assert "is partitioned by dt" in job.fail(**flat, output_table=table.as_output, overwrite=True).error
    assert job.model.starts() == 0
    job.succeed(output_table=table.as_output, overwrite=True)
    assert answers(table) == echoes("a", [0])


def test_a_delta_table_needs_a_folder_of_its_own(job):
    job.write(1)
    write(job.folder / "other/data.parquet", "x")
    for folder, cause in ((job.output / "table", "apart from"), (job.folder / "other", "an empty folder")):
        assert cause in job.fail(output_table={"format": "delta", "path": folder}).error


@pytest.mark.parametrize(
    "on_ray", [False, pytest.param(True, marks=[pytest.mark.engines, pytest.mark.extended])]
)
def test_from_table_to_table_on_real_s3(job, seaweed_s3, on_ray, request):
    storage, access = Storage(seaweed_s3.access), seaweed_s3.access
    keys = {"s3.access-key-id": KEY_ID, "s3.secret-access-key": SECRET}
    own = {
        Delta: storage.options_for(seaweed_s3.url),
        Iceberg: {"s3.endpoint": seaweed_s3.endpoint, "s3.region": "us-east-1", **keys},
    }
    first, second, third = (
        kind(job.folder, name, seaweed_s3.url, own[kind])
        for kind, name in ((Delta, "tickets"), (Iceberg, "replies"), (Delta, "again"))
    )
    first.append(tickets([0, 1, 2], dt="a"), ["dt"])
    first.delete("id = 1")
    settings = {**first.as_input, "output_path": f"{seaweed_s3.url}/out", "output_table": second.as_output}
    if on_ray:
        spec, cluster = JobSpec.parse(job.settings(**settings)), request.getfixturevalue("ray_cluster")
        asked = JobRequest(run=spec, s3=access.s3, use_instance_metadata=False)
        summary = run_job(asked, cluster=cluster, secrets=access.secrets, on_line=print).summary
    else:
        summary = job.run(access=access, **settings)
    assert (summary.error, answers(second)) == (None, echoes("a", [0, 2]))

    settings = {"output_path": f"{seaweed_s3.url}/more", "output_column": "more", "access": access}
    for left in ([0, 2], [2]):
        job.succeed(**second.as_input, output_table=third.as_output, **settings)
        assert answers(third) == echoes("a", left)
        second.delete("id = 0")
    for path in (f"{first.path}/dt=a", f"{second.path}/data", seaweed_s3.url):
        assert "is a table in the" in job.fail(input_path=path, access=access).error


@pytest.mark.parametrize("fixture", ["azurite", "gcs"])
def test_tables_on_the_other_clouds_take_the_jobs_credentials(job, kind, request, fixture):
    cloud = request.getfixturevalue(fixture)
    table = kind(job.folder, "replies", cloud.url)
    job.write(2, "dt=a/1.jsonl")
    job.succeed(output_table=table.as_output, access=cloud.access)
    job.succeed(**table.as_input, output_path=job.folder / "next", output_column="more", access=cloud.access)
    assert [(row["dt"], row["id"], row["response"]) for row in read_output(job.folder / "next")] == echoes(
        "a", [0, 1]
    )
