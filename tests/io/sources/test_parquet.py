import datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from airflow_provider_rayllm.errors import InputError
from airflow_provider_rayllm.io.sources.files import limits
from tests.support.inputs import read, scan, source, write

DICTIONARY = pa.dictionary(pa.int32(), pa.string())


def test_nested_decimal_timestamp_and_dictionary_columns_come_out_as_they_went_in(tmp_path):
    columns = {
        "price": pa.array([Decimal("1.10"), None], pa.decimal128(9, 2)),
        "at": pa.array([1, None], pa.timestamp("ns", "Europe/Paris")),
        "kind": pa.array(["a", "b"], DICTIONARY),
        "settings": pa.array([[("top_p", 0.5)], None], pa.map_(pa.string(), pa.float64())),
        "turns": pa.array([[{"role": "user", "at": datetime.date(2026, 1, 1)}], []]),
        "vector": pa.array([[1, 2], [3, 4]], pa.list_(pa.int8(), 2)),
        "big": pa.array([2**64 - 1, 0], pa.uint64()),
        "blob": pa.array([b"\xff", b""]),
    }
    for name in ("a.parquet", "000001_0"):
        pq.write_table(pa.concat_tables([pa.table(columns)] * 4), tmp_path / name, row_group_size=5)
    result = read(tmp_path, "settings", "kind")
    assert result.table.schema == pq.read_schema(tmp_path / "a.parquet")
    assert result.table.to_pylist() == pa.table(columns).to_pylist() * 8
    assert result.rows[:2] == [{"settings": {"top_p": 0.5}, "kind": "a"}, {"settings": None, "kind": "b"}]


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (pa.array([1], pa.int8()), pa.array([300]), pa.array([1, 300])),
        (pa.array([1]), pa.array([0.5], pa.float32()), pa.array([1.0, 0.5])),
        (pa.array([2**60 + 1]), pa.array([0.5]), pa.array([str(2**60 + 1), "0.5"])),
        (pa.array([2**64 - 1], pa.uint64()), pa.array([-1]), pa.array([str(2**64 - 1), "-1"])),
        (pa.array([None]), pa.array([True]), pa.array([None, True])),
        (pa.array(["a"], DICTIONARY), pa.array(["b"], pa.large_string()), pa.array(["a", "b"])),
        (
            pa.array([Decimal("1.5")]),
            pa.array([Decimal("10.25")]),
            pa.array([Decimal("1.50"), Decimal("10.25")]),
        ),
        (pa.array([Decimal("0.1")]), pa.array([0.5]), pa.array(["0.1", "0.5"])),
        (pa.array([datetime.date(2026, 1, 2)]), pa.array(["soon"]), pa.array(["2026-01-02", "soon"])),
        (
            pa.array([1], pa.timestamp("ms")),
            pa.array([1], pa.timestamp("us")),
            pa.array([1000, 1], "timestamp[us]"),
        ),
        (
            pa.array([[{"a": 1}], None, [None]]),
            pa.array([[{"a": "x", "b": 2}]]),
            pa.array([[{"a": "1", "b": None}], None, [None], [{"a": "x", "b": 2}]]),
        ),
    ],
    ids=lambda array: str(array.type),
)
def test_files_whose_types_disagree_share_one_schema(tmp_path, first, second, expected):
    pq.write_table(pa.table({"value": first}), tmp_path / "1.parquet")
    pq.write_table(pa.table({"value": second}), tmp_path / "2.parquet")
    assert read(tmp_path).table["value"].combine_chunks() == expected


def test_formats_mix_in_one_folder(tmp_path):
    pq.write_table(
        pa.table({"id": pa.array([1], pa.int32()), "kind": pa.array(["a"], DICTIONARY)}), tmp_path / "1.pq"
    )
    write(tmp_path / "2.jsonl", '{"id": 2, "kind": "b"}')
    write(tmp_path / "3.csv", "kind,note\nc,hi\n")
    assert read(tmp_path).table.to_pydict() == {
        "id": [1, 2, None],
        "kind": ["a", "b", "c"],
        "note": [None, None, "hi"],
    }


