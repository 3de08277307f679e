"""Reads a module and those beside it that it imports, as text. Nothing here runs them."""

import ast
import hashlib
import importlib.util
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import Any, TypeGuard

from airflow_provider_rayllm.errors import ConfigError

_OURS = __name__.partition(".")[0]
INSTALLED = ("site-packages", "dist-packages")
_AIRFLOW_SIDE = re.compile(rf"(airflow|{_OURS}\.(operators|sensors|hooks|triggers|plugin))(\.|$)")
_MAIN_GUARDS = ("__name__ == '__main__'", "'__main__' == __name__")


def file_of(module: str, root: Path) -> Path | None:
    place = root.joinpath(*module.split("."))
    return next((one for one in (place / "__init__.py", Path(f"{place}.py")) if one.is_file()), None)


def parse(source: str, name: str) -> ast.Module:
    """Without what runs only when the file is a script, which it never is on the cluster."""
    try:
        tree = ast.parse(source, name)
    except SyntaxError as error:
        raise ConfigError(f"{name}, line {error.lineno}: {error.msg}") from None
    for node in filter(is_main_guard, tree.body):
        node.body = []
    tree.body = [node for node in tree.body if not is_main_guard(node) or node.orelse]
    return tree


def is_main_guard(node: ast.stmt) -> TypeGuard[ast.If]:
    return isinstance(node, ast.If) and ast.unparse(node.test) in _MAIN_GUARDS


def gather(module: str, root: Path) -> dict[str, str]:
    """The text of each file, by its path below ``root``."""
    files: dict[str, str] = {}
    wanted, package = [module], module.partition(".")[0]
    while wanted:
        name = wanted.pop()
        top, parent = name.partition(".")[0], name.rpartition(".")[0]
        if top == _OURS or (root.name in INSTALLED and top != package):
            continue
        wanted += filter(None, [parent])
        path = file_of(name, root)
        if path is None or (relative := path.relative_to(root).as_posix()) in files:
            continue
        try:
            files[relative] = importlib.util.decode_source(path.read_bytes())
        except (OSError, SyntaxError, UnicodeError) as error:
            raise ConfigError(f"Cannot read {path}: {error}") from None
        tree = parse(files[relative], relative)
        for node in ast.walk(tree):
            for imported in _imports(node, name if path.name == "__init__.py" else parent):
                if node in tree.body and _AIRFLOW_SIDE.match(imported):
                    raise ConfigError(
                        f"{relative} imports Airflow, which the cluster does not have. "
                        "Move the row function, and what it uses, to a module beside the DAG file that "
                        "imports no Airflow, and import it from there."
                    )
                wanted.append(imported)
    return dict(sorted(files.items()))


def found_elsewhere(files: dict[str, str], search_path: Iterable[str]) -> dict[str, str]:
    """The user's modules on ``search_path`` that ``files`` import, such as those of Airflow's plugins."""
    roots, found = [Path(folder).absolute() for folder in search_path], dict[str, str]()
    installed, seen, unread = cache(_installed_files), set[str](), list(files.items())
    while unread:
        for name in set(_modules_named(*unread.pop())) - seen:
            seen.add(name)
            root, path = next(((one, file) for one in roots if (file := file_of(name, one))), (None, None))
            if root is None or path is None or set(root.parts) & set(INSTALLED):
                continue
            relative = path.relative_to(root).as_posix()
            if relative in files or relative in installed(root):
                continue
            with suppress(OSError, SyntaxError, UnicodeError, ConfigError):  # Python cannot import it either
                parse(text := importlib.util.decode_source(path.read_bytes()), relative)
                found[relative] = text
                unread.append((relative, text))
    return found


def _modules_named(file: str, text: str) -> Iterator[str]:
    """With the packages above them, and without Python's and ours."""
    for node in ast.walk(parse(text, file)):
        for steps in (name.split(".") for name in _imports(node, ".".join(file.split("/")[:-1]))):
            if steps[0] != _OURS and steps[0] not in sys.stdlib_module_names:
                yield from accumulate(steps, "{}.{}".format)


def _installed_files(root: Path) -> set[str]:
    """What ``pip install --target`` has put there."""
    records = (record.read_text(errors="replace") for record in root.glob("*.dist-info/RECORD"))
    return {line.partition(",")[0] for record in records for line in record.splitlines()}


def _imports(node: ast.AST, package: str) -> Iterator[str]:
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        steps = package.split(".")[: package.count(".") + 2 - node.level] if node.level else []
        for alias in node.names:
            yield ".".join(filter(None, [*steps, node.module, alias.name]))


def essentials(files: dict[str, str], function: str) -> dict[str, ast.Module]:
    """What can change an answer, which comments and layout cannot.

    Docstrings reach the model in schemas and tools, so they count, except a module's and ``function``'s.
    """
    trees = {name: parse(text, name) for name, text in files.items()}
    reads_docstrings = words(trees.values()) & {"__doc__", "getdoc"}
    for node in (node for tree in trees.values() for node in ast.walk(tree)):
        if not isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            continue
        match node.body:
            case [ast.Expr(ast.Constant(str(text)) as docstring), *rest]:
                docstring.value = " ".join(text.split())
                if not reads_docstrings and getattr(node, "name", function) == function:
                    node.body = rest
    return trees


def digest(tree: ast.Module) -> str:
    """The same on every version of Python, unlike that of `ast.dump`."""
    return hashlib.sha256(ascii(_plain(tree)).encode()).hexdigest()[:16]


def _plain(node: Any) -> Any:
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.AST):  # each Python adds fields, which older code leaves empty
        fields = [(name, _plain(value)) for name, value in ast.iter_fields(node) if value not in (None, [])]
        return type(node).__name__, fields
    return [_plain(item) for item in node] if isinstance(node, list) else node


def words(trees: Iterable[ast.AST]) -> set[str]:
    """The identifiers, and the words of the strings."""
    values = (value for tree in trees for node in ast.walk(tree) for _, value in ast.iter_fields(node))
    return {word for value in values if isinstance(value, str) for word in re.findall(r"\w+", value)}
