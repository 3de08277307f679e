import csv
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from airflow_provider_rayllm.errors import InputError
from airflow_provider_rayllm.io.sinks import SINKS
from airflow_provider_rayllm.io.sinks.contract import MadeBy
from airflow_provider_rayllm.io.sources.files import stream
from tests.support.inputs import compress, read, write

TRICKY = st.sampled_from(
    [*'",;|\t\r\n\\{}[]# \0\ufeff\u2028\x85', '""', "NA", "prompt", "sep=;", "\U0001f600"]
)
TEXT = st.lists(TRICKY | st.text(st.characters(codec="utf-8"), max_size=4), max_size=6).map("".join)
TEXTS = st.lists(TEXT, min_size=1, max_size=6)
ENCODINGS = st.sampled_from(["utf-8", "utf-8-sig", "utf-16"])
CODECS = st.sampled_from([None, "gzip", "zstd"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**65), 2**65) | st.floats(allow_nan=False) | st.text("ab"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("xyz"), inner, max_size=3),
    max_leaves=5,
)


def seeded(test):
    checks = list(HealthCheck)
    return seed(2026)(
        settings(max_examples=60, deadline=None, database=None, suppress_health_check=checks)(test)
    )


@pytest.fixture(autouse=True)
def chunks_that_end_anywhere(monkeypatch):
    monkeypatch.setattr(stream, "CHUNK_BYTES", 7)


def saved_and_read(path, text, encoding, codec):
    write(path, compress(text.encode(encoding), codec) if codec else text.encode(encoding))
    return read(path, "prompt")


@pytest.mark.slow
@seeded
@given(
    TEXTS, st.sampled_from(",;\t|"), st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]), ENCODINGS, CODECS
)
def test_any_text_survives_csv(tmp_path, texts, delimiter, quoting, encoding, codec):
    rows = [{"prompt": text, "id": str(index), "note": text[::-1]} for index, text in enumerate(texts)]
    saved = io.StringIO()
    writer = csv.DictWriter(saved, list(rows[0]), delimiter=delimiter, quoting=quoting)
    writer.writeheader()
    writer.writerows(rows)
    assert saved_and_read(tmp_path / "a.csv", saved.getvalue(), encoding, codec).table.to_pylist() == rows


@pytest.mark.slow
@seeded
@given(TEXTS, st.sampled_from(["\n", "\r\n", "\r", None]), st.booleans(), ENCODINGS, CODECS)
def test_any_text_survives_json(tmp_path, texts, line_end, escaped, encoding, codec):
    rows = [{"prompt": text} for text in texts]
    lines = [json.dumps(row, ensure_ascii=escaped) for row in rows]
    text = line_end.join(lines) if line_end else f"[{', '.join(lines)}]"
    assert saved_and_read(tmp_path / "a.json", text, encoding, codec).rows == rows


@seeded
@given(TEXTS, st.sampled_from(["parquet", "jsonl"]))
def test_any_text_survives_output_and_is_input_again(tmp_path, texts, output_format):
    inputs, answers = pa.table({"prompt": texts}), pa.table({"response": texts})
    data = SINKS[output_format].encode(inputs, answers, MadeBy("m"))
    result = read(write(tmp_path / f"a.{output_format}", data))
    assert result.table.to_pydict() == {"prompt": texts, "response": texts}


def holds_the_same(stored, value):
    if isinstance(stored, str) and not isinstance(value, str):
        return json.loads(stored) == value
    if isinstance(value, dict):
        return value.keys() <= stored.keys() and all(
            holds_the_same(stored[key], value.get(key)) for key in stored
        )
    if isinstance(value, list):
        return len(stored) == len(value) and all(map(holds_the_same, stored, value))
    return stored == value and isinstance(stored, bool) == isinstance(value, bool)


@pytest.mark.slow
@seeded
@given(st.lists(st.lists(VALUES, min_size=1, max_size=3), min_size=1, max_size=3))
def test_any_mix_of_json_values_reaches_parquet_unchanged(tmp_path_factory, files):
    folder = tmp_path_factory.mktemp("mix")
    for index, values in enumerate(files):
        write(folder / f"{index}.jsonl", "\n".join(json.dumps({"id": 0, "value": value}) for value in values))
    table = read(folder).table
    assert read(folder, base=table.schema).table == table
    pq.write_table(table, folder / "_out.parquet")
    stored = pq.read_table(folder / "_out.parquet")["value"].to_pylist()
    assert holds_the_same(stored, [value for values in files for value in values])


@seeded
@given(
    st.lists(st.sampled_from([*'"",,\n\n\ra[]{}: ', "1,2\n", '{"a":1}']), max_size=25),
    st.sampled_from(["csv", "json"]),
)
def test_a_damaged_file_reads_the_same_in_any_slices_or_is_refused(tmp_path, pieces, extension):
    path = write(tmp_path / f"a.{extension}", ("a,b\n" if extension == "csv" else " ") + "".join(pieces))
    try:
        whole = read(path, "a", rows_per_shard=100)
    except InputError as error:
        refusal = str(error)
    else:
        assert read(path, "a", rows_per_shard=1) == whole
        return
    assert f"{path}, line " in refusal
