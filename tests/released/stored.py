"""What a user does with a stored job. It needs only the command and tests/support, so any release runs it."""

import contextlib
import io
import json
from pathlib import Path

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


def paid(model=MODEL):
    return sorted(FakeModel(model).answered())


def seeds(model=MODEL):
    return sorted(event["seed"] for event in FakeModel(model).events("answers") if event["seed"] is not None)


def in_order(rows):
    """As JSON holds them."""
    rows = json.loads(json.dumps(rows, default=str))
    return sorted(rows, key=lambda row: row.get("custom_id", row.get("id")))


def result_of(summary):
    assert summary.state == "succeeded", summary.error
    folder = Path(summary.output_path)
    if files := list(folder.rglob("*.jsonl")):
        return in_order([json.loads(line) for file in files for line in file.read_text().splitlines()])
    return in_order(pq.read_table(str(folder)).to_pylist())


def output_table(job):
    return TABLES[job["table"]](ROOT, "replies")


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
    for name, rows in job["input"].items():
        (INPUT / name).unlink()
        write_input(rows[::-1], Path(name).with_stem("shuffled"))


def resume(job):
    return result_of(run_job(**job["settings"]))


def retry(job):
    given = {name: job["settings"][name] for name in ("row_function", "overwrite") if name in job["settings"]}
    return result_of(retry_job(OUTPUT, **given))


def reuse(job):
    if not job.get("needs_its_input"):
        shuffle_the_input(job)
    changes = {"output_path": str(ROOT / "new"), "reuse_from": str(OUTPUT), "output_table": None}
    return result_of(run_job(**job["settings"] | changes))


def rewrite(job):
    shuffle_the_input(job)
    # A table is followed without it, if the output table knows the folder as its own.
    return result_of(run_job(**job["settings"] | {"overwrite": "table" not in job}))


ACTIONS = {action.__name__: action for action in (resume, retry, reuse, rewrite)}


def transform(ray, folder, settings, rows):
    """Ray's workers have other current folders, and this checkpoint holds no path."""
    saved = {"path": str(folder / "saved"), "cleanup_checkpoint": False}
    dataset = ray.data.from_arrow(pa.Table.from_pylist(rows))
    answers = VLLMBatchInferencer(folder / "model", checkpoint_config=saved).transform(dataset, **settings)
    return in_order(answers.take_all())
