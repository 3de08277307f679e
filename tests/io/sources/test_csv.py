import csv
import io

import pytest

from airflow_provider_rayllm.errors import ConfigError, InputError
from airflow_provider_rayllm.io.columns import match_columns
from tests.support.inputs import compress, read, write

ROWS = [
    {"id": "007", "prompt": "NA"},
    {"id": "1e5", "prompt": 'Say "caf\xe9"; twice, or\tmore'},
    {"id": "", "prompt": "two\nlines \u2013 {x} 100%"},
    {"id": "4", "prompt": " null "},
]


def saved(delimiter=",", end="\n", quoting=csv.QUOTE_MINIMAL):
    text = io.StringIO()
    writer = csv.DictWriter(
        text, ["id", "prompt"], delimiter=delimiter, lineterminator="\r\n", quoting=quoting
    )
    writer.writeheader()
    writer.writerows(ROWS)
    return text.getvalue().replace("\r\n", end)


FORMS = {
    "plain": saved(),
    "a padded title that is the column's name": "Prompt,\n,\n" + saved(),
    "bom": saved().encode("utf-8-sig"),
    "utf-16": saved("\t", "\r\n").encode("utf-16"),
    "utf-16 without a mark": saved().encode("utf-16-be"),
    "utf-32": saved().encode("utf-32"),
    "windows-1252": saved(";", "\r\n").encode("cp1252"),
    "cr": saved(end="\r"),
    "cr cr lf": saved(end="\r\r\n"),
    "pipes": saved("|"),
    "all quoted": saved(quoting=csv.QUOTE_ALL),
    "no last line end": saved()[:-1],
    "ctrl-z": saved() + "\x1a",
    "empty rows": "\n" + saved(end="\n\n,\n  \n"),
    "title": "Support tickets\n" + saved(),
    "padded title": "Support tickets;\n;\n" + saved(";"),
    "title with a comma": "Tickets, December\n\n" + saved(),
    "title with a comma and no gap": "Tickets, December\n" + saved(),
    "title wider than the table": "Tickets,2026,final\n" + saved(),
    "comments": "# exported, by a script\n# version 2\n" + saved(),
    "excel's sep line": "sep=;\n" + saved(";"),
    "trailing delimiters": saved(end=",,\n"),
    "spaces in the header": saved().replace("id,prompt", " id , prompt "),
    "gzip": compress(saved().encode(), "gzip"),
    "zstd utf-16": compress(saved().encode("utf-16"), "zstd"),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, form):
    result = read(write(tmp_path / "a.csv", FORMS[form]), "prompt")
    assert (result.table.to_pylist(), result.errors) == (ROWS, {})


@pytest.mark.parametrize("form", ["plain", "pipes", "title", "padded title", "windows-1252", "empty rows"])
def test_the_header_is_found_without_a_hint(tmp_path, form):
    assert read(write(tmp_path / "a.csv", FORMS[form])).table.to_pylist() == ROWS


def test_columns_match_whatever_their_case_and_spaces(tmp_path):
    write(tmp_path / "a.csv", "ID, User  Prompt \n1,a\n")
    write(tmp_path / "b.csv", "user prompt,id\nb,2\n")
    result = read(tmp_path, "user prompt")
    assert result.rows == [{"user prompt": "a"}, {"user prompt": "b"}]
    assert result.table.to_pydict() == {"ID": ["1", "2"], "User  Prompt": ["a", "b"]}


def test_a_missing_or_ambiguous_column_is_named():
    assert match_columns(["text", "ID"], ["Text", "text", "id"]) == {"text": "text", "ID": "id"}
    with pytest.raises(ConfigError, match=r"no column 'promt'. Did you mean 'prompt'.*id, prompt"):
        match_columns(["promt"], ["id", "prompt"])
    with pytest.raises(ConfigError, match="could be 'Text' or 'TEXT'"):
        match_columns(["text"], ["Text", "TEXT"])


@pytest.mark.parametrize("wanted", [(), ("prompt",)])
def test_in_a_file_of_one_column_commas_are_text(tmp_path, wanted):
    path = write(tmp_path / "a.csv", 'prompt\nHi, you.\nOne; two, three\n""\n\n"a ""b"""\n')
    assert read(path, *wanted).table["prompt"].to_pylist() == ["Hi, you.", "One; two, three", "", 'a "b"']


@pytest.mark.parametrize(
    "title", ["Tickets\n", "# Exported: today\n# By: a script\n", "Tickets, December\n\n"]
)
def test_a_file_of_one_column_may_have_a_title(tmp_path, title):
    path = write(tmp_path / "a.csv", f"{title}Prompt\nHello\nOne, two\nBye\n")
    assert read(path, "prompt").table.to_pydict() == {"Prompt": ["Hello", "One, two", "Bye"]}


