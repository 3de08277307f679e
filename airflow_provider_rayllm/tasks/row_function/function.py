"""The user's function once it is imported, and the places in its files that messages name."""

import importlib
import inspect
import os
import sys
import traceback
import typing
from collections.abc import Iterable
from types import FrameType
from typing import Any

from pydantic import TypeAdapter, ValidationError

from airflow_provider_rayllm.errors import ConfigError, RowError, describe
from airflow_provider_rayllm.spec.row_function import SIGNATURE
from airflow_provider_rayllm.spec.runtime_env import names_a_secret

_SHORTEST_SECRET = 8
_WHAT_TRAVELS = (
    " Only the Python files that the function imports from beside it travel with the job. "
    "Bring packages with runtime_env, and keep texts in the code."
)


class Function:
    def __init__(self, name: str, folder: str) -> None:
        """Raises `ConfigError` for one that cannot serve."""
        self._folder, self._definition = folder + os.sep, name
        sys.path.insert(0, folder)
        try:
            module, _, function = name.partition(":")
            self.call = getattr(importlib.import_module(module), function)
        except BaseException as error:
            hint = _WHAT_TRAVELS if isinstance(error, ModuleNotFoundError | FileNotFoundError) else ""
            raise ConfigError(f"Cannot import the row function. {self.explain(error)}.{hint}") from None
        inner = inspect.unwrap(self.call)
        if code := getattr(inner, "__code__", None):
            self._definition = self._name_of(code, code.co_firstlineno)
        try:
            if not any(map(inspect.iscoroutinefunction, (self.call, inner))):
                raise TypeError("it is not an async function")
            inspect.signature(self.call, follow_wrapped=False).bind("row", "llm")
        except TypeError as error:
            raise ConfigError(f"{self._definition}: {error}. Write `{SIGNATURE}`.") from None
        try:
            self._adapter = TypeAdapter(_return_annotation(inner))
            self.returns = self._adapter.json_schema(mode="serialization")
        except Exception as error:  # an annotation can be any expression
            raise ConfigError(
                f"{self._definition}: the return annotation gives the answer's column its type, so it must "
                f"be a pydantic model, or a plain type such as str or list[int]. {describe(error)[:200]}"
            ) from None
        for model in (self.returns, *self.returns.get("$defs", {}).values()):
            if model.get("properties") and model.get("additionalProperties", False) is not False:
                raise ConfigError(
                    f'{self._definition}: {model.get("title")} has extra="allow", but the output has '
                    "room only for declared fields. Declare them, or put the others in a field of type dict."
                )

    def checked(self, value: Any, frame: FrameType | None) -> Any:
        """As JSON values. ``frame`` has returned it."""
        try:
            valid = self._adapter.validate_python(value)
            return self._adapter.dump_python(valid, mode="json", by_alias=True, warnings="error")
        except ValidationError as error:
            problem = error.errors()[0]
            reason = ": ".join(filter(None, [".".join(map(str, problem["loc"])), problem["msg"]]))
        except Exception as error:
            reason = describe(error)
        raise RowError(
            f"{self.place([frame] if frame else [])}: the returned {type(value).__name__} does not fit the "
            f"return annotation. {reason}"
        )

    def explain(self, error: BaseException) -> str:
        steps = list(traceback.walk_tb(error.__traceback__))
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
            steps += traceback.walk_tb(error.__traceback__)
        text = describe(error)
        for name, value in os.environ.items():  # errors are stored, and a client's may quote its key
            if len(value) >= _SHORTEST_SECRET and names_a_secret(name):
                text = text.replace(value, "***")
        return f"{self._innermost(steps)}: {text}"

    def place(self, frames: Iterable[FrameType]) -> str:
        """Of ``frames``, from the outermost to the innermost, the last that is the user's."""
        return self._innermost([(frame, frame.f_lineno) for frame in frames])

    def _innermost(self, steps: list[tuple[FrameType, int]]) -> str:
        own = [(frame, line) for frame, line in steps if frame.f_code.co_filename.startswith(self._folder)]
        return self._name_of(own[-1][0].f_code, own[-1][1]) if own else self._definition

    def _name_of(self, code: Any, line: int) -> str:
        return f"{code.co_filename.removeprefix(self._folder)}, line {line}, in {code.co_name}"


def _return_annotation(function: Any) -> Any:
    """The arguments' annotations are left alone: they may name what only a type checker imports."""

    def bare() -> None: ...

    if "return" not in function.__annotations__:
        raise RowError("It is missing.")
    bare.__annotations__ = {"return": function.__annotations__["return"]}
    annotation = typing.get_type_hints(bare, function.__globals__, include_extras=True)["return"]
    if annotation is type(None):
        raise RowError("It is None.")
    return annotation
