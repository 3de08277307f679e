"""Between what a DAG's author writes, what Jinja makes of it, and what the job spec takes."""

import ast
import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import PositiveInt

from airflow_provider_rayllm.spec.base import Settings, path_text
from airflow_provider_rayllm.spec.sampling import SamplingParams

Init = TypeVar("Init", bound=Callable[..., None])
_NUMBERS: tuple[Any, ...] = (int, float, int | None, float | None, PositiveInt | None)


def also_takes(settings: Iterable[str]) -> Callable[[Init], Init]:
    """Names these among the ``**kwargs``. Airflow reads the signature for ``default_args`` and mapping."""

    def declare(init: Init) -> Init:
        signature = inspect.signature(init)
        *named, kwargs = signature.parameters.values()
        added = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None)
            for name in settings
            if name not in signature.parameters
        ]
        vars(init)["__signature__"] = signature.replace(parameters=[*named, *added, kwargs])
        return init

    return declare


def templatable(value: Any) -> Any:
    """A form that Airflow renders. It does not look into our settings classes or into path objects."""
    if isinstance(value, Settings):
        return {name: templatable(item) for name, item in value if name in value.model_fields_set}
    if isinstance(value, list):
        return [templatable(item) for item in value]
    return path_text(value)


@dataclass(frozen=True, repr=False)
class AsWritten:
    """Airflow does not look into it. A stop text or a schema may hold braces, or end in a line break."""

    value: Any

    def __repr__(self) -> str:
        # A function's own has its address, and would change the DAG at every parse.
        return getattr(self.value, "__qualname__", None) or repr(self.value)


def _is_a_number(name: str) -> bool:
    field = SamplingParams.model_fields.get(name)
    return field is not None and field.annotation in _NUMBERS


def with_templatable_numbers(sampling: Any) -> Any:
    if not isinstance(sampling, dict):
        return sampling
    return {name: value if _is_a_number(name) else AsWritten(value) for name, value in sampling.items()}


def with_rendered_numbers(sampling: Any) -> Any:
    """A number that rendered as nothing takes its default."""
    if not isinstance(sampling, dict):
        return sampling
    return {
        name: value.value if isinstance(value, AsWritten) else value
        for name, value in sampling.items()
        if not (_is_a_number(name) and isinstance(value, str) and optional(value) is None)
    }


def with_rendered_version(options: Any) -> Any:
    """The others stay as they are, since a delimiter may be white space."""
    return {**options, "version": optional(options.get("version"))} if isinstance(options, dict) else options


def optional(value: Any) -> Any:
    """A parameter that was left empty renders as "" or as "None"."""
    return None if isinstance(value, str) and value.strip() in ("", "None") else value


def structured(value: Any) -> Any:
    """Jinja renders a list or a mapping as its Python text, unless the DAG asks for native objects."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "(", "{")):
        try:
            return ast.literal_eval(value.strip())
        except (ValueError, SyntaxError):
            pass  # a glob such as [ab]*.csv; if it is a mistake, the spec names it
    if isinstance(value, Sequence) and not isinstance(value, str | bytes | tuple):
        return list(value)  # the XComs of a mapped task come as a lazy sequence
    return optional(value)


def without_empty_values(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: item for name, item in value.items() if optional(item) is not None}
    return value
