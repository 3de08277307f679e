"""Real Delta and Iceberg tables behind one face, written and read by their own libraries."""

import base64
import json
import struct
import uuid
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from deltalake import DeltaTable, write_deltalake
from deltalake.exceptions import TableNotFoundError
from pyiceberg.catalog import load_catalog
from pyiceberg.manifest import DataFile, DataFileContent, FileFormat
from pyroaring import BitMap

_BASE85 = b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~"
_Z85 = b"0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#"


def tickets(ids, **columns):
    return pa.Table.from_pylist([{"id": one, "question": f"question {one}", **columns} for one in ids])


def deletion_vector(positions):
    return struct.pack("<IQI", 1681511377, 1, 0) + BitMap(positions).serialize()


class Delta:
    def __init__(self, folder, name="tickets", root=None, options=None):
        self.path, self.options = f"{root or folder}/{name}", options
        self.as_input = {"input_path": self.path}
        self.as_output = {"format": "delta", "path": self.path}

    @property
    def table(self):
        return DeltaTable(self.path, storage_options=self.options)

    def append(self, rows, keys=None, renamable=False, **properties):
        properties |= {"delta.columnMapping.mode": "name"} if renamable else {}
        options = {"partition_by": keys, "configuration": properties, "storage_options": self.options}
        write_deltalake(self.path, rows, mode="append", **options)

    def delete(self, condition):
        self.table.delete(condition)

    def compact(self):
        self.table.optimize.compact()

    def rewrite(self):
        """The same rows in other files."""
        write_deltalake(self.table, self.read(), mode="overwrite")

    def roll_back(self, version):
        self.table.restore(version)

    def version(self):
        try:
            return self.table.version()
        except TableNotFoundError:
            return None

    def read(self):
        table = self.table
        return pa.table(table.scan()).cast(pa.schema(table.schema().to_arrow()))

    def log(self, *actions):
        """A commit of a kind that only Spark writes."""
        path = Path(self.path, f"_delta_log/{self.version() + 1:020}.json")
        path.write_text("".join(json.dumps(action) + "\n" for action in actions))

    def last(self, kind):
        lines = [line for file in sorted(Path(self.path).glob("_delta_log/*.json")) for line in file.open()]
        return [action[kind] for action in map(json.loads, lines) if kind in action][-1]

    def rename(self, old, new):
        metadata = self.last("metaData")
        schema = json.dumps(json.loads(metadata["schemaString"]))
        schema = schema.replace(f'"name": "{old.rpartition(".")[2]}"', f'"name": "{new}"')
        self.log({"metaData": {**metadata, "schemaString": schema}})

    def mark_deleted(self, positions):
        """In the newest file, which stays as it is."""
        data, file = deletion_vector(positions), self.last("add")
        text = base64.b85encode(data, pad=True).translate(bytes.maketrans(_BASE85, _Z85)).decode()
        vector = {"storageType": "i", "pathOrInlineDv": text, "sizeInBytes": len(data)}
        gone = {name: file.get(name) for name in ("path", "dataChange", "deletionVector")}
        self.log(
            {"remove": gone}, {"add": {**file, "deletionVector": {**vector, "cardinality": len(positions)}}}
        )


class Iceberg:
    def __init__(self, folder, name="tickets", root=None, options=None):
        self.name, self.options = f"support.{name}", options or {}
        self.path = f"{root or folder}/warehouse/support/{name}"
        self.properties = {
            "name": "lake",
            "uri": f"sqlite:///{folder}/catalog.db",
            "warehouse": f"{root}/warehouse" if root else f"file://{folder}/warehouse",
        }
        self.as_input = {"input_path": self.name, "input_options": {"catalog": self.properties}}
        self.as_output = {"format": "iceberg", "table": self.name, "catalog": self.properties}
        self.catalog.create_namespace_if_not_exists("support")

    @property
    def catalog(self):
        return load_catalog(**self.properties, **self.options)

    @property
    def table(self):
        return self.catalog.load_table(self.name)

    def append(self, rows, keys=None, **unused):
        if not self.catalog.table_exists(self.name):
            with self.catalog.create_table(self.name, rows.schema).update_spec() as spec:
                for key in keys or ():
                    spec.add_identity(key)
        self.table.append(rows)

    def delete(self, condition):
        self.table.delete(condition)

    def compact(self):
        self.table.overwrite(self.read())

    rewrite = compact

    def roll_back(self, version):
        self.table.manage_snapshots().rollback_to_snapshot(version).commit()

    def version(self):
        return self.table.metadata.current_snapshot_id if self.catalog.table_exists(self.name) else None

    def read(self):
        return self.table.scan().to_arrow()

    def rename(self, old, new):
        with self.table.update_schema() as schema:
            schema.rename_column(old, new)

    def mark_deleted(self, positions, content=DataFileContent.POSITION_DELETES, as_vector=False):
        """pyiceberg reads delete files, and writes none."""
        table = self.table
        [file] = [task.file for task in table.scan().plan_files()]
        path = Path(self.path, f"data/{uuid.uuid4()}-deletes")
        if as_vector:
            path.write_bytes(_puffin(file.file_path, positions))
        else:
            pq.write_table(pa.table({"file_path": [file.file_path] * len(positions), "pos": positions}), path)
        deletes = DataFile.from_args(
            content=content,
            file_path=f"file:{path}",
            file_format=FileFormat.PUFFIN if as_vector else FileFormat.PARQUET,
            partition=file.partition,
            record_count=len(positions),
            file_size_in_bytes=path.stat().st_size,
        )
        deletes.spec_id = file.spec_id
        with table.transaction() as change, change.update_snapshot().fast_append() as snapshot:
            snapshot.append_data_file(deletes)


def _puffin(data_file, positions):
    vector = deletion_vector(positions)
    blob = struct.pack(">I", len(vector)) + vector + bytes(4)
    about = {"type": "deletion-vector-v1", "fields": [], "snapshot-id": -1, "sequence-number": -1}
    place = {"offset": 4, "length": len(blob), "properties": {"referenced-data-file": data_file}}
    footer = json.dumps({"blobs": [about | place]}).encode()
    return b"PFA1" + blob + b"PFA1" + footer + struct.pack("<II", len(footer), 0) + b"PFA1"
