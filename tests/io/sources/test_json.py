import json

import pyarrow as pa
import pytest

from airflow_provider_rayllm.errors import InputError
from tests.support.inputs import compress, read, scan, write

ROWS = [
    {"id": index, "prompt": text} for index, text in enumerate(["caf\xe9", 'a "]}," \\', "two\nlines", "NA"])
]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
FORMS = {
    "lines": "\n".join(LINES),
    "blank lines": "\n \n" + "\r\n\r\n".join(LINES) + "\n\x1a",
    "cr": "\r".join(LINES),
    "joined files with marks": "".join(f"\ufeff{line}\n" for line in LINES),
    "utf-16": "\r\n".join(LINES).encode("utf-16"),
    "windows-1252": "\n".join(LINES).encode("cp1252"),
    "array": json.dumps(ROWS),
    "indented array": "\ufeff" + json.dumps(ROWS, indent=2),
    "array with a record on each line": "[" + ",\n".join(LINES) + ",\n]\n",
    "indented objects": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "lines that end in commas": ",\n".join(LINES),
    "objects on one line": "".join(LINES),
    "gzip in two members": compress(f"{LINES[0]}\n".encode(), "gzip")
    + compress("\n".join(LINES[1:]).encode(), "gzip"),
    "zstd array": compress(json.dumps(ROWS).encode(), "zstd"),
}


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "000000_0"])
@pytest.mark.parametrize("form", FORMS)
def test_each_layout_is_read_under_any_name(tmp_path, form, name):
    result = read(write(tmp_path / name, FORMS[form]))
    assert (result.table.to_pylist(), result.errors) == (ROWS, {})


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (b'{"prompt": nope}', "not valid JSON"),
        (b'["a"]', "is an array"),
        (b'"a, b"', "is a string"),
        (b"null", "is null"),
        (b'{"prompt": "a", "prompt": "b"}', "'prompt' appears twice"),
        (b'{"prompt": "cut \\ud83d"}', "half of a surrogate pair"),
        (b'{"prompt": "\xff\x81"}', "not valid utf-8"),
        (b'{"prompt": ' + b"9" * 5000 + b"}", "too many digits"),
        (b'{"prompt": ' + b"[" * 101 + b"]" * 101 + b"}", "100 levels"),
        (b'{"prompt": ' + b"[" * 5000 + b"]" * 5000 + b"}", "100 levels"),
    ],
    ids=lambda value: str(value)[:30],
)
@pytest.mark.parametrize("layout", [b"%s\n\n%s\n%s", b"[%s,\n\n%s,\n%s]"])
def test_a_malformed_record_is_one_error_row_with_its_line(tmp_path, record, cause, layout):
    content = layout % (b'{"prompt": "\\ud83d\\ude00"}', record, b'{"prompt": "c"}')
    result = read(write(tmp_path / "a.json", content), "prompt", rows_per_shard=1, encoding="utf-8")
    assert result.table["prompt"].to_pylist() == ["\U0001f600", None, "c"]
    assert list(result.errors) == [1]
    assert result.errors[1].startswith(f"{tmp_path}/a.json, line 3: ")
    assert cause in result.errors[1]


@pytest.mark.parametrize("broken", ['{"prompt": "cut', "{", "[1, 2]", "garbage"])
def test_a_broken_first_or_last_line_is_an_error_row(tmp_path, broken):
    result = read(write(tmp_path / "a.jsonl", "\n".join([broken, *LINES, broken])))
    assert (result.good, list(result.errors)) == (ROWS, [0, 5])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[\n{"a": 1},\n{"a": 2}', "line 3: the array is not closed"),
        ('[\n{"a": 1},\n{"a": 2', "line 3: the record that starts here is not closed"),
        ('[\n{"a": "1},\n{"a": "2"}]', "line 2: a string is not closed"),
        ('[\n{"a": 1}]\nmore', "line 3: text follows"),
        ('["a", "b"]', "No record of the input can be read.*line 1: the record is a string"),
        ('{"prompt": {"0": "a", "1": "b"}}', 'orient="records"'),
    ],
)
def test_a_file_whose_records_cannot_be_told_apart_is_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(write(tmp_path / "a.json", text))


@pytest.mark.parametrize(
    ("values", "expected_type", "stored"),
    [
        (["1", "2.5", "null"], pa.float64(), [1.0, 2.5, None]),
        (['"ok"', "42", "true", '{"a": [1]}'], pa.string(), ["ok", "42", "true", '{"a": [1]}']),
        (["1", "true"], pa.string(), ["1", "true"]),
        (["9007199254740993", "1"], pa.int64(), [9007199254740993, 1]),
        (["9007199254740993", "0.5"], pa.string(), ["9007199254740993", "0.5"]),
        (["[9007199254740993]", "[0.5]"], pa.list_(pa.string()), [["9007199254740993"], ["0.5"]]),
        (["18446744073709551617", "1"], pa.string(), ["18446744073709551617", "1"]),
        (['"a"', "NaN"], pa.string(), ["a", None]),
        (["1", "-Infinity"], pa.float64(), [1.0, float("-inf")]),
        (["null", "null"], pa.string(), [None, None]),
        (["{}", "{}"], pa.string(), ["{}", "{}"]),
        (["[]", "[1]", "[0.5]"], pa.list_(pa.float64()), [[], [1.0], [0.5]]),
        (
            ["{}", '{"a": 1}', '{"a": "x", "b": {}}'],
            pa.struct({"a": pa.string(), "b": pa.string()}),
            [{"a": None, "b": None}, {"a": "1", "b": None}, {"a": "x", "b": "{}"}],
        ),
    ],
)
@pytest.mark.parametrize("one_file", [True, False])
def test_types_that_disagree_widen_without_changing_a_value(
    tmp_path, values, expected_type, stored, one_file
):
    for index, value in enumerate(values):
        with open(tmp_path / f"{0 if one_file else index}.jsonl", "a") as file:
            file.write(f'{{"value": {value}}}\n')
    column = read(tmp_path).table["value"]
    assert (column.type, column.to_pylist()) == (expected_type, stored)


def test_prompts_see_values_as_the_file_had_them(tmp_path):
    path = write(tmp_path / "a.jsonl", '{"p": "ok"}\n{"p": 42}\n{"late": 1}\n{"p": {"a": 1}}')
    result = read(path, "p")
    assert [row["p"] for row in result.rows] == ["ok", 42, None, {"a": 1}]
    assert result.table["late"].to_pylist() == [None, None, 1, None]


def test_an_object_that_uses_keys_as_data_stays_json_text(tmp_path):
    rows = [{"counts": {f"word{index}": 1}} for index in range(300)]
    table = read(write(tmp_path / "a.json", json.dumps(rows)), rows_per_shard=300).table
    assert [json.loads(text) for text in table["counts"].to_pylist()] == [row["counts"] for row in rows]


def test_an_openai_batch_keeps_each_body_whole(tmp_path):
    bodies = [{"messages": [{"role": "user", "content": "a"}], "n": 2}, {"prompt": "b", "temperature": 0.5}]
    lines = (json.dumps({"custom_id": str(index), "body": body}) for index, body in enumerate(bodies))
    path = write(tmp_path / "a.jsonl", "\n".join(lines))
    result = read(path, "body")
    assert scan(path).dialect["openai_batch"]
    assert [row["body"] for row in result.rows] == bodies
    assert [json.loads(text) for text in result.table["body"].to_pylist()] == bodies