def test_a_late_file_fits_the_schema_or_is_refused_by_name(tmp_path):
    base = pa.schema(
        {"id": pa.int64(), "score": pa.float64(), "kind": DICTIONARY, "meta": pa.struct({"a": pa.string()})}
    )
    late = read(write(tmp_path / "late.jsonl", '{"score": 1, "kind": 7, "meta": {"a": [1]}}'), base=base)
    source().check_fits("late.jsonl", scan(tmp_path / "late.jsonl"), base)
    assert late.table.schema == base
    assert late.good == [{"id": None, "score": 1.0, "kind": "7", "meta": {"a": "[1]"}}]
    for record, cause in {
        '{"id": 0.5}': "'id' is double, but the output has int64",
        '{"score": 9007199254740993}': "'score' is int64",
        '{"meta": {"b": 1}}': "'meta' is struct",
        '{"extra": 1}': "the column 'extra', which the output lacks",
    }.items():
        with pytest.raises(InputError, match=rf"late\.jsonl does not fit .*{cause}"):
            source().check_fits("late.jsonl", scan(write(tmp_path / "late.jsonl", record)), base)


def test_a_new_partition_keeps_the_schema_of_the_others_as_far_as_it_can(tmp_path):
    base = pa.schema({"id": pa.int64(), "score": pa.float64(), "note": pa.string()})
    result = read(write(tmp_path / "a.jsonl", '{"extra": true, "Score": 1, "id": 0.5}'), base=base)
    assert result.table.schema == base.set(0, pa.field("id", pa.float64())).append(
        pa.field("extra", pa.bool_())
    )
    assert result.good == [{"id": 0.5, "score": 1.0, "note": None, "extra": True}]


def test_a_string_that_is_not_utf8_is_one_error_row(tmp_path):
    pq.write_table(
        pa.table({"prompt": pa.array([b"a", b"\xff", b"c"]).view(pa.string())}), tmp_path / "a.parquet"
    )
    result = read(tmp_path, "prompt")
    assert [row["prompt"] for row in result.rows] == ["a", None, "c"]
    assert "a.parquet, row 2" in result.errors[1]


def test_a_damaged_file_or_a_repeated_column_is_refused_by_name(tmp_path):
    path = tmp_path / "a.parquet"
    pq.write_table(pa.Table.from_arrays([pa.array([1])] * 2, ["id", "id"]), path)
    with pytest.raises(InputError, match=r"a\.parquet has 2 columns named 'id'"):
        read(path)
    with pytest.raises(InputError, match=r"a\.parquet cannot be read as Parquet"):
        read(write(path, path.read_bytes()[:-10]))


@pytest.mark.parametrize("wrap", [lambda at: at, lambda at: {"times": [at]}], ids=["flat", "nested"])
def test_a_far_timestamp_from_spark_does_not_wrap_round(tmp_path, wrap):
    values = [wrap(datetime.datetime(2026, 1, 1)), None, wrap(datetime.datetime(9999, 12, 31))]
    pq.write_table(pa.table({"until": values}), tmp_path / "a.parquet", use_deprecated_int96_timestamps=True)
    assert read(tmp_path).table["until"].to_pylist() == values


@pytest.mark.parametrize(
    "column",
    [
        pa.array([[("key", "value")], None], pa.map_(pa.string(), pa.string())),
        pa.array([{"a.b": ["x", None], "c": b"\xff"}, None]),
        pa.array(["a", None], pa.large_string()),
        pa.array(["a", None], DICTIONARY),
        pa.array([None, None], pa.string()),
        pa.array([["a"], ["b"]], pa.list_(pa.string(), 1)),
    ],
    ids=lambda array: str(array.type),
)
@pytest.mark.parametrize("slice_bytes", [1, 100])
def test_text_of_any_nesting_can_be_measured(tmp_path, monkeypatch, column, slice_bytes):
    monkeypatch.setattr(limits, "SLICE_BYTES", slice_bytes)
    table = pa.concat_tables([pa.table({"a.b": column})] * 3)
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=4)
    assert read(tmp_path).table.to_pylist() == table.to_pylist()
