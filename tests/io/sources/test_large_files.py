import gzip
import io
import json
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from airflow_provider_rayllm.errors import InputError
from airflow_provider_rayllm.io.sources.files import limits
from airflow_provider_rayllm.io.storage.router import Storage
from airflow_provider_rayllm.spec.inputs import InputOptions
from tests.support.fake_engine import FakeModel
from tests.support.inputs import compress, read, scan, source, write

NAMES = ["a.jsonl", "a.json", "a.csv", "a.jsonl.gz", "a.csv.zst", "a.parquet"]


class CountingStorage(Storage):
    bytes_read = 0

    def open(self, path):
        storage = self

        class Counted(io.FileIO):
            def read(self, size=-1):
                data = super().read(size)
                storage.bytes_read += len(data)
                return data

        return Counted(path)


def write_prompts(path, prompts):
    table = pa.table({"prompt": prompts})
    if ".parquet" in path.name:
        pq.write_table(table, path)
        return path
    if ".csv" in path.name:
        pyarrow.csv.write_csv(table, path)
        data = path.read_bytes()
    else:
        lines = [json.dumps(row) for row in table.to_pylist()]
        data = ("\n".join(lines) if ".jsonl" in path.name else f"[{','.join(lines)}]").encode()
    if path.suffix == ".gz":
        return write(path, gzip.compress(data, 1))
    return write(path, compress(data, "zstd") if path.suffix == ".zst" else data)


def slice_reader(path, rows_per_shard, storage):
    found = scan(path, rows_per_shard=rows_per_shard)
    schema = source().schema({"": found})

    def prompts(part):
        records = source(storage).read(str(path), found.dialect, part, schema, [], {})
        return records.table["prompt"].to_pylist()

    return found.splits, prompts


@pytest.mark.parametrize("name", NAMES)
def test_reading_all_slices_takes_about_one_pass(tmp_path, name):
    generator = random.Random(1)
    prompts = [generator.randbytes(2000).hex() for _ in range(1000)]
    path, storage = write_prompts(tmp_path / name, prompts), CountingStorage()
    slices, read_prompts = slice_reader(path, 100, storage)
    assert [prompt for part in slices for prompt in read_prompts(part)] == prompts
    assert storage.bytes_read < 1.5 * path.stat().st_size


@pytest.mark.parametrize("name", NAMES)
def test_slices_are_read_in_any_order_from_several_threads(tmp_path, name):
    prompts = [f"prompt {index}" for index in range(1005)]
    slices, read_prompts = slice_reader(write_prompts(tmp_path / name, prompts), 50, Storage())
    random.Random(2).shuffle(slices)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(read_prompts, slices)) == [prompts[part["first_row"] :][:50] for part in slices]


@pytest.mark.parametrize("name", NAMES)
def test_long_rows_make_short_slices(tmp_path, name, monkeypatch):
    monkeypatch.setattr(limits, "SLICE_BYTES", 10_600)
    found = scan(write_prompts(tmp_path / name, ["x" * 1000] * 25))
    assert [part["rows"] for part in found.splits] == [10, 10, 5]


@pytest.mark.parametrize("name", NAMES)
def test_a_file_that_shrank_after_the_scan_is_refused(tmp_path, name):
    path = write_prompts(tmp_path / name, ["a"] * 6)
    slices, read_prompts = slice_reader(path, 2, Storage())
    read_prompts(slices[0])
    write_prompts(path, ["b"] * 3)
    with pytest.raises(InputError, match="has changed"):
        read_prompts(slices[1])


def test_peeking_reads_only_the_start(tmp_path):
    path, storage = write_prompts(tmp_path / "a.jsonl", ["x" * 10_000] * 800), CountingStorage()
    assert source(storage).peek_columns(storage.stat(str(path)), InputOptions(), []) == ["prompt"]
    assert storage.bytes_read < 2 * limits.HEAD_BYTES