def test_a_line_of_a_cell_is_not_taken_for_the_header(tmp_path):
    result = read(write(tmp_path / "a.csv", 'id,body\n1,"a\n\ntext\nb"\n2,c\n'), "text")
    assert result.table.column_names == ["id", "body"]


def test_a_cell_that_holds_the_column_name_is_not_taken_for_the_header(tmp_path):
    result = read(write(tmp_path / "a.csv", "kind,body\nimage,a\ntext,b\nimage,c\n"), "text")
    assert result.table.to_pydict() == {"kind": ["image", "text", "image"], "body": ["a", "b", "c"]}


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        ("id,text\n1,hello\n2,world\n\n3,question\n4,foo\n5,bar\n", ["id", "text"]),
        ("name,text\n\nann,question\nbob,foo\n", ["name", "text"]),
        ("id,text\n1,hello\n3,question,extra\n4,foo\n5,bar\n", ["id", "text"]),
        ("id,text\n1,hello\n\nquestion\n4,foo\n", ["id", "text"]),
        ("#,text\n1,question\n2,foo\n", ["#", "text"]),
        (",text\n0,question\n1,foo\n", ["column_1", "text"]),
        ("text\nhello\nquestion\nfoo\n", ["text"]),
        ("text\nhello\n\nquestion\nfoo\n", ["text"]),
        ("text\nhello\nwell,question\nfoo\nbar\n", ["text"]),
    ],
)
def test_rows_are_never_dropped_for_a_line_that_looks_like_the_header(tmp_path, text, columns):
    table = read(write(tmp_path / "a.csv", text), "question").table
    assert (table.column_names, table.num_rows) == (columns, len(text.split()) - 1)
    with pytest.raises(ConfigError, match=f"no column 'question'.*{', '.join(columns)}"):
        match_columns(["question"], table.column_names)


def test_a_skipped_title_is_reported(tmp_path, caplog):
    read(write(tmp_path / "a.csv", FORMS["title"]), "prompt")
    assert "a.csv: line 2 is the header, and the text above it is skipped" in caplog.text


def test_a_space_after_each_delimiter_is_layout_only_if_the_header_has_it_too(tmp_path):
    assert read(write(tmp_path / "a.csv", 'id, prompt\n1, "a, b"\n2, c\n')).table["prompt"].to_pylist() == [
        "a, b",
        "c",
    ]
    assert read(write(tmp_path / "a.csv", "id,prompt\n1, a\n")).table["prompt"].to_pylist() == [" a"]


def test_columns_without_a_name_or_with_the_same_name_keep_their_cells(tmp_path):
    path = write(tmp_path / "a.csv", ",id,id,prompt,\n0,a,b,c,d\n")
    assert read(path, "prompt").good == [
        {"column_1": "0", "id": "a", "id_2": "b", "prompt": "c", "column_5": "d"}
    ]
    with pytest.raises(InputError, match=r"a\.csv, line 1: more than one column is named 'id'"):
        read(path, "ID")


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (b"2,too,many", "3 cells, but the header has 2"),
        (b"2", "1 cells, but the header has 2"),
        (b'2,"never closed', "quote"),
        (b'2,"closed" early', "quote"),
        (b"2,caf\xe9", "not valid utf-8"),
        (b"id,prompt", "repeats the header"),
    ],
)
@pytest.mark.parametrize("rows_per_shard", [1, 2, 100])
def test_a_malformed_record_is_one_error_row_with_its_line(tmp_path, record, cause, rows_per_shard):
    content = 'id,prompt\n1,"a\n\xe9"\n'.encode() + record + b'\n3,c\n4,"d,\ne"\n'
    result = read(write(tmp_path / "a.csv", content), "prompt", rows_per_shard=rows_per_shard)
    assert [row["prompt"] for row in result.rows] == ["a\n\xe9", None, "c", "d,\ne"]
    assert list(result.errors) == [1]
    assert result.errors[1].startswith(f"{tmp_path}/a.csv, line 4: ")
    assert cause in result.errors[1]


@pytest.mark.parametrize("text", ['id,prompt\n1,a\n2,"first\nsecond "line"\nthird"\n', 'prompt\na\n"b\nc\n'])
def test_a_broken_record_with_an_unclear_end_is_refused(tmp_path, text):
    with pytest.raises(InputError, match=r"a\.csv, line 3: it is unclear where this record ends"):
        read(write(tmp_path / "a.csv", text), "prompt")


def test_tsv_without_quoting_keeps_its_quotes(tmp_path):
    result = read(write(tmp_path / "a.tsv", 'id\tprompt\n1\t"Hi," she said\n2\t"open\n3\tclosed"\n'))
    assert result.table["prompt"].to_pylist() == ['"Hi," she said', '"open', 'closed"']


