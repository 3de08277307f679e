"""A job keeps its output right when its tables are moved, rolled back or written by others."""

import datetime
import decimal
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from airflow_provider_rayllm.io.tables.writing.row_set import RowSet
from tests.support.inputs import write
from tests.support.tables import Delta, tickets

pytestmark = pytest.mark.slow


@pytest.fixture
def source(kind, tmp_path):
    return kind(tmp_path)


@pytest.fixture
def table(kind, tmp_path):
    return kind(tmp_path, "replies")


def ids(table):
    return sorted(table.read()["id"].to_pylist())


def append_a_copy(table, **changes):
    rows = table.read().sort_by("id")
    table.append(pa.Table.from_pylist([rows.to_pylist()[0] | changes], rows.schema))


@pytest.mark.parametrize("then", ["run", "run with overwrite", "retry with overwrite"])
def test_a_failed_redo_takes_no_output_back_to_its_snapshot(job, source, table, then):
    settings = {**source.as_input, "output_table": table.as_output, "max_engine_restarts": 0}
    settings["sampling_params"] = {"max_tokens": 2}
    for day in range(3):
        source.append(tickets(range(5 * day, 5 * day + 5), dt=f"d{day}"), ["dt"])
        job.succeed(**settings)
    job.model.configure(start_error="no GPU")
    assert "no GPU" in job.retry(truncated_rows=True, max_tokens=50, shards=["dt=d0"]).error
    job.model.configure(start_error=None)
    source.append(tickets([15], dt="d1"))
    if then == "retry with overwrite":
        assert job.retry(overwrite=True).error is None
    else:
        job.succeed(**settings, overwrite=then != "run")
    assert sorted(row["id"] for row in job.rows()) == ids(table) == list(range(16))


def test_a_day_keeps_its_snapshot_while_another_day_moves_on(job, source):
    source.append(tickets([0], dt="a"), ["dt"])
    job.model.configure(start_error="no GPU")
    job.fail(**source.as_input, partitions=["dt=a"], max_engine_restarts=0)
    job.model.configure(start_error=None)
    source.append(pa.concat_tables([tickets([1], dt="a"), tickets([2], dt="b")]))
    job.succeed(**source.as_input, partitions=["dt=b"])
    assert job.succeed(**source.as_input, partitions=["dt=a"]).rows_total == 1


def test_a_moved_table_is_followed(job, source, table, kind):
    source.append(pa.concat_tables([tickets(range(5), dt="a"), tickets(range(5, 10), dt="b")]), ["dt"])
    job.succeed(**source.as_input, output_table=table.as_output)
    moved = kind(job.folder, "moved")
    if kind is Delta:
        shutil.move(source.path, moved.path)
    else:
        source.catalog.rename_table(source.name, moved.name)
    moved.delete("dt = 'b'")
    assert job.succeed(**moved.as_input, output_table=table.as_output).rows_generated == 0
    assert [row["id"] for row in job.rows()] == ids(table) == list(range(5))


def test_a_table_that_takes_anothers_place_leaves_none_of_its_partitions(job, source, kind):
    source.append(pa.concat_tables([tickets([0], dt="a"), tickets([1], dt="b")]), ["dt"])
    beside, copy = kind(job.folder, "beside"), kind(job.folder, "copy")
    beside.append(tickets([2], dt="c"), ["dt"])
    copy.append(tickets([0], dt="a"), ["dt"])
    job.succeed(**source.as_input)
    job.succeed(**beside.as_input)
    assert job.succeed(**copy.as_input, overwrite=True).rows_generated == 0
    assert [row["id"] for row in job.rows()] == [0, 2]


@pytest.mark.parametrize("condition", ["dt = 'a'", "id = 1"])
def test_rows_deleted_from_the_output_table_come_back(job, table, condition):
    job.write(3, "dt=a/1.jsonl")
    job.write(2, "dt=b/1.jsonl", first=3)
    for _ in range(2):
        job.succeed(output_table=table.as_output)
    table.delete(condition)
    job.succeed(output_table=table.as_output)
    assert (ids(table), job.model.starts()) == (list(range(5)), 1)


@pytest.mark.parametrize("change", ["a row more", "a row less", "a partition less", "other answers"])
def test_a_rollback_of_the_output_table_is_mended(job, source, table, change):
    settings = {**source.as_input, "output_table": table.as_output}
    source.append(pa.concat_tables([tickets([0, 1], dt="a"), tickets([2], dt="b")]), ["dt"])
    job.succeed(**settings)
    version = table.version()
    if change == "a row more":
        source.append(tickets([3], dt="a"))
    elif change == "other answers":
        settings["template"] = "Again: {input}"
    else:
        source.delete("id = 1" if change == "a row less" else "id = 2")
    job.succeed(**settings, overwrite=True)
    right = table.read().sort_by("id").to_pylist()
    table.roll_back(version)
    assert table.read().sort_by("id").to_pylist() != right
    assert job.succeed(**settings).rows_generated == 0
    assert table.read().sort_by("id").to_pylist() == right


@pytest.mark.parametrize("change", ["appended", "repeated", "edited", "appended, and no record is kept"])
def test_another_writers_row_is_deleted_only_with_overwrite(job, table, change, caplog):
    job.write(2, "dt=a/1.jsonl")
    job.succeed(output_table=table.as_output)
    append_a_copy(table, **{} if change == "repeated" else {"id": 99})
    if "no record" in change:  # as by the release before
        (job.output / "dt=a/_rayllm/table.rows").unlink()
    if change == "edited":
        table.delete("id = 0")
    else:
        job.succeed(output_table=table.as_output)  # it has nothing to replace
    before = ids(table)
    job.write(1, "dt=a/2.jsonl", first=2)
    assert "would delete 1 row(s)" in job.fail(output_table=table.as_output).error
    assert (ids(table), job.model.starts()) == (before, 1)
    job.succeed(output_table=table.as_output, overwrite=True)
    assert ids(table) == [0, 1, 2]
    assert "has deleted 1 row(s)" in caplog.text


