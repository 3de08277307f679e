"""Folders and text files as other tools leave them."""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.feather
import pytest

from airflow_provider_rayllm.errors import ConfigError, InputError
from airflow_provider_rayllm.spec.inputs import InputOptions
from tests.support.inputs import compress, read, write

CASES = Path(__file__).parent / "cases"
ROW = '{"q": "a"}\n'
MANIFEST = json.dumps({"entries": [{"url": "s3://bucket/0000_part_00"}]}, indent=1)


def arrow_stream(*tables):
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, tables[0].schema) as writer:
        for table in tables:
            writer.write(table)
    return sink.getvalue().to_pybytes()


ARROW = arrow_stream(pa.table({"q": ["a"]}))
FOLDERS = {
    "Spark": {
        "part-00000-1f.c000": ROW,
        "part-00001-1f-c000.json.gz": compress(ROW.encode(), "gzip"),
        "part-00002-1f-c000.json": "",
        "_SUCCESS": "",
        "_committed_12": "{}",
    },
    "Hive": {"dt=1/000000_0": "q\x01n\na\x011\n", "dt=1/000000_0_copy_1": ROW, ".hive-staging/000000_0": ROW},
    "Redshift": {"dt=1/out.json0000_part_00": ROW, "dt=2/out.json000": ROW, "out.jsonmanifest": MANIFEST},
    "Athena": {
        "1.json": ROW,
        "2.json": ROW,
        "7c-manifest.csv": "s3://b/1.json\ns3://b/2.json\n",
        "7c.metadata": "x",
    },
    "BigQuery": {"1.json": ROW, "2.json": ROW, "schema.json": '[{"name": "q", "type": "STRING"}]'},
    "the hub": {
        "data/train.jsonl": ROW,
        "data/metadata.jsonl": ROW,
        "dataset_infos.json": "{}",
        "README.md": "x",
    },
    "save_to_disk": {
        "dataset_dict.json": '{"splits": ["train", "test"]}',
        "train/data-00000-of-00001.arrow": ARROW,
        "train/cache-0123456789abcdef.arrow": ARROW,
        "train/dataset_info.json": '{"features": {}}',
        "train/state.json": '{"_data_files": []}',
        "test/data-00000-of-00001.arrow": ARROW,
    },
    "rows under a description's name": {"manifest.json": ROW * 2},
    "a list under such a name": {"state.json": f"[{ROW}]", "city.json": f"[{ROW}]"},
}


@pytest.mark.parametrize("tool", FOLDERS)
def test_every_data_file_is_read_and_no_description(tmp_path, tool):
    for name, content in FOLDERS[tool].items():
        write(tmp_path / name, content)
    found = read(tmp_path, "q")
    assert (found.rows, found.errors) == ([{"q": "a"}] * 2, {})
    assert set(found.table.column_names) <= {"q", "n"}


def test_a_manifest_is_read_only_when_it_is_named():
    assert read(CASES / "with_sidecar").table.to_pydict() == {
        "id": [1, 2],
        "q": ["Where is my parcel?", "Can I pay later?"],
    }
    assert read(CASES / "with_sidecar/manifest.json").table.column_names == ["entries"]


def test_arrow_files_and_streams_keep_their_types(tmp_path):
    table = pa.table({"id": range(7), "tags": [["a"], None, [], ["b"], ["c"], ["d"], ["e"]]})
    write(tmp_path / "a.arrow", arrow_stream(table[:2], table[2:]))
    pyarrow.feather.write_feather(table, tmp_path / "b.feather", chunksize=4)
    assert read(tmp_path).table == pa.concat_tables([table, table])
    with pytest.raises(InputError, match="cut short"):
        read(write(tmp_path / "a.arrow", arrow_stream(table)[:-40]))


def test_each_line_of_a_text_file_is_a_prompt_once_that_is_said(job):
    lines = ['"Why, then; not?', "  [INST] {x}\tq\\", "question", "Ça va?"]
    write(job.input / "a.txt", "\ufeff" + "\r\n\r\n".join(lines))
    assert '{"format": "text"}' in job.fail().error
    job.succeed(input_options={"format": "text"}, rows_per_shard=3)
    assert [row["question"] for row in job.rows()] == lines
    assert read(job.input, "n", format="text", columns=["line"]).table.column_names == ["line"]


def test_files_of_one_line_are_not_taken_for_headers(job):
    write(job.input / "a.txt", "Where is it?")
    write(job.input / "b.txt", "When is it due?")
    assert '{"format": "text"}' in job.fail().error


def test_the_message_for_a_csv_without_a_header_names_the_option(job):
    write(job.input / "a.csv", "1,Where is it?\n2,When?\n")
    assert '{"columns": [' in job.fail().error
    job.succeed(input_options={"columns": ["id", "question"]})
    assert [(row["id"], row["response"]) for row in job.rows()] == [
        ("1", "echo: Where is it?"),
        ("2", "echo: When?"),
    ]


@pytest.mark.parametrize("delimiter", ",;\t|\x01")
def test_the_delimiter_is_found_without_a_header(tmp_path, delimiter):
    text = '\ufeff1_"a, b; c"\r\n\r\n2_d\r\n3_e_f\r\n'.replace("_", delimiter)
    found = read(write(tmp_path / "000000_0", text), columns=["id", "q"])
    assert found.good == [{"id": "1", "q": "a, b; c"}, {"id": "2", "q": "d"}]
    assert "line 4: the row has 3 cells, but columns" in found.errors[2]


def test_columns_with_a_title_and_spaces_after_the_delimiter(tmp_path):
    path = write(tmp_path / "a.csv", 'Tickets,\n1, "a, b"\n2, c\n')
    assert read(path, columns=["id", "q"], header_line=1).table["q"].to_pylist() == ["a, b", "c"]


@pytest.mark.parametrize(("text", "cause"), [("a,b|c\n", "more than one"), ("a,b,c\n", "no usual")])
def test_a_doubt_about_that_delimiter_is_refused(tmp_path, text, cause):
    with pytest.raises(InputError, match=f"{cause} delimiter.*set delimiter"):
        read(write(tmp_path / "a.csv", text), columns=["id", "q"])


def test_the_message_for_backslash_escapes_names_the_option(job):
    settings = {"input_path": CASES / "spark_quotes.csv", "input_column": "q"}
    assert 'input_options={"escape": "\\\\"}' in job.fail(**settings).error
    job.succeed(**settings, input_options={"escape": "\\"}, overwrite=True)
    assert [row["q"] for row in job.rows()] == [
        'The sign says "closed", so what now?',
        "Where is my parcel?",
        'Is "express" faster?',
    ]


@pytest.mark.parametrize(
    ("written", "cell"),
    [
        (r'"ends in \\"', "ends in \\"),
        (r"C:\temp", r"C:\temp"),
        ('""', ""),
        (r"a\|b", "a|b"),
        ("two\\\nlines", "two\nlines"),
        ("two\\\r\nlines", "two\r\nlines"),
    ],
)
def test_sparks_and_redshifts_escapes(tmp_path, written, cell):
    path = write(tmp_path / "0000_part_00", f"1|{written}\n2|{written}")
    found = read(path, rows_per_shard=1, columns=["id", "q"], escape="\\")
    assert found.good == [{"id": "1", "q": cell}, {"id": "2", "q": cell}]


@pytest.mark.parametrize(
    "options",
    [
        {"columns": ["a", "a"]},
        {"format": "text", "escape": "\\"},
        {"escape": '"'},
    ],
    ids=str,
)
def test_options_that_contradict_each_other_are_refused(options):
    with pytest.raises(ConfigError):
        InputOptions.parse(options)