@pytest.mark.parametrize("codec", ["gzip", "zstd"])
def test_a_compressed_file_that_is_cut_short_is_refused(tmp_path, codec):
    with pytest.raises(InputError, match="damaged or cut short"):
        read(write(tmp_path / "a.jsonl", compress(b'{"a": 1}\n' * 100, codec)[:-4]))


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"PK\x03\x04....", "Excel workbook"), (b"\x01\x00\x00\x00\x07", "not text"), (b"BZh91AY&SY", "bzip2")],
)
def test_another_format_is_refused_for_what_it_is(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(write(tmp_path / "a.csv", content))


def test_too_many_columns_are_refused(tmp_path):
    path = write(tmp_path / "a.jsonl", "\n".join(f'{{"key{index}": 1}}' for index in range(5000)))
    with pytest.raises(InputError, match="line 4097: the input has more than 4096 columns"):
        read(path)


@pytest.mark.slow
def test_an_array_of_empty_records_is_refused_at_its_start(tmp_path):
    path, storage = write(tmp_path / "a.json", "[" + "{}," * 2_000_000 + "{}]"), CountingStorage()
    with pytest.raises(InputError, match="no field in its first 100,000 records"):
        scan(path, storage=storage, encoding="utf-8")
    assert storage.bytes_read < 2 * limits.HEAD_BYTES


def test_a_csv_file_with_too_many_columns_is_refused_at_once(tmp_path):
    path = write(tmp_path / "a.csv", (",".join(f"c{index}" for index in range(10_000)) + "\n") * 10)
    start = time.process_time()
    with pytest.raises(InputError, match="more than 4096 columns"):
        scan(path, "c0")
    assert time.process_time() - start < 1


@pytest.mark.parametrize(
    ("wrap", "options"),
    [
        (lambda text: text, {}),
        (lambda text: text, {"row_group_size": 70}),
        (lambda text: text, {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}),
        (lambda text: {"pages": [text[:100]] * (len(text) // 100)}, {}),
        (lambda text: text or None, {}),
    ],
    ids=["dictionary", "row groups", "delta", "nested", "nulls"],
)
def test_parquet_rows_that_share_long_values_make_short_slices(tmp_path, monkeypatch, wrap, options):
    monkeypatch.setattr(limits, "SLICE_BYTES", 100_000)
    documents = [wrap(text) for text in [""] * 2100 + ["x" * 5000] * 200]
    pq.write_table(pa.table({"document": documents}), tmp_path / "a.parquet", **options)
    assert 10 <= max(part["rows"] for part in scan(tmp_path / "a.parquet").splits) <= 20


def test_one_long_parquet_value_does_not_make_tiny_slices(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "SLICE_BYTES", 100_000)
    path = write_prompts(tmp_path / "a.parquet", ["x" * 5000] + ["a"] * 1000)
    assert scan(path).splits[0]["rows"] > 300


def test_json_values_count_towards_the_size_of_a_slice_and_of_a_record(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "SLICE_BYTES", 10_000)
    monkeypatch.setattr(limits, "MAX_RECORD_VALUES", 500)
    values = [[{}] * 200, [{}] * 200, "," * 600, [{}] * 300]
    path = write(tmp_path / "a.jsonl", "\n".join(json.dumps({"a": value}) for value in values))
    assert scan(path).splits[0]["rows"] == 1
    assert read(path).errors == {3: f"{path}, line 4: {limits.TOO_MANY_VALUES}"}


def write_shared_documents(folder):
    indices = pa.array([0] * 10 + [1] * 9990, pa.int32())
    documents = pa.DictionaryArray.from_arrays(indices, ["", "x" * 100_000])
    table = pa.table({"prompt": ["a"] * 10_000, "document": documents})
    pq.write_table(table, folder / "a.parquet", store_schema=False)


def write_many_files_of_shared_documents(folder):
    indices = pa.array([0] * 10 + [1] * 990, pa.int32())
    documents = pa.DictionaryArray.from_arrays(indices, ["", "x" * 100_000])
    for number in range(16):
        table = pa.table({"prompt": ["a"] * 1000, "document": documents})
        pq.write_table(table, folder / f"{number}.parquet", store_schema=False)


def write_a_line_of_empty_objects(folder):
    write(folder / "a.jsonl", '{"prompt": "a"}\n{"prompt": "b", "x": [' + "{}," * 20_000_000 + "{}]}")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("write_input", "counts"),
    [
        (write_shared_documents, [10_000, 0]),
        (write_many_files_of_shared_documents, [16_000, 0]),
        (write_a_line_of_empty_objects, [2, 1]),
    ],
)
def test_a_job_on_a_file_that_swells_in_memory_stays_under_a_gigabyte(tmp_path, write_input, counts):
    (tmp_path / "in").mkdir()
    write_input(tmp_path / "in")
    program = (
        "import sys; from tests.support.jobs import run_job\n"
        "job = run_job(model=sys.argv[1], input_path=sys.argv[2], output_path=sys.argv[3],"
        " input_column='prompt', max_failed_rows=1.0)\n"
        "assert job.state == 'succeeded', job.error\n"
        "print(job.rows_total, job.rows_failed)\n"
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    paths = [FakeModel(tmp_path / "model").path, tmp_path / "in", tmp_path / "out"]
    *found, kilobytes = map(
        int, subprocess.check_output([sys.executable, "-c", program, *paths]).split()[-3:]
    )
    assert found == counts
    assert kilobytes * 1024 < 10**9


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "start", "filler", "megabytes", "message"),
    [
        ("a.jsonl.zst", b'{"a": 1}\n{"a": "', b"x", 500, "line 2: the record is larger than 64 MiB"),
        ("a.json.zst", b'[{"a": "', b"x", 500, "line 1: the record is larger than 64 MiB"),
        ("a.csv.zst", b'a,b\n1,2\n3,"', b"x" * 1023 + b"\n", 500, "line 3: the record is larger than 64 MiB"),
        ("a.csv.zst", b'a,b\n1,2\n3,"', b"x\n", 500, "line 3: "),
        ("a.json.zst", b"[", b"[", 500, "100 levels"),
        ("a.jsonl.zst", b"", b"{}\n ", 4000, "expands to more than 1000 times its size"),
    ],
    ids=["line", "string", "quoted lines", "tiny quoted lines", "nesting", "expansion"],
)
def test_past_a_limit_the_refusal_needs_little_memory(tmp_path, name, start, filler, megabytes, message):
    megabyte = compress(filler * (2**20 // len(filler)), "zstd")
    path = write(tmp_path / name, compress(start, "zstd") + megabyte * megabytes)
    program = (
        "import sys; from tests.support.inputs import scan\n"
        "try: scan(sys.argv[1])\n"
        "finally: print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    result = subprocess.run([sys.executable, "-c", program, path], capture_output=True, text=True, timeout=60)
    assert message in result.stderr.splitlines()[-1]
    assert int(result.stdout) < 700 * 1024
