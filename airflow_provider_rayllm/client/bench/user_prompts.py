"""Prompts from the user's own files: a column of any input format, or ShareGPT conversations."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from airflow_provider_rayllm.client.bench.workloads import Prompt
from airflow_provider_rayllm.errors import InputError, RayLLMError
from airflow_provider_rayllm.io.columns import match_columns
from airflow_provider_rayllm.io.sources.contract import source_at
from airflow_provider_rayllm.io.storage.router import Storage
from airflow_provider_rayllm.spec.inputs import InputOptions

_SHAREGPT_COLUMN = "conversations"

# The limits of vLLM's own ShareGPT benchmark, so that figures can be compared with published ones.
_FEWEST_TOKENS = 4
_MOST_PROMPT_TOKENS = 1024
_MOST_TOKENS = 2048


def read_column(path: str, column: str, storage: Storage, limit: int | None) -> list[Prompt]:
    """The rows that hold a text or a conversation. Others would stop a peer, so they are left out."""
    contents = (_content(cell) for cell in _cells(path, column, storage))
    prompts = _first((Prompt(content) for content in contents if content), limit, path)
    if len({type(prompt.content) for prompt in prompts}) > 1:
        raise InputError(f"{path}: {column!r} mixes texts and conversations. Measure them apart.")
    return prompts


def read_sharegpt(
    path: str, storage: Storage, limit: int | None, count_tokens: Callable[[str], int]
) -> list[Prompt]:
    """Each conversation's first question, to be answered at the length of its recorded answer."""

    def prompts() -> Iterator[Prompt]:
        for turns in _cells(path, _SHAREGPT_COLUMN, storage):
            match turns:
                case [{"from": "human" | "user", "value": str(question)}, {"value": str(answer)}, *_]:
                    asked, answered = count_tokens(question), count_tokens(answer)
                    fits = asked <= _MOST_PROMPT_TOKENS and asked + answered <= _MOST_TOKENS
                    if fits and min(asked, answered) >= _FEWEST_TOKENS:
                        yield Prompt(question, answered)

    return _first(prompts(), limit, path)


def _content(cell: Any) -> str | list[dict[str, str]] | None:
    if isinstance(cell, str):
        return cell if cell.strip() else None
    if isinstance(cell, list) and all(_is_message(item) for item in cell):
        return [{"role": message["role"], "content": message["content"]} for message in cell]
    return None


def _is_message(item: Any) -> bool:
    return isinstance(item, dict) and all(isinstance(item.get(key), str) for key in ("role", "content"))


def _first(prompts: Iterator[Prompt], limit: int | None, path: str) -> list[Prompt]:
    if found := list(islice(prompts, limit)):
        return found
    raise InputError(f"{path} has no row with a usable prompt. See the rows with `rayllm preview`.")


def _cells(path: str, column: str, storage: Storage) -> Iterator[Any]:
    options = InputOptions()
    source = source_at(storage, [path], options)
    partitions = source.partitions([path], options, chosen=None, exclude=())
    for file in (one.info for partition in partitions for one in partition.files):
        scan = source.scan(file, options, 10_000, [column])
        schema = source.schema({file.path: scan})
        try:
            match_columns([column] if any(split["rows"] for split in scan.splits) else [], schema.names)
        except RayLLMError as error:
            raise InputError(f"{file.path}: {error} Name the prompts with --input-column.") from None
        for split in scan.splits:
            records = source.read(file.path, scan.dialect, split, schema, [column], {})
            yield from (row.get(column) for row in records.rows)
