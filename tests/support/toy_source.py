"""A whole source in one file: a table whose log says which ids each day has."""

import json

import pyarrow as pa

from airflow_provider_rayllm.io.sources.contract import InputFile, InputPartition, Records, Scan, Source
from airflow_provider_rayllm.io.storage.store import FileInfo

SCHEMA = pa.schema({"id": pa.int64(), "question": pa.string()})


class ToySource(Source):
    def _days(self, table):
        return json.loads(self.storage.read(f"{table}/_toy_log")[0])

    def recognizes(self, path, options):
        return self.storage.stat(f"{path}/_toy_log") is not None

    def partitions(self, paths, options, chosen, exclude):
        return [
            InputPartition(f"day={day}", {"day": day}, [InputFile(self.stat(f"{paths[0]}#{day}"), "rows")])
            for day in self._days(paths[0])
        ]

    def stat(self, path):
        table, _, day = path.partition("#")
        ids = self._days(table).get(day)
        return ids and FileInfo(path, 1, json.dumps(ids))

    def fingerprint(self, file):
        return file.version

    def scan(self, file, options, rows, wanted):
        ids = range(*json.loads(file.version))
        splits = [
            {"first_row": first, "rows": len(ids[first : first + rows]), "first_id": ids[first]}
            for first in range(0, len(ids), rows)
        ]
        return Scan({"word": "question"}, splits, SCHEMA)

    def schema(self, scans, base=None):
        return SCHEMA

    def read(self, path, dialect, split, schema, columns, partition_values):
        ids = range(split["first_id"], split["first_id"] + split["rows"])
        rows = [
            {**partition_values, "id": number, "question": f"{dialect['word']} {number}"} for number in ids
        ]
        return Records(pa.Table.from_pylist(rows, schema), rows, {})
