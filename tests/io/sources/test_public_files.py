"""Files that other projects wrote, with the rows that they expect."""

import csv
import json

import pyarrow.parquet as pq

from tests.support.inputs import read, scan


def test_csv_spectrum(shared_data):
    paths = sorted(shared_data.glob("csv-spectrum/csvs/*.csv"))
    assert paths
    for path in paths:
        expected = shared_data / f"csv-spectrum/json/{path.stem}.json"
        assert (
            read(path).table.to_pylist()
            == read(expected).table.to_pylist()
            == json.loads(expected.read_text())
        )


def test_parquet_testing(shared_data):
    paths = sorted(shared_data.glob("parquet-testing/*.parquet"))
    assert paths
    for path in paths:
        table, expected = read(path, rows_per_shard=7).table, pq.read_table(path)
        assert table.schema.types == expected.schema.types
        assert repr(table.to_pylist()) == repr(expected.to_pylist())  # NaN is not equal to itself


def test_the_csv_twin_of_a_parquet_file(shared_data):
    path = shared_data / "parquet-testing/delta_encoding_optional_column_expect.csv"
    _, *expected = csv.reader(path.read_text().splitlines())
    assert [list(row.values()) for row in read(path, rows_per_shard=50).table.to_pylist()] == expected


def test_gsm8k(shared_data):
    expected = map(json.loads, (shared_data / "gsm8k/test.jsonl").read_bytes().splitlines())
    assert read(shared_data / "gsm8k", rows_per_shard=500).table.to_pylist() == list(expected)


def test_the_example_of_an_openai_batch(shared_data):
    path = shared_data / "openai_batch/openai_example_batch.jsonl"
    assert scan(path).dialect["openai_batch"]
    rows = read(path, "custom_id", "method", "url", "body").rows
    assert rows == [json.loads(line) for line in path.read_bytes().splitlines()]
