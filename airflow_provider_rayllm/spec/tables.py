"""Delta and Iceberg tables as input, and those and Postgres as output."""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BaseModel, model_validator

from airflow_provider_rayllm.spec.base import PathText, Settings

# A secret can go by any name, so these are the endings of the names that hold none.
_PLAIN_NAME = re.compile(
    r"(?!header\.).*(name|type|uri|warehouse|prefix|scope|audience|resource|impl|region|endpoint|host|port"
    r"|user|ugi|[.-]id|arn|location|file|cert|cabundle|authority|scheme|mode|enabled|timeout|time|retries"
    r"|size|separator|anon|anonymous|addressing|archive|compatible|authentication|supported|echo|ping|tables"
    r"|charset|driver|options)|header\.(content-type|x-iceberg-access-delegation|x-goog-user-project)",
    re.IGNORECASE,
)
_LOGIN = re.compile(r"(?<=://)[^/@\s]*:\S*(?=@)|(?:(?<=http://)|(?<=https://))[^/@\s]+(?=@)")
_PARAMETER = re.compile(r"(?<=[?&;])([\w.-]+)=[^&;\s]*")
_PART = r'("(?:[^"]|"")+"|[^."][^.]*)'
_POSTGRES_NAME = re.compile(rf"(?:{_PART}\.)?{_PART}")
NAME_BYTES = 63
_NEEDED = {"delta": ["path"], "iceberg": ["table", "catalog"], "postgres": ["table"]}


def without_passwords(text: str) -> str:
    """In the addresses that it holds."""
    text = _PARAMETER.sub(lambda one: one[0] if _PLAIN_NAME.fullmatch(one[1]) else f"{one[1]}=...", text)
    return _LOGIN.sub("...", text)


def may_be_stored(name: str, value: str) -> bool:
    return bool(_PLAIN_NAME.fullmatch(name)) and without_passwords(value) == value


def _without_secrets(catalog: str | dict[str, str]) -> str | dict[str, str]:
    properties = {"uri": catalog} if isinstance(catalog, str) else catalog
    for name, value in properties.items():
        if not may_be_stored(name, value):
            variable = f"PYICEBERG_CATALOG__{properties.get('name', 'default')}__{name}"
            raise ValueError(
                f"{name} may hold a secret, and a job's settings are stored beside its output. Set the "
                f"variable {variable.replace('.', '__').replace('-', '_').upper()} where the job runs."
            )
    return catalog


Catalog = Annotated[str | dict[str, str], AfterValidator(_without_secrets)]
"""The name of a catalog that pyiceberg is configured with, or the arguments of its ``load_catalog``."""


def postgres_name(table: str) -> list[str]:
    """The table's own name, after that of its schema if it has one."""
    if "://" in table or "password=" in table:
        raise ValueError("table is a name such as kb.chunks. Put the address in postgres_conn_id.")
    if not (match := _POSTGRES_NAME.fullmatch(table)) or "\0" in table:
        raise ValueError('table is a name such as chunks or kb.chunks. Quote a part with a dot: kb."v1.2".')
    names = [one[1:-1].replace('""', '"') if one[0] == '"' else one for one in match.groups() if one]
    for name in (name for name in names if len(name.encode()) > NAME_BYTES):
        raise ValueError(f"Postgres would cut {name!r} to {NAME_BYTES} bytes. Choose a shorter name.")
    return names


class OutputTable(Settings):
    """A Delta, Iceberg or Postgres table for the answers. See docs/tables.md#write-to-a-table."""

    format: Literal["delta", "iceberg", "postgres"]
    """The kind of table."""
    path: PathText | None = None
    """The folder of a Delta table."""
    table: str | None = None
    """The name of an Iceberg or Postgres table, such as ``support.replies``."""
    catalog: Catalog | None = None
    """An Iceberg table's catalog: its name, or the arguments of pyiceberg's ``load_catalog``."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        needed = _NEEDED[self.format]
        if [name for name in ("path", "table", "catalog") if getattr(self, name)] != needed:
            raise ValueError(f"format {self.format!r} takes {' and '.join(needed)}, and nothing else")
        if self.format == "postgres":
            postgres_name(self.name)
        return self

    @property
    def name(self) -> str:
        return str(self.path or self.table)


class Snapshot(BaseModel):
    """The state of an input table that a plan was made from."""

    table: str
    """The table's folder."""
    table_id: str | None = None
    """It stays when the table is moved."""
    path: str
    version: int | None
    """With ``path``, the input that reads this state again."""
    order: int
    """Larger for a later state."""
    job: str = ""
    """Equal for runs that ask the same of the same rows."""
    task_run: str | None = None

    def is_of_the_table_of(self, other: "Snapshot") -> bool:
        return self.table == other.table or (self.table_id is not None and self.table_id == other.table_id)

    def follows(self, earlier: "Snapshot | None") -> bool:
        return earlier is not None and self.is_of_the_table_of(earlier) and self.order >= earlier.order
