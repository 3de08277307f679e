"""output_table on a real Postgres with pgvector."""

import datetime
import json
import math
import os
import signal
import subprocess
import sys
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from airflow_provider_rayllm.errors import ConfigError
from airflow_provider_rayllm.io.tables.writing.postgres.rows import PartitionRows
from airflow_provider_rayllm.spec.tables import OutputTable
from tests.support.inputs import write
from tests.support.tables import Delta, tickets

pytestmark = pytest.mark.slow
TABLE = {"format": "postgres", "table": "kb.chunks"}
EMBED = {"output_table": TABLE, "task": "embed"}


@pytest.fixture
def db(database, monkeypatch):
    """Jobs find it by libpq's variables."""
    for name, value in database.variables.items():
        monkeypatch.setenv(name, value)
    return database


def texts(*questions):
    return [{"question": one} for one in questions]


def stored(db):
    return [text for (text,) in db("SELECT question FROM kb.chunks ORDER BY 1")]


def versions(db):
    return set(db("SELECT question, xmin::text, ctid::text FROM kb.chunks"))


def type_of(db, column):
    query = "SELECT format_type(atttypid, atttypmod) FROM pg_attribute WHERE attrelid = 'kb.chunks'::regclass"
    return db(f"{query} AND attname = %s", column)[0][0]


def write_parquet(job, rows, name="a.parquet"):
    job.input.mkdir(exist_ok=True)
    pq.write_table(pa.table(rows), job.input / name)