def test_a_partition_that_leaves_the_input_takes_no_other_writers_row_along(job, source, table):
    source.append(pa.concat_tables([tickets([0], dt="a"), tickets([1], dt="b")]), ["dt"])
    job.succeed(**source.as_input, output_table=table.as_output)
    append_a_copy(table, id=99)
    source.delete("id = 0")
    assert "would delete 1 row(s)" in job.fail(**source.as_input, output_table=table.as_output).error
    assert ids(table) == [0, 1, 99]


def test_neither_a_compaction_nor_a_new_column_makes_a_row_anothers(job, table):
    def write_rows(name, **more):
        columns = {
            "question": ["a", "a"],
            "price": [decimal.Decimal("1.50"), None],
            "share": [float("nan"), -0.0],
            "at": pa.array([1001, None], pa.timestamp("ns", "Europe/Paris")),
            "day": [datetime.date(2026, 12, 1), None],
            "raw": [b"\xff", b""],
            "open": [True, None],
            "tags": [[["x", None], []], None],
            "extras": pa.array([[("key", 1)], None], pa.map_(pa.string(), pa.int64())),
            "order": [{"item": "lamp"}, None],
        }
        pq.write_table(pa.table(columns | more), write(job.input / name, ""))

    def run(day):
        paths = {"input_path": job.input / day, "output_path": job.output / day}
        job.succeed(**paths, task="embed", output_table=table.as_output)

    write_rows("dt=a/1.parquet")
    run("dt=a")
    write_rows("dt=b/1.parquet", late=[1, 2], order=[{"size": 2}, None])
    run("dt=b")
    table.rewrite()
    version = table.version()
    run("dt=a")
    assert table.version() == version
    write_rows("dt=a/2.parquet")
    run("dt=a")
    assert table.read().num_rows == 6


def test_rows_that_another_output_folder_committed_are_never_replaced(job, table):
    def run(day):
        paths = {"input_path": job.write(10, f"{day}.jsonl", first=10 * day)}
        paths["output_path"] = job.output / f"2026-12-0{day}"
        return job.run(**paths, output_table=table.as_output, overwrite=True)

    assert run(1).error is None
    for day in (2, 3):
        assert "such as dt=2026-12-01" in run(day).error
    assert (ids(table), job.model.starts()) == (list(range(10, 20)), 1)
    table.delete("id >= 0")
    assert (run(2).error, ids(table)) == (None, list(range(20, 30)))


def test_partitions_that_end_together_share_commits(job, table):
    for day in range(40):
        job.write(1, f"dt={day}/1.jsonl", first=day)
    job.succeed()
    job.succeed(output_table=table.as_output)
    assert ids(table) == list(range(40))
    assert len(list(table.table.history())) < 20


def test_a_shared_commit_replaces_its_own_partitions_only(job, source, table):
    def day(number):
        return datetime.date(2026, 12, number // 3 + 1)

    rows = [{"id": n, "question": "a", "dt": day(n), "hour": [7, 8, None][n % 3]} for n in range(12)]
    source.append(pa.Table.from_pylist(rows), ["dt", "hour"])
    job.succeed(**source.as_input, output_table=table.as_output)
    table.delete("id = 0")
    later = {"partitions": {"start": "2026-12-02"}, "template": "Again: {input}", "overwrite": True}
    job.succeed(**source.as_input, **later, output_table=table.as_output)
    answers = table.read().sort_by("id")["response"].to_pylist()
    assert answers == ["echo: a"] * 2 + ["echo: Again: a"] * 9


def test_one_partition_that_cannot_be_committed_holds_back_no_other(job, table):
    for day in range(8):
        job.write(1, f"dt=d{day}/1.jsonl", first=day)
    job.model.configure(start_error="no GPU")
    job.fail(output_table=table.as_output, max_engine_restarts=0)
    job.model.configure(start_error=None)
    table.append(pa.Table.from_pylist([{"id": 99, "dt": "d5"}], table.read().schema))
    assert "would delete 1 row(s)" in job.retry().error
    assert ids(table) == [0, 1, 2, 3, 4, 6, 7, 99]


def test_rows_that_are_only_marked_as_deleted_in_the_output_table_come_back(job, table):
    table.append(tickets([9], dt="b"), ["dt"], **{"delta.enableDeletionVectors": "true"})
    table.delete("id = 9")
    job.write(3, "dt=a/1.jsonl")
    for _ in range(2):
        job.succeed(output_table=table.as_output)
    table.mark_deleted([1])
    assert len(ids(table)) == 2
    job.succeed(output_table=table.as_output)
    assert ids(table) == [0, 1, 2]


def test_the_stored_hashes_of_rows_stay_as_they_are():
    rows = pa.Table.from_pylist(
        [{"id": 1, "dt": "a", "response": [0.5, None], "order": {"item": "lamp"}}] * 2
    )
    assert RowSet.of([rows], without=["dt"]).to_bytes().hex() == "6cc486788f30f3906dc486788f30f390"


def test_a_row_that_comes_back_in_another_partition_is_not_paid_for_again(job, source):
    source.append(tickets([0], dt="a"), ["dt"])
    source.append(tickets([1], dt="b"), ["dt"])
    job.succeed(**source.as_input)
    source.delete("dt = 'a'")
    job.succeed(**source.as_input)
    source.append(tickets([0], dt="b"), ["dt"])
    assert (job.succeed(**source.as_input).rows_generated, len(job.rows())) == (0, 2)
