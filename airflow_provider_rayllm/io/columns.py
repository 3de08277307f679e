"""Column names, which people spell with other letter case or stray spaces."""

import unicodedata
from collections.abc import Mapping, Sequence

import pyarrow as pa

from airflow_provider_rayllm.errors import ConfigError, did_you_mean
from airflow_provider_rayllm.io.partitions import trailing_values


def fold(name: str) -> str:
    return " ".join(unicodedata.normalize("NFC", name).casefold().split())


def find_column(name: str, available: Sequence[str]) -> str | None:
    """The exact name, or else the only one that differs by case or spaces."""
    if name in available:
        return name
    alike = [candidate for candidate in dict.fromkeys(available) if fold(candidate) == fold(name)]
    if len(alike) > 1:
        raise ConfigError(f"The column {name!r} could be {' or '.join(map(repr, alike))}. Spell it exactly.")
    return alike[0] if alike else None


def match_columns(wanted: Sequence[str], available: Sequence[str]) -> dict[str, str]:
    """The real name of each wanted column."""
    matched = {}
    for name in wanted:
        real = find_column(name, available)
        if real is None:
            raise ConfigError(f"The input has no column {name!r}. {did_you_mean(name, available)}")
        matched[name] = real
    return matched


def align(own: Sequence[str], shared: Sequence[str]) -> dict[str, str]:
    """For each of a file's columns, the shared column that it belongs in, if there is one."""
    known = set(shared)
    aligned = {name: name for name in own if name in known}
    if len(aligned) < len(own):
        free = {fold(name): name for name in reversed(shared) if name not in aligned}
        for name in own:
            if name not in aligned and fold(name) in free:
                aligned[name] = free.pop(fold(name))
    return aligned


def with_partition_columns(
    schema: pa.Schema, values: Mapping[str, str | None], output_folder: str
) -> pa.Schema:
    """Each partition value is either in the output's path or in a column. Readers stumble over both."""
    carried = trailing_values(output_folder)
    own_copies = align(list(values), schema.names)
    for key, value in values.items():
        if key in carried and carried[key] == value:
            if key in own_copies:
                schema = schema.remove(schema.get_field_index(own_copies[key]))
        elif key not in own_copies:
            schema = schema.append(pa.field(key, pa.string()))
    return schema
