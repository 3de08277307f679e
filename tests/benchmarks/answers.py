"""Time and memory of ``rayllm compare`` and of the report's pages, on large outputs. Figures, not tests.

python -m tests.benchmarks.answers labels texts vectors jsonl

Each output has two days of ROWS rows (1,000,000), in other orders, and the second has replaced a run.
FOLDER keeps them for the next time.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from airflow_provider_rayllm.checkpoint.answers import as_saved, totals_of
from airflow_provider_rayllm.checkpoint.commit import publish
from airflow_provider_rayllm.checkpoint.plan import decode_schema
from airflow_provider_rayllm.io.sinks.contract import MadeBy
from airflow_provider_rayllm.io.storage.router import Storage
from airflow_provider_rayllm.planner.file_shard import shards_of
from airflow_provider_rayllm.planner.shard_keys import keys_of
from airflow_provider_rayllm.status.answers.query import Query
from airflow_provider_rayllm.status.report.live import LivePage
from airflow_provider_rayllm.status.report.page import render_answers, render_report
from tests.support.outputs import Attempt

ROWS, AT_ONCE = int(os.environ.get("ROWS", 1_000_000)), 20_000
LABELS = pa.array([f"intent_{number}" for number in range(77)])
DAYS = ["dt=2026-12-01", "dt=2026-12-02"]
PAGES = {
    "report": None,
    "first page": {},
    "last page": {"partition": DAYS[1], "start": ROWS - 50},
    "errors": {"partition": DAYS[1], "only": "error"},
    "search, no match": {"partition": DAYS[1], "search": "zebra!"},
    "changed since the day before": {"only": "changed"},
    "changed since the replaced run": {"only": "replaced"},
}


def texts(characters, seed):
    random = np.random.default_rng(seed)
    words = np.array(["".join(random.choice(list("abcdefghijklmnop"), 5)) for _ in range(3000)])
    return pa.array([" ".join(one) for one in random.choice(words, (AT_ONCE, characters // 6))])


def numbered(pool, ids):
    return pc.binary_join_element_wise(pool.take(ids % AT_ONCE), pa.array(ids).cast(pa.string()), " ")


def write(folder, kind, day, model):
    """Through the real planner and commits. A tenth of the answers depend on the model and the day."""
    pool, replies = texts(1000 if kind == "texts" else 100, 0), texts(1000, 1)
    if not (source := folder / "in" / day / "a.parquet").exists():
        source.parent.mkdir(parents=True)
        schema = pa.schema({"id": pa.int64(), "question": pa.string(), "truth": pa.string()})
        with pq.ParquetWriter(source, schema, compression="zstd") as writer:
            for ids in np.array_split(np.random.default_rng(DAYS.index(day)).permutation(ROWS), 50):
                writer.write(pa.table([ids, numbered(pool, ids), LABELS.take(ids % 77)], schema=schema))
    settings = {"task": "embed"} if kind == "vectors" else {}
    settings |= {"output_format": "jsonl"} if kind == "jsonl" else {}
    attempt = Attempt(
        folder / "in",
        folder / "out",
        model=model,
        partitions=[day],
        rows_per_shard=AT_ONCE,
        overwrite=True,
        **settings,
    )
    work, storage = attempt._work[day], attempt.storage
    schema, salt = decode_schema(work.plan.answer_schema), sum(f"{model}{day}".encode())
    vectors = np.random.default_rng(0).normal(size=(AT_ONCE, 384)).astype(np.float32)
    for shard in shards_of(work.plan, work.claim.fence.layout, work.plan.files):
        rows = shard.read(storage, attempt.spec.as_job().step)
        ids = rows.table["id"].to_numpy()
        seeds = ids + (ids % 10 == 0) * salt
        if kind == "vectors":
            values = pa.FixedSizeListArray.from_arrays(vectors[seeds % AT_ONCE].ravel(), 384)
        else:
            values = numbered(replies, seeds) if kind == "texts" else LABELS.take(seeds % 77)
        errors = pc.if_else(ids % 50_000 == 7, "The prompt is too long.", None)
        cells = {"response": values, "response_error": errors}
        answers = pa.table({one.name: cells.get(one.name, pa.nulls(len(ids), one.type)) for one in schema})
        data = work.plan.sink.encode(rows.table, answers, MadeBy(model))
        shard.answers(storage).write_keys(0, keys_of(rows).keys)
        totals, name = totals_of(as_saved(answers, range(len(ids)))), work.plan.part_name(shard.planned)
        work.done[shard.planned.number] = publish(work.claim.fence, shard.planned, name, data, totals)
    attempt.complete(day, shards=[])


def run(*arguments):
    """What it printed, and its seconds, CPU seconds and peak MiB."""
    began = time.monotonic()
    child = subprocess.Popen([sys.executable, "-m", *map(str, arguments)], stdout=subprocess.PIPE, text=True)
    printed, (_, status, used) = child.stdout.read(), os.wait4(child.pid, 0)
    assert status == 0, arguments
    return printed, time.monotonic() - began, used.ru_utime + used.ru_stime, used.ru_maxrss / 1024


def open_page(output, name):
    """In a fresh process, so nothing is remembered. It asks again as the page's script does."""
    live, query, times = LivePage(address="/report?map_index=-1"), PAGES[name], []
    pa.array([1])  # imports pandas, where there is one
    cpu = time.process_time()
    while True:
        began = time.monotonic()
        if query is None:
            page = render_report(Storage(), output, live=live)
        else:
            page = render_answers(Storage(), output, live, Query(**query))
        times.append(time.monotonic() - began)
        if "data-follow>" in page:
            query["start"] = int(page.partition("has come to row ")[2].split()[0].replace(",", ""))
        elif 'seconds="0.5"' not in page and 'seconds="1"' not in page:
            break
    whole = f"whole after {len(times)} load(s), {sum(times):.1f} s"
    print(f"slowest load {max(times):.2f} s; {whole}, {time.process_time() - cpu:.1f} s of CPU", end="")


def measure(folder, kind):
    if not (folder / "out").exists():
        run(__spec__.name, "write", folder, kind)
    a, b = (folder / "out" / day for day in DAYS)
    labels = ["--labels", "truth"] * (kind != "vectors")
    for name, flags in {
        "by input": labels,
        "by key, with a page": ["--key", "id", "--html", folder / "c.html"],
    }.items():
        printed, seconds, cpu, memory = run(
            "airflow_provider_rayllm.client.cli", "compare", a, b, "--json", *flags
        )
        rows = "{rows_changed:,} of {rows_compared:,} changed".format_map(json.loads(printed))
        print(
            f"{kind}: compare {name}: {seconds:.1f} s, {cpu:.1f} s of CPU, {memory:.0f} MiB; {rows}",
            flush=True,
        )
    for name in PAGES:
        printed, *_, memory = run(__spec__.name, "page", folder / "out", name)
        print(f"{kind}: {name}: {printed}, {memory:.0f} MiB", flush=True)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["write", folder, kind]:
            for day, model in ((DAYS[0], "old"), (DAYS[1], "old"), (DAYS[1], "new")):
                write(Path(folder), kind, day, model)
        case ["page", output, name]:
            open_page(output, name)
        case kinds:
            for kind in kinds:
                with tempfile.TemporaryDirectory() as scratch:
                    measure(Path(os.environ.get("FOLDER", scratch), kind), kind)