def tell_the_size(job, size):
    modules = [{"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}]
    (job.model.folder / "modules.json").write_text(json.dumps(modules))
    (job.model.folder / "1_Pooling").mkdir()
    pooling = {"word_embedding_dimension": size, "pooling_mode_mean_tokens": True}
    (job.model.folder / "1_Pooling/config.json").write_text(json.dumps(pooling))


def test_a_change_is_one_transaction_that_touches_only_the_rows_that_differ(job, db, mocker):
    mocker.patch("airflow_provider_rayllm.io.sinks.parquet._MOST_ROWS_AT_ONCE", 2)
    job.write(texts("kept", "twice", "twice", "thrice", "thrice", "thrice", "edited", "deleted"))
    job.write(texts("other file"), "b.jsonl")
    job.succeed(**EMBED, limit=1)
    assert db("SELECT to_regclass('kb.chunks')") == [(None,)]
    job.succeed(**EMBED, rows_per_shard=3)
    assert type_of(db, "response") == "vector(3)"
    assert db("SELECT question FROM kb.chunks ORDER BY response <-> '[4,0.5,-1]' LIMIT 1") == [("kept",)]
    db("""
        ALTER TABLE kb.chunks ADD id serial PRIMARY KEY, ADD note text,
            ADD words tsvector GENERATED ALWAYS AS (to_tsvector('english', question)) STORED;
        CREATE INDEX ON kb.chunks USING hnsw (response vector_cosine_ops);
        UPDATE kb.chunks SET note = 'mine'
    """)
    before = versions(db)
    job.succeed(**EMBED, rows_per_shard=3)
    assert versions(db) == before

    job.write(texts("new", "thrice", "twice", "twice", "twice", "thrice", "kept", "edited again"))
    job.succeed(**EMBED, rows_per_shard=3)
    after = versions(db)
    assert sorted(row[0] for row in before - after) == ["deleted", "edited", "thrice"]
    assert sorted(row[0] for row in after - before) == ["edited again", "new", "twice"]
    assert {(row[1],) for row in after - before} == set(db("SELECT xmin::text FROM kb.chunks_rayllm"))
    assert db("SELECT count(note), count(words) FROM kb.chunks") == [(6, 9)]


def test_a_partition_that_is_emptied_or_dropped_leaves_no_row(job, db, tmp_path):
    source = Delta(tmp_path)
    for day in (1, 2, 3):
        source.append(tickets([day], dt=datetime.date(2026, 12, day)), keys=["dt"])
    job.succeed(**source.as_input, **EMBED)
    assert type_of(db, "dt") == "date"
    source.delete("id = 1")
    job.succeed(**source.as_input, **EMBED)
    assert stored(db) == ["question 2", "question 3"]
    job.succeed(**source.as_input, **EMBED, filters=[("id", ">", 2)], overwrite=True)
    assert stored(db) == ["question 3"]


def test_failed_rows_have_no_vector_and_a_retry_brings_the_size(job, db):
    job.write(2, "dt=a/1.jsonl")
    job.model.configure(max_prompt_words=1)
    job.succeed(**EMBED, max_failed_rows=1.0)
    assert db("SELECT count(response), count(response_error) FROM kb.chunks") == [(0, 2)]
    job.model.configure(max_prompt_words=None)
    assert job.retry(retry_failed_rows=True).state == "succeeded"
    assert db("SELECT count(response), count(response_error) FROM kb.chunks") == [(2, 0)]
    assert type_of(db, "response") == "vector(3)"


def test_a_table_that_lost_rows_is_filled_again_without_an_engine(job, db):
    job.write(3)
    job.succeed(task="embed")
    for damage in (
        "SELECT",
        "DELETE FROM kb.chunks WHERE id = 1",
        "TRUNCATE kb.chunks",
        "DROP TABLE kb.chunks",
    ):
        db(damage)
        job.succeed(**EMBED)
        assert (len(stored(db)), job.model.starts()) == (3, 1)


@pytest.mark.parametrize("later", [["kept"], ["kept", "new"]])
def test_a_restore_of_the_table_alone_leaves_no_stale_row(job, db, later):
    job.write(texts("kept", "deleted"))
    job.succeed(**EMBED)
    db("CREATE TABLE backup AS TABLE kb.chunks")
    for questions in (["kept", "between"], later):
        job.write(texts(*questions))
        job.succeed(**EMBED)
    db("TRUNCATE kb.chunks; INSERT INTO kb.chunks TABLE backup")
    assert (job.succeed(**EMBED).rows_generated, stored(db)) == (0, later)


def test_rows_that_a_users_trigger_edits_stay_the_jobs_own(job, db):
    db("""
        CREATE SCHEMA kb; CREATE TABLE kb.chunks (question text, dt text);
        CREATE FUNCTION edit() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN
            NEW.question = upper(NEW.question);
            IF NEW.question = 'MOVED' THEN NEW.dt = 'b'; END IF;
            RETURN NEW;
        END$$;
        CREATE TRIGGER edit BEFORE INSERT ON kb.chunks FOR EACH ROW EXECUTE FUNCTION edit()
    """)
    for last in ("old", "new"):
        job.write(texts("kept", last), "dt=a/1.jsonl")
        job.succeed(**EMBED)
    before = versions(db)
    job.succeed(**EMBED)
    assert stored(db) == ["KEPT", "NEW"]
    job.write(texts("moved"), "dt=a/1.jsonl")
    assert ("a trigger" in job.fail(**EMBED).error, versions(db)) == (True, before)


def test_a_users_foreign_key_and_view_cost_no_answer(job, db):
    job.write(texts("kept", "old"))
    job.succeed(**EMBED)
    db("""
        ALTER TABLE kb.chunks ADD n serial PRIMARY KEY; CREATE VIEW kb.search AS TABLE kb.chunks;
        CREATE TABLE votes (n int REFERENCES kb.chunks); INSERT INTO votes SELECT n FROM kb.chunks
    """)
    job.write(texts("kept", "new"))
    assert "is a view" in job.fail(task="embed", output_table={**TABLE, "table": "kb.search"}).error
    assert ("votes_n_fkey" in job.fail(**EMBED).error, stored(db)) == (True, ["kept", "old"])
    db("DELETE FROM votes USING kb.chunks WHERE votes.n = chunks.n AND question = 'old'")
    assert (job.succeed(**EMBED).rows_generated, stored(db)) == (0, ["kept", "new"])


def test_columns_come_and_go_with_the_output(job, db):
    job.write([{"question": "a", "x": 1}, {"question": "b", "x": None}])
    job.succeed(**EMBED)
    before = versions(db)
    job.succeed(**EMBED, keep_columns=["question"])
    assert [row[0] for row in versions(db) & before] == ["b"]
    job.write([{"question": "a", "Y": "new"}, {"question": "b", "Y": None}])
    job.succeed(**EMBED)
    assert db('SELECT x, "Y" FROM kb.chunks ORDER BY question') == [(None, "new"), (None, None)]
    assert [row[0] for row in versions(db) & before] == ["b"]


@pytest.mark.parametrize(
    "change",
    [
        "INSERT INTO kb.chunks (question) VALUES ('theirs')",
        "INSERT INTO kb.chunks SELECT * FROM kb.chunks WHERE id = 0",
        "UPDATE kb.chunks SET response = '[1,2,3]' WHERE id = 0",
    ],
)
def test_another_writers_rows_go_only_with_overwrite(job, db, change):
    job.write(2)
    job.succeed(**EMBED)
    db(change)
    before = versions(db)
    assert job.run(**EMBED).state == ("succeeded" if "INSERT" in change else "failed")
    job.write(3)
    assert "would delete 1 row(s)" in job.fail(**EMBED).error
    assert (versions(db), job.model.starts()) == (before, 1)
    assert "has deleted 1 row(s)" in str(job.succeed(**EMBED, overwrite=True).warnings)
    assert stored(db) == ["question 0", "question 1", "question 2"]


def test_another_folders_rows_are_never_replaced(job, db):
    job.write(1)
    for folder in ("one/dt=a", "two/dt=b", "two/dt=__HIVE_DEFAULT_PARTITION__"):
        job.succeed(**EMBED, output_path=job.output / folder)
    before, job_of_three = versions(db), {**EMBED, "overwrite": True}
    job.write(2)
    assert "another output folder" in job.fail(**job_of_three, output_path=job.output / "three/dt=a").error
    assert "partitioned by dt" in job.fail(**job_of_three, output_path=job.output / "three").error
    assert (versions(db), job.model.starts()) == (before, 3)
    db("DELETE FROM kb.chunks WHERE dt = 'a'")
    job.succeed(**EMBED, output_path=job.output / "three/dt=a")
    assert db("SELECT dt, count(*) FROM kb.chunks GROUP BY 1 ORDER BY 1") == [("a", 2), ("b", 1), (None, 1)]


def test_a_table_of_the_users_own_keeps_its_types_and_its_unique_key(job, db):
    db("""
        CREATE SCHEMA kb; CREATE SCHEMA extensions; CREATE EXTENSION vector SCHEMA extensions;
        CREATE TABLE kb.chunks (
            id int, dt date, ref uuid, price numeric(10, 2), tags varchar[], more json, question varchar(20),
            response extensions.vector(3), n int GENERATED ALWAYS AS IDENTITY, PRIMARY KEY (id, dt)
        ) PARTITION BY HASH (id);
        CREATE TABLE kb.even PARTITION OF kb.chunks FOR VALUES WITH (MODULUS 2, REMAINDER 0);
        CREATE TABLE kb.odd PARTITION OF kb.chunks FOR VALUES WITH (MODULUS 2, REMAINDER 1)
    """)
    ref, settings = uuid.uuid4(), {**EMBED, "output_table": {**TABLE, "table": "KB.Chunks"}}
    cells = {"Ref": str(ref).upper(), "price": 19.9, "tags": ["a"], "more": {"b": 1}}
    for first in ("old", "new"):
        rows = [{"id": id, "question": "same" if id else first, **cells} for id in range(6)]
        job.write(rows, "dt=2026-12-01/a.jsonl")
        job.succeed(**settings)
    assert db("SELECT count(*), max(n) FROM kb.chunks") == [(6, 7)]
    assert db("SELECT question, ref, price, tags, more FROM kb.chunks WHERE id = 0") == [
        ("new", ref, Decimal("19.90"), ["a"], {"b": 1})
    ]


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ("response vector(4)", "vector(4) in the table, and the output has vectors of 3"),
        ("response halfvec(3)", "halfvec(3) in the table"),
        ("response text", "'response' is string in the table"),
        ("response vector(3) NOT NULL", "is NOT NULL"),
        ("response_error varchar(9)", "not every answer would fit"),
        ("id smallint", "does not fit"),
        ("question varchar(3)", "a row has a longer text"),
        ("question uuid", "a row has another text"),
        ("owner text NOT NULL", "lacks its NOT NULL column 'owner'"),
        ("question text GENERATED ALWAYS AS ('a') STORED", "generated column"),
    ],
)
def test_a_table_that_cannot_hold_the_rows_is_refused_untouched(job, db, columns, cause):
    db(f"CREATE EXTENSION vector; CREATE SCHEMA kb; CREATE TABLE kb.chunks ({columns})")
    tell_the_size(job, 3)
    job.write(1, first=70_000)
    assert cause in job.fail(**EMBED).error
    added = db("SELECT count(*) FROM information_schema.columns WHERE table_schema = 'kb'")
    assert (added, job.model.starts()) == ([(1,)], 0)


