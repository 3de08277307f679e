"""A job's commit of vectors to Postgres, beside a bare binary COPY. These are figures, not tests.

python -m tests.benchmarks.postgres [ROWS [CHARACTERS_OF_TEXT]]

The bare COPY has its rows in memory. The commit reads, verifies and hashes the output's files too.
"""

import os
import random
import statistics
import string
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow.parquet as pq
from pgvector import Vector
from pgvector.psycopg import register_vector

from airflow_provider_rayllm.checkpoint.table.postgres import PostgresCommits
from airflow_provider_rayllm.engines.protocol import Completion
from tests.support.fake_engine import FakeEngine
from tests.support.injection import inject
from tests.support.postgres import Database, with_pgvector
from tests.support.small_job import SmallJob

SIZE, ROUNDS = 384, 3
SETTINGS = {"task": "embed", "output_table": {"format": "postgres", "table": "chunks"}}


def answer(job, rows):
    real, numbers = FakeEngine.__init__, np.random.default_rng(0)

    def with_the_size(engine, setup):
        real(engine, setup)
        engine.limits = replace(engine.limits, embedding_size=SIZE)

    def completion(*_):
        return Completion(1, embedding=numbers.standard_normal(SIZE, np.float32).tolist())

    mock.patch.multiple(FakeEngine, __init__=with_the_size, _completion=completion).start()
    job.model.configure(log=False, max_sequences=256)
    job.write(rows)
    job.succeed(task="embed")


def timed(work):
    wall, cpu = time.monotonic(), time.process_time()
    work()
    return time.monotonic() - wall, time.process_time() - cpu


def commit(job):
    """The times of a whole job's commit."""
    real, times = PostgresCommits.commit, []
    with mock.patch.object(
        PostgresCommits, "commit", lambda *given: times.append(timed(lambda: real(*given)))
    ):
        job.succeed(**SETTINGS)
    return times[0]


def bare_copy(database, output):
    database("DROP TABLE IF EXISTS bare; CREATE TABLE bare (LIKE chunks)")
    vectors = output["response"].combine_chunks().flatten().to_numpy().reshape(-1, SIZE)
    columns = [vectors if name == "response" else output[name].to_pylist() for name in output.column_names]
    rows = [
        [Vector(one) if isinstance(one, np.ndarray) else one for one in row]
        for row in zip(*columns, strict=True)
    ]
    database("CHECKPOINT")

    def load():
        with database.connect() as connection:
            register_vector(connection)
            kinds = [column.type_code for column in connection.execute("TABLE bare").description]
            with connection.cursor().copy("COPY bare FROM STDIN (FORMAT BINARY)") as copy:
                copy.set_types(kinds)
                for row in rows:
                    copy.write_row(row)

    return timed(load)


def measure(count=100_000, characters=800):
    inject()
    words = ["".join(random.choices(string.ascii_lowercase, k=7)) for _ in range(5000)]
    rows = [
        {
            "path": f"{at // 10}.md",
            "chunk": at % 10,
            "question": " ".join(random.choices(words, k=characters // 8)),
        }
        for at in range(count)
    ]
    with tempfile.TemporaryDirectory() as folder, with_pgvector(settings=()) as server:
        job, database = SmallJob(Path(folder)), Database(server)
        os.environ.update(database.variables)
        answer(job, rows)
        output, times = pq.read_table(job.output), {"commit": [], "bare COPY": []}
        for _ in range(ROUNDS):
            database("DROP TABLE IF EXISTS chunks")
            database("CHECKPOINT")
            times["commit"].append(commit(job))
            times["bare COPY"].append(bare_copy(database, output))
        differing = "SELECT count(*) FROM (TABLE chunks EXCEPT ALL TABLE bare) rows"
        assert database(f"SELECT count(*), ({differing}) FROM chunks") == [(count, 0)]
        job.write([{**rows[0], "question": "edited"}, *rows[2:]])
        times["commit of two changes"] = [commit(job)]
    print(f"{count:,} vectors of {SIZE} numbers, each with {characters} characters")
    walls = {name: statistics.median(wall for wall, _ in each) for name, each in times.items()}
    for name, each in times.items():
        rounds = ", ".join(f"{wall:.2f} s ({cpu:.2f} s of the client's CPU)" for wall, cpu in each)
        print(f"{name}: {count / walls[name]:,.0f} rows/s; {rounds}")
    print(f"The commit has {walls['bare COPY'] / walls['commit']:.2f} of the bare rate.")


if __name__ == "__main__":
    measure(*map(int, sys.argv[1:]))
