"""One refusal for all partitions, so that they are not mended one run at a time."""

from collections.abc import Callable, Iterable
from typing import TypeVar

from airflow_provider_rayllm.errors import StaleOutputError
from airflow_provider_rayllm.io.storage.router import map_calls

Item = TypeVar("Item")
Result = TypeVar("Result")
_MOST_NAMED = 10


def refusing_together(call: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Like `map_calls`. The first refusal also names the partitions that are refused for the same cause."""

    def outcome_of(item: Item) -> Result | StaleOutputError:
        try:
            return call(item)
        except StaleOutputError as refusal:
            return refusal

    outcomes = map_calls(outcome_of, items)
    if not (refusals := [one for one in outcomes if isinstance(one, StaleOutputError)]):
        return [one for one in outcomes if not isinstance(one, StaleOutputError)]
    first, *later = refusals
    if not (others := [folder for one in later if one.code == first.code for folder in one.folders]):
        raise first
    named = ", ".join(others[:_MOST_NAMED]) + (" and more" if len(others) > _MOST_NAMED else "")
    text = f"{str(first).rstrip()}\n{len(others)} more partition(s) are refused likewise: {named}."
    raise StaleOutputError(text, code=first.code, folders=[*first.folders, *others])
