"""What a user does with a stored job. It needs only the command and tests/support, so any release runs it."""

import contextlib
import io
import json
from pathlib import Path
from unittest import mock

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
from deltalake import write_deltalake

from airflow_provider_rayllm import VLLMBatchInferencer
from airflow_provider_rayllm.client.cli.main import main
from tests.support.fake_engine import FakeModel
from tests.support.jobs import retry_job, run_job, write_jsonl
from tests.support.tables import Delta, Iceberg

# Plans, table marks and Iceberg's metadata hold absolute paths or their hashes. This one is the current
# folder on any Linux, so a stored job finds itself where it was written.
ROOT = Path("/proc/self/cwd")
INPUT, OUTPUT, MODEL = ROOT / "in", ROOT / "out", ROOT / "model"
TABLES = {"delta": Delta, "iceberg": Iceberg}
PLACES = ("custom_id", "id", "path", "page", "chunk_index", "response_index")
DUMP = ROOT / "postgres.sql"


class Postgres:
    """The output table, in the database that libpq's variables name."""

    as_output = {"format": "postgres", "table": "kb.replies"}  # noqa: RUF012

    def execute(self, statement):
        import psycopg

        with psycopg.connect(autocommit=True) as connection:
            cursor = connection.execute(statement)
            return [cell for (cell,) in cursor] if cursor.description else None

    def read(self):
        vector = "jsonb_build_object('response', response::text::jsonb)"
        return pa.Table.from_pylist(self.execute(f"SELECT to_jsonb(one) || {vector} FROM kb.replies one"))

    def version(self):
        return self.execute(
            "SELECT xmin::text FROM kb.replies UNION SELECT xmin::text FROM kb.replies_rayllm"
        )


@contextlib.contextmanager
def surroundings_of(job):
    """Brings back what an archive cannot hold as files."""
    if job.get("output_table") == "postgres":
        Postgres().execute(f"DROP SCHEMA IF EXISTS kb CASCADE; {DUMP.read_text()}")
    with versions_that_outlive_a_copy() if job.get("names_files") else contextlib.nullcontext():
        yield


def versions_that_outlive_a_copy():
    """A named image counts by its real path and its inode, which no copy has."""
    where = "airflow_provider_rayllm.io.media.files._version"
    return mock.patch(where, lambda file: file and Path(file.path).name)


def write_input(rows, name):
    path = INPUT / name
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".jsonl":
        write_jsonl(path, rows)
    else:
        write = {".parquet": pq.write_table, ".csv": pyarrow.csv.write_csv}[path.suffix]
        write(pa.Table.from_pylist(rows), str(path))


def status():
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main(["status", str(OUTPUT), "--json"]) == 0
    return json.loads(printed.getvalue())


def reviews():
    """What the checks found in each partition, and who published it."""
    return [
        {
            "id": one["review_id"],
            "by": one["published_by"],
            "checks": [
                [check[key] for key in ("name", "value", "passed", "reason")] for check in one["checks"]
            ],
        }
        for one in status()["partitions"]
        if one.get("review_id")
    ]


def answers_of_all_models():
    return [event for log in ROOT.glob("*/answers.log") for event in FakeModel(log.parent).events("answers")]


def paid():
    return sorted(event["prompt"] for event in answers_of_all_models())


def seeds():
    return sorted(event["seed"] for event in answers_of_all_models() if event["seed"] is not None)


def in_order(rows):
    """As JSON holds them."""
    rows = json.loads(json.dumps(rows, default=str))
    return sorted(rows, key=lambda row: [row[name] for name in PLACES if row.get(name) is not None])


def published_rows(job, folder):
    if files := list(folder.rglob("*.jsonl")):
        return in_order([json.loads(line) for file in files for line in file.read_text().splitlines()])
    return in_order(pq.read_table(str(folder), columns=job.get("compared")).to_pylist())


def publish(folder, *flags):
    assert main(["publish", str(folder), "--reason", "It is known.", *flags]) == 0


def result_of(job, action, summary):
    folder = Path(summary.output_path)
    if action in job.get("held_after", ()):
        assert summary.partitions_held, summary.error
        publish(folder)
    else:
        assert (summary.state, getattr(summary, "partitions_held", 0)) == ("succeeded", 0), summary.error
    return published_rows(job, folder)


def output_table(job):
    if job.get("output_table") == "postgres":
        return Postgres()
    kind = job.get("table") or job.get("output_table")
    return kind and TABLES[kind](ROOT, "replies")


def shuffle_the_input(job):
    """The same rows in another order, and no file of the input that was answered."""
    if kind := job.get("table"):
        table = TABLES[kind](ROOT)
        rows = table.read().sort_by([("id", "descending")])
        if kind == "delta":
            write_deltalake(table.path, rows, mode="overwrite")
        else:
            table.table.overwrite(rows)
        return
    if "input" not in job:  # each file is a row
        for file in [one for one in INPUT.rglob("*") if one.is_file()]:
            file.rename(file.with_stem(f"renamed-{file.stem}"))
        return
    for name, rows in job["input"].items():
        (INPUT / name).unlink()
        write_input(rows[::-1], Path(name).with_stem("shuffled"))


def resume(job):
    return result_of(job, "resume", run_job(**job["settings"]))


def retry(job):
    given = {name: job["settings"][name] for name in ("row_function", "overwrite") if name in job["settings"]}
    return result_of(job, "retry", retry_job(OUTPUT, **given))


def reuse(job):
    if not job.get("needs_its_input"):
        shuffle_the_input(job)
    changes = {"output_path": str(ROOT / "new"), "reuse_from": str(OUTPUT), "output_table": None}
    return result_of(job, "reuse", run_job(**job["settings"] | changes))


def rewrite(job):
    shuffle_the_input(job)
    # A table is followed without it, if the output table knows the folder as its own.
    return result_of(job, "rewrite", run_job(**job["settings"] | {"overwrite": not output_table(job)}))


def approve(job):
    """By the ids that the release showed, as an approval that was waiting during the upgrade does."""
    publish(OUTPUT, *(f"--expect={one['id']}" for one in job["reviews"]))
    return published_rows(job, OUTPUT)


ACTIONS = {action.__name__: action for action in (resume, retry, reuse, rewrite, approve)}


def transform(ray, folder, settings, rows):
    """Ray's workers have other current folders, and this checkpoint holds no path."""
    saved = {"path": str(folder / "saved"), "cleanup_checkpoint": False}
    dataset = ray.data.from_arrow(pa.Table.from_pylist(rows))
    answers = VLLMBatchInferencer(folder / "model", checkpoint_config=saved).transform(dataset, **settings)
    return in_order(answers.take_all())
