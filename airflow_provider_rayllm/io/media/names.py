"""What a cell calls its file, and how messages name that file and a moment in it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from airflow_provider_rayllm.errors import RowError


def source_in(cell: Any) -> Any:
    """A struct is how Hugging Face datasets store a file."""
    return cell.get("bytes") or cell.get("path") if isinstance(cell, Mapping) else cell


def is_an_address(source: Any) -> bool:
    return isinstance(source, str) and source.lstrip()[:6].lower().startswith(("http:", "https:"))


def called(kind: str, cell: Any) -> str:
    """Such as ``the image 'a.png'``. An address's query is left out, since it may be a signature."""
    source = source_in(cell)
    is_a_name = isinstance(source, str) and source[:5].lower() != "data:"
    return f"the {kind} {source.partition('?')[0][:200]!r}" if is_a_name else f"the {kind}"


@contextmanager
def loading(kind: str, cell: Any) -> Iterator[None]:
    """A refusal says which file it is about."""
    try:
        yield
    except RowError as error:
        raise RowError(f"Cannot load {called(kind, cell)}: {error}.") from None


def clock(seconds: float) -> str:
    minutes, rest = divmod(int(seconds), 60)
    return f"{minutes}:{rest:02}"
