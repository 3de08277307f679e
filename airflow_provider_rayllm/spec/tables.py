"""Delta and Iceberg tables, as input and as output."""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BaseModel, model_validator

from airflow_provider_rayllm.spec.base import PathText, Settings

_SECRET_NAME = re.compile(r"(token|credential|secret|password|key|authorization)$|secret-", re.IGNORECASE)
_PASSWORD_IN_AN_ADDRESS = re.compile(r"://[^/@]*:[^/@]*@|[?&]password=")


def _without_secrets(catalog: str | dict[str, str]) -> str | dict[str, str]:
    if isinstance(catalog, str):
        return catalog
    for name, value in catalog.items():
        if _SECRET_NAME.search(name) or _PASSWORD_IN_AN_ADDRESS.search(value):
            variable = f"PYICEBERG_CATALOG__{catalog.get('name', 'default')}__{name}"
            raise ValueError(
                f"{name} holds a secret, and a job's settings are stored beside its output. Set the variable "
                f"{variable.replace('.', '__').replace('-', '_').upper()} where the job runs instead."
            )
    return catalog


Catalog = Annotated[str | dict[str, str], AfterValidator(_without_secrets)]
"""The name of a catalog that pyiceberg is configured with, or the arguments of its ``load_catalog``."""


class OutputTable(Settings):
    """A Delta or Iceberg table for the answers. See docs/tables.md#write-to-a-table."""

    format: Literal["delta", "iceberg"]
    """The kind of table."""
    path: PathText | None = None
    """The folder of a Delta table."""
    table: str | None = None
    """The name of an Iceberg table, such as ``support.replies``."""
    catalog: Catalog | None = None
    """That table's catalog: its name, or the arguments of pyiceberg's ``load_catalog``."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        needed = ["path"] if self.format == "delta" else ["table", "catalog"]
        if [name for name in ("path", "table", "catalog") if getattr(self, name)] != needed:
            raise ValueError(f"format {self.format!r} takes {' and '.join(needed)}, and nothing else")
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