def test_a_size_that_only_the_answers_tell_costs_none_of_them(job, db):
    db("CREATE EXTENSION vector; CREATE SCHEMA kb; CREATE TABLE kb.chunks (response vector(4))")
    job.write(1)
    assert "the output has vectors of 3" in job.fail(**EMBED).error
    assert not list(job.output.rglob("_SUCCESS"))
    db("DROP TABLE kb.chunks")
    assert (job.retry().state, stored(db), job.model.starts()) == ("succeeded", ["question 0"], 1)


def test_missing_rights_are_refused_before_any_row_is_paid_for(job, db, monkeypatch):
    role = "writer"
    db(f"CREATE ROLE {role} LOGIN PASSWORD '{db.server.password}'")
    job.write(1)

    def as_the_role():
        with monkeypatch.context() as changed:
            changed.setenv("PGUSER", role)
            return job.run(**EMBED).error

    assert "CREATE EXTENSION vector" in as_the_role()
    db("CREATE EXTENSION vector")
    assert "permission denied for database" in as_the_role()
    job.succeed(**EMBED)
    job.write(2)
    db("ALTER TABLE kb.chunks ADD n serial")
    for cause, grant in [
        ("denied for schema kb", "USAGE ON SCHEMA kb"),
        ("denied for table", "SELECT ON ALL TABLES IN SCHEMA kb"),
        ("may not use the sequence kb.chunks_n_seq", "USAGE ON kb.chunks_n_seq"),
        ("lacks INSERT on", "ALL ON kb.chunks_rayllm"),
        ("denied for table chunks", "DELETE ON kb.chunks"),
        ("denied for table chunks", "INSERT ON kb.chunks"),
    ]:
        assert (cause in as_the_role(), job.model.starts()) == (True, 1), cause
        db(f"GRANT {grant} TO {role}")
    assert (as_the_role(), len(stored(db))) == (None, 2)


