"""Which rows of a table a partition may replace, whatever the table's format."""

import logging
from collections.abc import Collection, Iterable, Mapping

from airflow_provider_rayllm.checkpoint.table.partition import TablePartition
from airflow_provider_rayllm.errors import ConfigError, StaleOutputError

log = logging.getLogger(__name__)


def refuse_twins(table: str, partitions: Iterable[tuple[TablePartition, Mapping[str, object]]]) -> None:
    """Such as 07 and 7, where the table's key is a number. Each comes with its values in the table."""
    folders: dict[frozenset[tuple[str, object]], str] = {}
    for one, values in partitions:
        if (twin := folders.setdefault(frozenset(values.items()), one.layout.folder)) != one.layout.folder:
            raise ConfigError(
                f"output_table: {twin} and {one.layout.folder} are one partition in {table}. Give "
                "their input one folder, or choose a table whose keys are text."
            )


def has_other_keys(table: str, keys: Collection[str], partition: TablePartition) -> ConfigError:
    return ConfigError(
        f"output_table: {table} is partitioned by {', '.join(keys) or 'nothing'}, and "
        f"{partition.layout.folder} by {', '.join(partition.values) or 'nothing'}. Choose a table that the "
        "job can create."
    )


def is_another_folders(table: str, partition: TablePartition) -> StaleOutputError:
    return StaleOutputError(
        f"output_table: {partition.layout.folder} would replace rows of {table} that another output folder "
        "committed, which overwrite=True never does. End each output_path in a partition of its own, such as "
        "dt=2026-12-01 instead of 2026-12-01, with a table that has this key. If this folder takes "
        f"the other's place, first delete {partition.described} from the table."
    )


def protect_foreign_rows(table: str, partition: TablePartition, foreign: int) -> None:
    if foreign and not partition.plan.spec.overwrite:
        raise StaleOutputError(
            f"output_table: {partition.layout.folder} would delete {foreign} row(s) of {table} that did not "
            "come from it, or were edited there. To keep them, move them to another table or partition, or "
            "choose another table. To delete them, run the job with overwrite=True."
        )


def warn_of_foreign_rows(table: str, deleted: int) -> None:
    if deleted:
        log.warning("overwrite=True has deleted %d row(s) of %s that came from elsewhere.", deleted, table)
