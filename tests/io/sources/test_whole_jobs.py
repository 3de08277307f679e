"""From the user's files, through a job, to the readers that users have."""

import datetime
import json
from decimal import Decimal

import duckdb
import pandas as pd
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest

from airflow_provider_rayllm.io.storage.router import Storage
from tests.support.fake_engine import FakeModel
from tests.support.inputs import compress, write
from tests.support.jobs import retry_job, run_job, write_jsonl

pytestmark = pytest.mark.slow


@pytest.fixture
def run(tmp_path):
    model = FakeModel(tmp_path / "model")

    def run(source=tmp_path / "in", target=tmp_path / "out", state="succeeded", **settings):
        settings = {"input_column": "prompt", "max_failed_rows": 1.0, **settings}
        summary = run_job(model=model.path, input_path=str(source), output_path=str(target), **settings)
        assert summary.state == state, summary.error
        return summary

    return run


def as_every_reader_sees_it(folder, *columns):
    """The rows in these columns, once pyarrow, pandas and DuckDB have each read all columns and agree."""
    tables = [
        pq.read_table(folder),
        pyarrow.dataset.dataset(folder, partitioning="hive").to_table(),
        pa.table(duckdb.sql(f"select * from '{folder}/**/*.parquet'")),
        pa.Table.from_pandas(pd.read_parquet(folder)[list(columns)]),
    ]
    seen = [
        sorted(tuple(str(row[name]) for name in columns) for row in table.to_pylist()) for table in tables
    ]
    assert all(rows == seen[0] for rows in seen), seen
    return seen[0]


def test_drifting_fields_give_one_dataset(tmp_path, run):
    write_jsonl(
        tmp_path / "in/dt=2026-12-01/a.jsonl", [{"prompt": "a", "score": 1, "meta": {}, "void": None}]
    )
    write_jsonl(tmp_path / "in/dt=2026-12-02/a.jsonl", [{"prompt": "b", "score": 0.5, "meta": {"tags": []}}])
    write(tmp_path / "in/dt=2026-12-03/a.csv", "Prompt ;late\nc;007\n")
    strict = pa.struct([pa.field("x", pa.int8(), nullable=False)])
    pq.write_table(
        pa.table({"prompt": ["d"], "point": pa.array([{"x": 1}], strict)}),
        tmp_path / "in/dt=2026-12-03/b.parquet",
    )
    run()
    assert len({pq.read_schema(path) for path in (tmp_path / "out").rglob("*.parquet")}) == 1
    assert as_every_reader_sees_it(tmp_path / "out", "response", "dt", "score", "late", "void") == [
        ("echo: a", "2026-12-01", "1.0", "None", "None"),
        ("echo: b", "2026-12-02", "0.5", "None", "None"),
        ("echo: c", "2026-12-03", "None", "007", "None"),
        ("echo: d", "2026-12-03", "None", "None", "None"),
    ]


def test_files_that_hold_their_partition_column_give_one_dataset(tmp_path, run):
    for day in (1, 2):
        path = write(tmp_path / f"in/dt=2026-12-0{day}/a.parquet", "")
        pq.write_table(pa.table({"dt": [datetime.date(2026, 12, day)], "prompt": ["a"]}), path)
    run(tmp_path / "in/dt=2026-12-01", tmp_path / "out/dt=2026-12-01", template="{dt} {input}")
    assert run(template="{dt} {input}").rows_resumed == 1
    assert as_every_reader_sees_it(tmp_path / "out", "dt", "response") == [
        ("2026-12-01", "echo: 2026-12-01 a"),
        ("2026-12-02", "echo: 2026-12-02 a"),
    ]


def test_a_partition_value_that_the_output_path_lacks_becomes_a_column(tmp_path, run):
    write(tmp_path / "in/lang=de/a.csv", "prompt\na\n")
    run(tmp_path / "in/lang=de")
    assert as_every_reader_sees_it(tmp_path / "out", "lang", "response") == [("de", "echo: a")]


def test_a_column_that_disagrees_with_its_folder_is_not_dropped(tmp_path, run):
    write(tmp_path / "in/lang=de/a.csv", "prompt,lang\na,de\nb,fr\n")
    assert "a.csv has 'fr' in the column 'lang', but its folder says 'de'" in run(state="failed").error


def test_odd_partition_values_stay_inside_the_output(tmp_path, run):
    for folder in ("k=..%2F..%2Fup", "k=..", "k=50%25 off"):
        write(tmp_path / "in" / folder / "a.csv", "prompt\na\n")
    run(template="{k} {input}")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "model", "out"]
    assert as_every_reader_sees_it(tmp_path / "out", "k", "response") == [
        (value, f"echo: {value} a") for value in ("..", "../../up", "50% off")
    ]