def test_a_wrong_login_or_a_missing_library_fails_at_once(job, db, monkeypatch):
    job.write(1)
    monkeypatch.setenv("PGPASSWORD", "not the password")
    error = job.fail(**EMBED).error
    assert ("password authentication failed" in error, "not the password" in error) == (True, False)
    monkeypatch.setitem(sys.modules, "airflow_provider_rayllm.checkpoint.table.postgres", None)
    assert "airflow-provider-rayllm[postgres]" in job.fail(**EMBED).error
    assert job.model.starts() == 0


def test_no_server_is_guessed(job, monkeypatch, mocker):
    for name in [name for name in os.environ if name.startswith("PG")]:
        monkeypatch.delenv(name)
    connect = mocker.patch("airflow_provider_rayllm.io.tables.writing.postgres.connection.Server._connect")
    job.write(1)
    assert "Give the operator postgres_conn_id" in job.fail(**EMBED).error
    connect.assert_not_called()


def test_names_and_values_stay_as_they_are_written(job, db):
    odd = ['Say "hi"', "a.b", "100%", "%s", "$1", "{}", "é" * 31, "it's; --"]
    rows = [{"question": "it's", **dict.fromkeys(odd, "'); %s $1 \\N")}]
    table = {"format": "postgres", "table": f'"My.Schema %s".Odd "{"x" * 55}"'}
    for more in ([], [{"question": "more"}]):
        job.write(rows + more, "the %25key=it's $1/a.jsonl")
        job.succeed(output_table=table)
    [(found,), _] = db(f'SELECT to_jsonb(t) FROM "My.Schema %s"."Odd ""{"x" * 55}""" t ORDER BY question')
    assert found.items() >= {**rows[0], "the %key": "it's $1", "response": "echo: it's"}.items()


@pytest.mark.parametrize(("name", "cause"), [("é" * 32, "1 to 63 bytes"), ("xmin", "system column")])
def test_a_column_that_postgres_cannot_name_is_refused(job, db, name, cause):
    job.write([{"question": "a", name: 1}])
    assert (cause in job.fail(**EMBED).error, job.model.starts()) == (True, 0)


@pytest.mark.parametrize("name", ["a.b.c", "kb.", '"a', "é" * 32, "postgresql://u:hush@127.0.0.1/db", "a\0"])
def test_a_table_that_postgres_cannot_name_is_refused(name):
    with pytest.raises(ConfigError, match=r"a name such as|63 bytes") as refusal:
        OutputTable.parse({"format": "postgres", "table": name})
    assert "hush" not in str(refusal.value)


