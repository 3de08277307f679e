"""The user's function for each row, as it travels: its name, and the text of its files."""

import ast
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field

from airflow_provider_rayllm.errors import ConfigError
from airflow_provider_rayllm.spec import code
from airflow_provider_rayllm.spec.base import Answers, Settings, Steers
from airflow_provider_rayllm.spec.module_variables import refuse_changed_variables

SIGNATURE = "async def name(row: dict, llm: LLM) -> str"
_MODULE = re.compile(r"\w+(\.\w+)*")


class RowFunction(Settings):
    name: Answers[str]
    """``module:function``."""
    digests: Answers[dict[str, str]]
    """Of each file."""
    files: Steers[dict[str, str]] = Field(default_factory=dict, repr=False)
    """They come from whoever submits the job, and are never stored."""
    returns: Steers[dict[str, Any] | None] = None
    """The JSON schema of the return annotation. The driver fills it in, since it has the job's packages."""

    @classmethod
    def of(cls, given: Any) -> Any:
        """From a function, ``module:function`` or ``path/to/file.py:function``."""
        if callable(given):
            return cls._read(*_place_of(given))
        if not isinstance(given, str):
            return given
        source, _, function = given.rpartition(":")
        if source.endswith(".py"):
            path = Path(source).expanduser().absolute()
            if not path.is_file():
                raise ConfigError(f"There is no file {path}.")
            return cls._read(path.parent, path.stem, function)
        return cls.find(given)

    @classmethod
    def find(cls, name: str) -> Self:
        """Looks in the current folder and on Python's path, and nowhere that ``name`` could point to."""
        module, _, function = name.partition(":")
        if not (_MODULE.fullmatch(module) and function.isidentifier()):
            raise ConfigError(f"Expected 'module:function' or 'path/to/file.py:function', not {name!r}.")
        for root in (Path(folder).absolute() for folder in (os.curdir, *sys.path)):
            if code.file_of(module, root):
                return cls._read(root, module, function)
        raise ConfigError(
            f"There is no module {module!r} in the current folder or on Python's path. "
            f"Name its file, as in 'path/to/file.py:{function}'."
        )

    @classmethod
    def _read(cls, root: Path, module: str, function: str) -> Self:
        if (path := code.file_of(module, root)) is None:
            raise ConfigError(f"Python cannot import a file named {module}.py. Rename it.")
        files, own = code.gather(module, root), path.relative_to(root).as_posix()
        trees = code.essentials(files, function)
        _check_the_definition(trees[own], own, function)
        refuse_changed_variables(root, trees, function)
        digests = {name: code.digest(tree) for name, tree in trees.items()}
        return cls(name=f"{module}:{function}", digests=digests, files=files)

    def named(self, names: Iterable[str]) -> list[str]:
        """Those that the code mentions, outside its comments."""
        return [name for name in names if self._words.issuperset(re.findall(r"\w+", name))]

    @cached_property
    def _words(self) -> set[str]:
        return code.words(code.essentials(self.files, self.name.partition(":")[2]).values())


GivenFunction = Annotated[RowFunction, BeforeValidator(RowFunction.of)]


def _place_of(given: Callable[..., Any]) -> tuple[Path, str, str]:
    """The folder that its module is imported from, that module, and its name there."""
    inner = inspect.unwrap(given)
    namespace, name = getattr(inner, "__globals__", {}), getattr(inner, "__name__", "")
    path = Path(namespace.get("__file__") or "").absolute()
    if namespace.get(name) is not given or not path.is_file():
        raise ConfigError(
            "The cluster imports the row function from its file, so define it at the top level of a module: "
            "not inside a function or a class, as a lambda or a partial, or in a notebook."
        )
    module = getattr(namespace.get("__spec__"), "name", None) or namespace["__name__"]
    if namespace["__name__"] == "__main__" and not any(
        map(code.is_main_guard, ast.parse(path.read_bytes()).body)
    ):
        raise ConfigError(
            f"The cluster imports {path.name}, and would run all of it. Put what starts the job under "
            '`if __name__ == "__main__":`, or move the row function to a module of its own.'
        )
    # A script and a DAG file are loaded under names that are not their own.
    root = next((folder for folder in path.parents if code.file_of(module, folder) == path), None)
    return (root, module, name) if root else (path.parent, path.stem, name)


def _check_the_definition(tree: ast.Module, file: str, function: str) -> None:
    """One that the module imports or builds is checked by the driver, which can run it."""
    for node in tree.body:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name == function:
            where = f"{file}, line {node.lineno}: {function}"
            if isinstance(node, ast.FunctionDef) and not node.decorator_list:
                raise ConfigError(f"{where} is not async. Write `{SIGNATURE}`.")
            if node.returns is None:
                raise ConfigError(
                    f"{where} has no return annotation, which gives the answer's column its type. "
                    "Add one, such as `-> str` or a pydantic model."
                )
