"""Reads an input as a job does, without the job."""

from dataclasses import dataclass

import pyarrow as pa

from airflow_provider_rayllm.io.sources.files.source import FileSource
from airflow_provider_rayllm.io.storage.router import Storage
from airflow_provider_rayllm.spec.inputs import InputOptions


@dataclass
class Read:
    table: pa.Table
    rows: list
    """The wanted columns, as the file had them."""
    errors: dict

    @property
    def good(self):
        return [row for index, row in enumerate(self.table.to_pylist()) if index not in self.errors]


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def source(storage=None):
    return FileSource("files", storage or Storage())


def scan(path, *wanted, rows_per_shard=1000, storage=None, **options):
    files = source(storage)
    return files.scan(files.stat(str(path)), InputOptions(**options), rows_per_shard, wanted)


def read(path, *wanted, rows_per_shard=3, storage=None, base=None, **options):
    files = source(storage)
    scans = {
        file.info.path: files.scan(file.info, InputOptions(**options), rows_per_shard, wanted)
        for partition in files.partitions([str(path)], InputOptions(**options), None, ())
        for file in partition.files
    }
    schema = files.schema(scans, base)
    tables, rows, errors = [schema.empty_table()], [], {}
    for name, found in scans.items():
        for split in found.splits:
            records = files.read(name, found.dialect, split, schema, wanted, {})
            errors |= {len(rows) + index: error for index, error in records.errors.items()}
            tables.append(records.table)
            rows += records.rows
    return Read(pa.concat_tables(tables), rows, errors)


def compress(data, codec):
    sink = pa.BufferOutputStream()
    with pa.CompressedOutputStream(sink, codec) as stream:
        stream.write(data)
    return sink.getvalue().to_pybytes()