def test_every_kind_of_value_arrives_and_is_recognized_later(job, db):
    moment = datetime.datetime(1999, 12, 31, 1, 2, 3, 4)
    nested = {"bb": [1e22, -0.0, 1e-7, math.nan], "é": 'a"\\\n\x01\x7f\u2028😀', "c": {"d": None}, "a": True}
    numbers = ["0", "-0.0001", "10000", "123456789.5", "0.5"]
    same = {
        "yes": (True, pa.bool_()),
        "tiny": (-3, pa.int8()),
        "huge": (2**64 - 1, pa.uint64()),
        "single": (0.5, pa.float32()),
        "double": (-math.inf, pa.float64()),
        "empty": ("", pa.large_string()),
        "category": ("x", pa.dictionary(pa.int8(), pa.string())),
        "blob": (b"\0\xff", pa.binary()),
        "day": (datetime.date(1969, 7, 20), pa.date32()),
        "naive": (moment, pa.timestamp("ns")),
        "zoned": (moment.replace(tzinfo=datetime.UTC), pa.timestamp("us", "Asia/Tokyo")),
        "tags": (["a", None, ""], pa.list_(pa.string())),
        "none": ([], pa.list_(pa.int64())),
        "numbers": ([Decimal(one) for one in numbers], pa.list_(pa.decimal128(20, 4))),
        "grid": ([[1], []], pa.list_(pa.list_(pa.int32()))),
        "pairs": ({"b": 1, "aa": 2}, pa.map_(pa.string(), pa.int64())),
    }
    changed = {
        "clock": (datetime.time(1, 2), pa.time64("us"), "01:02:00.000000"),
        "ref": (bytes(16), pa.uuid(), bytes(16)),
        "nul": ("a\0b", pa.string(), "a\ufffdb"),
        "within": ({"x\0": "\0"}, pa.map_(pa.string(), pa.string()), {"x\ufffd": "\ufffd"}),
        "nested": (nested, None, nested | {"bb": [10**22, 0, 1e-7, None]}),
    }
    columns = {name: pa.array([one[0], None], one[1]) for name, one in (same | changed).items()}
    vectors = pa.array([[1, 2], [1, math.nan]], pa.list_(pa.float32(), 2))
    write_parquet(job, {"question": ["a", "b"], "nan": [math.nan, None], "earlier": vectors, **columns})
    warnings = str(job.succeed(output_table=TABLE).warnings)
    assert ("'nul' has U+FFFD" in warnings, "'earlier' is null" in warnings) == (True, True)
    full, nulls = db(f"SELECT {', '.join(columns)}, nan::text, earlier FROM kb.chunks ORDER BY question")
    assert full == (*(one[0] for one in same.values()), *(one[2] for one in changed.values()), "NaN", "[1,2]")
    assert set(nulls) == {None}
    before = versions(db)
    write_parquet(job, {"question": ["c"]}, "b.parquet")
    job.succeed(output_table=TABLE)
    assert versions(db) > before
    # Only in a file without vectors do the columns come back with Arrow's own types.
    db("TRUNCATE kb.chunks")
    job.succeed(output_table=TABLE, keep_columns=["question", *columns])
    assert db(f"SELECT {', '.join(columns)} FROM kb.chunks WHERE question = 'a'") == [full[:-2]]


def test_each_of_several_columns_gets_its_type(job, db):
    job.write(2)
    job.succeed(output_table=TABLE, output_columns={"reply": {}, "v": {"task": "embed"}})
    assert (type_of(db, "reply"), type_of(db, "v")) == ("text", "vector(3)")
    assert db("SELECT v FROM kb.chunks ORDER BY id") == [("[10,0.5,-1]",)] * 2