def test_one_broken_record_does_not_make_a_quoted_tsv_unquoted(tmp_path):
    result = read(write(tmp_path / "a.tsv", '"id"\t"prompt"\n"1"\t"a"\n"2"\t"cut'))
    assert (result.good, list(result.errors)) == ([{"id": "1", "prompt": "a"}], [1])


def test_windows_1252_is_noticed_after_a_long_ascii_start(tmp_path):
    long_cell = "x" * 2_000_000
    result = read(
        write(tmp_path / "a.csv", f"id,prompt\n1,{long_cell}\n2,\u20ac5 caf\xe9\n".encode("cp1252"))
    )
    assert result.table["prompt"].to_pylist() == [long_cell, "\u20ac5 caf\xe9"]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("\u041f\u0440\u0438\u0432\u0435\u0442 \u043c\u0438\u0440", "cp1251"),
        ("\u3053\u3093\u306b\u3061\u306f", "shift_jis"),
        ("\u4f60\u597d\u4e16\u754c", "gbk"),
        ("un caf\xe9 tr\xe8s fort", "mac_roman"),
        ("un caf\xe9 tr\xe8s fort", "cp850"),
        ("\u039a\u03b1\u03bb\u03b7\u03bc\u03ad\u03c1\u03b1", "cp1253"),
    ],
)
def test_another_code_page_is_refused_until_it_is_named(tmp_path, text, encoding):
    path = write(tmp_path / "a.csv", f"id,prompt\n1,a\n2,{text}\n3,{text}".encode(encoding))
    with pytest.raises(InputError, match=r"a\.csv is not clearly .*set encoding"):
        read(path)
    assert read(path, encoding=encoding).table["prompt"].to_pylist() == ["a", text, text]


@pytest.mark.parametrize(
    "text", ["x={[(<<>>)]};\xe9", "\U0001f600\u2192\u250c\u2500", "{{[]}}$$%%", "\xc3\xa9", "C\ufffdTE"]
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_text_that_is_not_prose_keeps_its_encoding(tmp_path, text, encoding):
    path = write(tmp_path / "a.csv", f"id,q\n1,{text}\n".encode(encoding))
    assert read(path, "q").rows == [{"q": text}]


@pytest.mark.parametrize("gap", [0, 2000])
def test_utf8_that_starts_with_a_bad_byte_is_refused_and_not_garbled(tmp_path, gap):
    plain = "plain " * gap
    path = write(tmp_path / "a.csv", b"id,q\n1,caf\xe9\n" + f"2,{plain}\n3,th\xe9\n".encode())
    with pytest.raises(InputError, match="encoding in input_options"):
        read(path)
    assert read(path, encoding="utf-8").table["q"].to_pylist() == [None, plain, "th\xe9"]


def test_utf8_that_could_pass_for_utf16_is_read_as_it_is(tmp_path):
    assert read(write(tmp_path / "a.csv", "prompt\n\u207fNnbE"), "prompt").rows == [{"prompt": "\u207fNnbE"}]


def test_a_stray_byte_further_on_in_utf8_is_one_error_row(tmp_path):
    result = read(write(tmp_path / "a.csv", ("id,q\n" + "1,th\xe9\n" * 500).encode() + b"2,caf\xe9\n"))
    assert (len(result.good), list(result.errors)) == (500, [500])


def test_a_header_that_cannot_be_decoded_is_refused(tmp_path):
    with pytest.raises(InputError, match="line 1: the text is not valid utf-8"):
        read(write(tmp_path / "a.csv", b"id,caf\xe9\n1,a\n"), encoding="utf-8")


def test_reading_as_windows_1252_is_reported(tmp_path, caplog):
    read(write(tmp_path / "a.csv", "id,q\n1,un caf\xe9 tr\xe8s fort\n".encode("cp1252")))
    assert "a.csv is read as Windows-1252. If that is wrong, set encoding" in caplog.text


def test_options_overrule_what_is_detected(tmp_path):
    path = write(tmp_path / "a.dat", "x,y\n1,2\nid:prompt\n1:a,b\n")
    assert read(path, format="csv", delimiter=":", header_line=3).good == [{"id": "1", "prompt": "a,b"}]
    with pytest.raises(InputError, match="no header on line 9"):
        read(path, header_line=9)
    with pytest.raises(ConfigError, match="'klingon' is unknown"):
        read(path, encoding="klingon")


def test_a_header_alone_gives_columns_and_no_rows(tmp_path):
    assert read(write(tmp_path / "a.csv", "id,prompt\n")).table.to_pydict() == {"id": [], "prompt": []}
