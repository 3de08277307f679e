"""Finds a variable of the row function's modules that was set from outside. Only their files travel."""

import ast
import os
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from airflow_provider_rayllm.errors import ConfigError
from airflow_provider_rayllm.spec import code

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_MUTATORS = {"add", "append", "clear", "extend", "insert", "pop", "remove", "setdefault", "sort", "update"}


def refuse_changed_variables(root: Path, trees: dict[str, ast.Module], function: str) -> None:
    namespaces = [vars(one) for one in list(sys.modules.values()) if type(one) is ModuleType]
    by_path = {
        os.path.abspath(path): one for one in namespaces if isinstance(path := one.get("__file__"), str)
    }
    own = {file: found for file in trees if (found := by_path.pop(os.path.abspath(root / file), None))}
    if not own:
        return
    changed = (
        f"{name} of {file}"
        for file, namespace in own.items()
        for name, value in _constants(trees, file, function)
        if type(live := namespace.get(name, value)) is not type(value) or live != value
    )
    if what := next(changed, None) or next(_assigned_by_others(by_path, list(own.values())), None):
        raise ConfigError(
            f"The variable {what} is set from outside, but the cluster imports the row function from its "
            "file, and would use the value there. Write the value in that file, or give it in "
            'runtime_env={"env_vars": ...} and read it from os.environ.'
        )


def _constants(trees: dict[str, ast.Module], file: str, function: str) -> Iterator[tuple[str, Any]]:
    """The literals that the code itself leaves as they are. A setter that it never calls is for others."""
    uses = (node for tree in trees.values() for node in ast.walk(tree))
    used = {
        function,
        *code.words(one for one in uses if isinstance(one, ast.Name | ast.Attribute | ast.alias)),
    }
    writes = Counter[str]()
    for name, top in ((name, top) for name, tree in trees.items() for top in tree.body):
        if not isinstance(top, ast.FunctionDef) or top.decorator_list or top.name in used:
            for node in filter(None, map(_written_by, ast.walk(top))):
                if name == file and isinstance(node, ast.alias) and node.name == "*":
                    return
                if name == file or not isinstance(node, ast.alias):
                    writes.update(code.words([node]))
    at_import = (top for tree in trees.values() for top in tree.body if not isinstance(top, _FUNCTIONS))
    reads = Counter(node.id for top in at_import for node in ast.walk(top) if isinstance(node, ast.Name))
    for top in trees[file].body:
        match top:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                with suppress(ValueError, TypeError):
                    # Whatever gets hold of a list or a dict can fill it.
                    if writes[name] == 1 and (isinstance(value, ast.Constant) or reads[name] == 1):
                        yield name, ast.literal_eval(value)


def _written_by(node: ast.AST) -> ast.AST | None:
    if isinstance(node, ast.Attribute) and node.attr in _MUTATORS:
        return node.value
    is_a_target = isinstance(getattr(node, "ctx", None), ast.Store | ast.Del)
    return node if isinstance(node, ast.alias) or (is_a_target and not isinstance(node, ast.Tuple)) else None


def _assigned_by_others(others: dict[str, dict[str, Any]], own: list[dict[str, Any]]) -> Iterator[str]:
    """Such as ``steps.LIMIT = 5``, which only the text shows where the module computes its own value."""
    for path, namespace in others.items():
        if any(folder in path for folder in code.INSTALLED):
            continue
        modules = {name: one for name, one in list(namespace.items()) if type(one) is ModuleType}
        names = {name for name, module in modules.items() if any(vars(module) is one for one in own)}
        with suppress(OSError, SyntaxError, ValueError):
            nodes = ast.walk(ast.parse(Path(path).read_bytes())) if names else ()
            for node in (one for one in nodes if isinstance(one, ast.Attribute | ast.Subscript)):
                if (
                    isinstance(node.ctx, ast.Store)
                    and (target := ast.unparse(node)).partition(".")[0] in names
                ):
                    yield f"{target} ({Path(path).name}, line {node.lineno})"