def test_a_kill_in_the_middle_of_a_commit_leaves_no_half(job, db):
    job.write(texts("kept", "old"))
    job.succeed(**EMBED)
    before = versions(db)
    job.write(texts("kept", "new"))
    db("""
        CREATE FUNCTION pause() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN PERFORM pg_sleep(1); RETURN NEW; END';
        CREATE TRIGGER pause AFTER INSERT ON kb.chunks FOR EACH ROW EXECUTE FUNCTION pause()
    """)
    code = f"from tests.support.jobs import run_job; run_job(**{job.settings(**EMBED)!r})"
    with subprocess.Popen([sys.executable, "-c", code]) as driver:
        while not db("SELECT 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep'"):
            assert driver.poll() is None
            time.sleep(0.05)
        driver.send_signal(signal.SIGKILL)
    db("DROP TRIGGER pause ON kb.chunks")  # waits for the transaction's end
    assert (versions(db), list(job.output.rglob("_SUCCESS"))) == (before, [])
    job.succeed(**EMBED)
    assert (stored(db), job.model.starts()) == (["kept", "new"], 2)


@pytest.mark.extended
def test_an_outage_is_waited_out_and_a_long_one_costs_no_answer(job, db, mocker):
    real, restarts = PartitionRows.record, []

    def crash_first(rows, commit):
        mocker.stopall()
        db.server.crash()
        for restart in restarts:
            restart.start()
        real(rows, commit)

    job.write(1)
    mocker.patch("airflow_provider_rayllm.io.storage.router._PAUSES", (0.05,))
    crash = mocker.patch.object(PartitionRows, "record", crash_first)
    try:
        assert "another try only commits them" in job.fail(**EMBED, timeouts={"storage": 0.1}).error
    finally:
        db.server.start()
    assert stored(db) == []
    restarts.append(threading.Timer(0.3, db.server.start))
    mocker.patch.object(PartitionRows, "record", crash)
    job.succeed(**EMBED)
    assert (stored(db), job.model.starts()) == (["question 0"], 1)


@pytest.mark.parametrize("rival", ["a newer input", "the old input", "another folder"])
def test_a_run_that_is_overtaken_in_its_commit(job, db, mocker, rival):
    if rival != "another folder":
        job.write(texts("old"))
        job.succeed(**EMBED)
    real, rivals = PartitionRows.record, []

    def overtaken(rows, commit):
        mocker.stopall()
        job.write(texts("old" if rival == "the old input" else "newer"))
        folder = job.folder / "other" if rival == "another folder" else job.output
        rivals.append(thread.submit(job.run, **EMBED, output_path=folder))
        while not (rivals[0].done() or db("SELECT 1 FROM pg_stat_activity WHERE wait_event_type = 'Lock'")):
            time.sleep(0.02)
        real(rows, commit)

    job.write(texts("first"))
    mocker.patch.object(PartitionRows, "record", overtaken)
    with ThreadPoolExecutor(1) as thread:
        outcome = job.run(**EMBED).state, rivals[0].result().state, stored(db)
    assert (
        outcome
        == {
            "a newer input": ("failed", "succeeded", ["newer"]),
            "the old input": ("failed", "succeeded", ["old"]),
            "another folder": ("succeeded", "failed", ["first"]),
        }[rival]
    )


def test_days_that_start_together_create_one_table(job, db):
    job.write(2)
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(lambda day: job.succeed(**EMBED, output_path=job.output / f"dt={day}"), "abc"))
    assert db("SELECT count(*), count(DISTINCT dt) FROM kb.chunks") == [(6, 3)]


def test_each_exploded_sample_is_a_row(job, db):
    job.write(1)
    for _ in range(2):
        job.succeed(output_table=TABLE, sampling_params={"n": 2, "temperature": 1}, explode=True)
    assert db("SELECT id, response_index FROM kb.chunks ORDER BY 2") == [(0, 0), (0, 1)]


def test_the_last_document_of_a_partition_leaves_no_row_and_may_come_back(job, db):
    def index(**changes):
        job.succeed(**EMBED, input_options={"format": "documents"}, input_column="text", **changes)
        return [text for (text,) in db("SELECT text FROM kb.chunks ORDER BY 1")]

    write(job.input / "team=a/1.md", "secret")
    write(job.input / "team=b/2.md", "stays")
    assert index() == ["secret", "stays"]
    (job.input / "team=a/1.md").unlink()
    assert index() == ["secret", "stays"]
    assert index(missing_input="drop") == index(missing_input="drop") == ["stays"]
    assert not list((job.output / "team=a").rglob("*.parquet"))
    write(job.input / "team=a/1.md", "secret")
    assert (index(missing_input="drop"), len(job.model.answered())) == (["secret", "stays"], 2)
    for path in job.input.rglob("*.md"):
        path.unlink()
    assert index(missing_input="drop") == index(missing_input="drop") == []