def test_parquet_columns_reach_the_output_unchanged(tmp_path, run):
    def part(first):
        kinds = pa.array([f"kind {first + index}" for index in range(100)]).dictionary_encode()
        return pa.table(
            {
                "prompt": kinds.cast(pa.dictionary(pa.int8(), pa.string())),
                "price": [Decimal("1.10")] * 100,
                "at": pa.array(range(100), pa.timestamp("ns", "Asia/Tokyo")),
                "tags": pa.array([[("a", [1, None])]] * 100, pa.map_(pa.string(), pa.list_(pa.int8()))),
            }
        )

    path = write(tmp_path / "in/a.parquet", "")
    pq.write_table(pa.concat_tables([part(0), part(100)]), path, row_group_size=100)
    run(rows_per_shard=150)
    given = pq.read_table(path)
    written = pq.read_table(tmp_path / "out").select(given.column_names)
    assert (written.schema, written.to_pylist()) == (given.schema, given.to_pylist())


@pytest.mark.parametrize("output_format", ["parquet", "jsonl"])
def test_a_malformed_record_is_one_error_row(tmp_path, run, output_format):
    path = write(tmp_path / "in/a.jsonl", '{"prompt": "a"}\n{"prompt": "cut\n\n{"prompt": "{b} %s"}\n')
    write(tmp_path / "in/b.jsonl", "nothing readable")
    assert run(output_format=output_format).rows_failed == 2
    query = f"select response, response_error from '{tmp_path}/out/**/*.{output_format}'"
    responses, errors = zip(*duckdb.sql(query).fetchall(), strict=True)
    assert responses == ("echo: a", None, "echo: {b} %s", None)
    assert errors[1].startswith(f"{path}, line 2: not valid JSON")


def test_embeddings_with_an_error_row_are_readable(tmp_path, run):
    write_jsonl(tmp_path / "in/a.jsonl", [{"id": 1, "prompt": "a"}, {"id": 2}, {"id": 3}])
    run(task="embed", rows_per_shard=2)
    assert as_every_reader_sees_it(tmp_path / "out", "id") == [("1",), ("2",), ("3",)]
    vectors = pq.read_table(tmp_path / "out")["response"]
    assert (vectors.type.list_size, vectors.is_null().to_pylist()) == (3, [False, True, True])
    assert retry_job(tmp_path / "out", retry_failed_rows=True).rows_total == 3


def test_an_openai_batch_goes_in_and_comes_out(tmp_path, run):
    chat = {"messages": [{"role": "user", "content": "a"}], "n": 2, "logprobs": True, "top_logprobs": 1}
    requests = [
        {"custom_id": "chat", "method": "POST", "url": "/v1/chat/completions", "body": chat},
        {"custom_id": "text", "method": "POST", "url": "/v1/completions", "body": {"prompt": "b"}},
        {"custom_id": "bad", "method": "POST", "url": "/v1/chat/completions", "body": {"messages": [{}]}},
    ]
    write_jsonl(tmp_path / "in/batch.jsonl", requests)
    run(input_column="body", output_format="openai")
    (path,) = (tmp_path / "out").rglob("*.jsonl")
    data = path.read_bytes()
    results = {result["custom_id"]: result for result in map(json.loads, data.splitlines())}
    assert list(results) == ["chat", "text", "bad"]
    first, _ = results["chat"]["response"]["body"]["choices"]
    assert first["message"]["content"].startswith("echo: a")
    assert first["logprobs"]["content"][0]["top_logprobs"]
    assert results["text"]["response"]["body"]["choices"][0]["text"] == "echo: b"
    assert "no role" in results["bad"]["error"]["message"]

    retry_job(tmp_path / "out", retry_failed_rows=True)
    assert [path.read_bytes() for path in (tmp_path / "out").rglob("*.jsonl")] == [data]


def test_each_format_is_read_from_s3(run, moto_s3):
    parquet = pa.BufferOutputStream()
    pq.write_table(pa.table({"prompt": ["a0", "a1", "a2"]}), parquet)
    files = {
        "a.parquet": parquet.getvalue().to_pybytes(),
        "b.csv": "prompt\nb0\nb1\nb2\n".encode("utf-16"),
        "c.jsonl.gz": compress(b'{"prompt": "c0"}\n{"prompt": "c1"}\n{"prompt": "c2"}', "gzip"),
        "d.json": b'[{"prompt": "d0"}, {"prompt": "d1"}, {"prompt": "d2"}]',
    }
    storage = Storage(moto_s3.access)
    for name, data in files.items():
        storage.write(f"{moto_s3.url}/in/k=a b/{name}", data)
    run(
        f"{moto_s3.url}/in/*/*",
        f"{moto_s3.url}/out",
        access=moto_s3.access,
        output_format="jsonl",
        rows_per_shard=2,
    )
    parts = storage.list_folder(f"{moto_s3.url}/out/k=a b").files
    lines = b"".join(
        storage.read(part.path)[0] for part in parts if part.path.endswith(".jsonl")
    ).splitlines()
    assert [json.loads(line)["response"] for line in lines] == [
        f"echo: {x}{n}" for x in "abcd" for n in range(3)
    ]
