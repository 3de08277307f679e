"""pyiceberg on the job's own `Store`, so that a table takes the same credentials as any other path."""

import io
from typing import Any, BinaryIO

from pyiceberg.catalog import Catalog, load_catalog
from pyiceberg.exceptions import NoSuchPropertyException, NotInstalledError
from pyiceberg.io import PY_IO_IMPL, FileIO, InputFile, OutputFile

from airflow_provider_rayllm.errors import ConfigError
from airflow_provider_rayllm.io.storage.paths import path_of
from airflow_provider_rayllm.io.storage.store import Store
from airflow_provider_rayllm.spec.tables import without_passwords

_STORAGE = "rayllm.storage"


def io_properties(storage: Store) -> dict[str, Any]:
    return {PY_IO_IMPL: f"{__name__}.StoreIO", _STORAGE: storage}


def open_catalog(storage: Store, catalog: str | dict[str, str]) -> Catalog:
    """pyiceberg adds what its own file and variables say under the catalog's name."""
    properties = {"name": catalog} if isinstance(catalog, str) else catalog
    try:
        return load_catalog(**properties, **io_properties(storage))
    except (ValueError, NoSuchPropertyException, NotInstalledError) as error:
        raise ConfigError(
            f"Cannot open the Iceberg catalog {catalog!r}: {without_passwords(str(error))}"
        ) from None


class StoreIO(FileIO):
    def new_input(self, location: str) -> "_File":
        storage: Any = self.properties[_STORAGE]
        return _File(location, storage)

    def new_output(self, location: str) -> "_File":
        return self.new_input(location)

    def delete(self, location: str | InputFile | OutputFile) -> None:
        file = self.new_input(location if isinstance(location, str) else location.location)
        file.storage.delete(file.path)


class _File(InputFile, OutputFile):
    def __init__(self, location: str, storage: Store) -> None:
        super().__init__(location)
        self.path, self.storage = path_of(location), storage

    def __len__(self) -> int:
        info = self.storage.stat(self.path)
        return info.size if info else 0

    def exists(self) -> bool:
        return self.storage.stat(self.path) is not None

    def open(self, seekable: bool = True) -> BinaryIO:
        return self.storage.open(self.path)

    def to_input_file(self) -> InputFile:
        return self

    def create(self, overwrite: bool = False) -> "_Upload":
        return _Upload(self)


class _Upload(io.BytesIO):
    def __init__(self, file: _File) -> None:
        self._file = file

    def close(self) -> None:
        if not self.closed:
            data = self.getvalue()
            super().close()
            self._file.storage.write(self._file.path, data)

    def __del__(self) -> None:
        """What nobody closed is not whole, and is dropped."""
