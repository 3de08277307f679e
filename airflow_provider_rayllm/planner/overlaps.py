"""Layouts in which a job would read its own output, or publish rows that another folder already has."""

from dataclasses import replace

from airflow_provider_rayllm.checkpoint.layout import Layout, is_part
from airflow_provider_rayllm.checkpoint.output_state import OutputState, read_output_state
from airflow_provider_rayllm.errors import ConfigError, StaleOutputError
from airflow_provider_rayllm.io.sources.contract import InputPartition, source_of
from airflow_provider_rayllm.io.storage.paths import is_within, join, parent_of, relative_to
from airflow_provider_rayllm.io.storage.router import map_calls
from airflow_provider_rayllm.io.storage.store import Store
from airflow_provider_rayllm.status.partitions import checkpointed_folders


def without_own_output(partitions: list[InputPartition], output: str) -> list[InputPartition]:
    """A glob can match the files that this very job writes, and would replace."""

    def is_ours(path: str) -> bool:
        below = relative_to(path, output).split("/")[:-1]
        return is_part(path) and is_within(path, output) and all("=" in folder for folder in below)

    kept = [
        replace(one, files=[file for file in one.files if not is_ours(file.info.path)]) for one in partitions
    ]
    kept = [one for one, before in zip(kept, partitions, strict=True) if one.files or not before.files]
    if partitions and not kept:
        raise ConfigError(
            f"The input is the output in {output}. Choose another output_path for these answers."
        )
    return kept


def refuse_repartitioned_input(storage: Store, output: str, planned: list[OutputState]) -> None:
    """Readers take a folder together with those below it, so rows that moved between them would double."""
    ours = {found.layout.folder for found in planned}
    related = set()
    for found in planned:
        folder = found.layout.folder
        while folder != output:
            related.add(folder := parent_of(folder))
        if found.has_partitions and not found.claims_to_be_complete:
            related |= {
                join(found.layout.folder, name) for name in checkpointed_folders(storage, found.layout.folder)
            }

    def check(folder: str) -> None:
        if any(is_part(file.path) for file in storage.list_folder(folder).files):
            plan = read_output_state(storage, Layout(folder)).plan
            if plan is None or not all(
                all(source_of(storage, file.dialect).originals(file.path))
                for file in plan.files
                if file.shards
            ):
                raise StaleOutputError(
                    f"{folder} holds answers to input that is no longer there. If that input was partitioned "
                    "anew, its rows would be in the output twice.",
                    code="input_repartitioned",
                )

    map_calls(check, sorted(related - ours))
