"""Writes docs/settings.md from the fields of the job's spec and their docstrings. `make docs` runs it."""

import ast
import inspect
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from datetime import date
from functools import cache
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from airflow_provider_rayllm.spec.base import Effect, Settings
from airflow_provider_rayllm.spec.checkpoint import CheckpointSettings
from airflow_provider_rayllm.spec.engine import EngineSettings
from airflow_provider_rayllm.spec.inference import InferenceSpec
from airflow_provider_rayllm.spec.job import BudgetSettings, JobSpec
from airflow_provider_rayllm.spec.pool import PoolSettings
from airflow_provider_rayllm.spec.reply import ReplySettings
from airflow_provider_rayllm.spec.row_function import RowFunction
from airflow_provider_rayllm.spec.runtime_env import Environment
from airflow_provider_rayllm.spec.sampling import SamplingParams
from airflow_provider_rayllm.spec.selection import Selection
from airflow_provider_rayllm.spec.sink import SinkSettings
from airflow_provider_rayllm.spec.source import SourceSettings
from airflow_provider_rayllm.spec.step import Step

DOCS = Path(__file__).parents[1] / "docs"

INTRODUCTION = """\
<!-- Written by `make docs`. To change a setting's text, edit its docstring in spec/. -->

# Settings

Use this page to look up a setting of a job. The operator's arguments, the YAML file of `rayllm run --config`
and [`VLLMBatchInferencer`](workloads/python-api.md) share these names, and the operator adds
[a few of its own](operator.md#arguments). A linked name leads to the setting's guide, and `None`
stands for its default.

```yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
input_path: dags/data/tickets
output_path: /tmp/replies
input_column: question
system_prompt: Be brief.
template: "Customer: {input}"
sampling_params: {temperature: 0, max_tokens: 64}
```

In YAML, `01234` and `12:30` stay text, and so do `yes`, `no`, `on` and `off`, except as a setting's own
value. A number such as `3.10` keeps its digits in `template_vars`, `labels` and filters on equality.

The column **Changes** tells you whether you can change a setting once a job has stored answers:

- **answers**: the stored answers become [stale](reruns.md#what-a-run-finds), unless only their layout
  changes.
- **engine**: only the number, size or place of the engines changes.
- **run**: only the course of the run changes, such as which rows it takes or how long it waits.
"""
NESTED = """\
## Nested settings

Write each of these as a mapping. Those among the [public names](reference.md#public-names) can also be
imported as classes. For stored answers, a field counts as the setting that holds it does, unless its line
says otherwise.
"""

# Each field is listed under the class that declares it.
SECTIONS = {
    "The model": [EngineSettings],
    "Input, output and reruns": [SourceSettings, SinkSettings, CheckpointSettings, BudgetSettings],
    "Which rows and columns": [Selection],
    "What is asked for each row": [Step, ReplySettings, InferenceSpec],
    "Workers": [PoolSettings, Environment],
}
EFFECTS = {Effect.CHANGES_ANSWERS: "answers", Effect.SIZES_THE_ENGINE: "engine", Effect.STEERS_THE_RUN: "run"}
OTHER_EFFECTS = {
    Effect.CHANGES_ANSWERS: "It changes answers.",
    Effect.SIZES_THE_ENGINE: "It only sizes the engine.",
    Effect.STEERS_THE_RUN: "It changes no answer.",
}
TYPES = {
    str: "text",
    int: "integer",
    float: "number",
    bool: "boolean",
    date: "date",
    dict: "mapping",
    RowFunction: "function or text",
}


def page() -> str:
    parts, nested = [INTRODUCTION], {}
    for title, classes in SECTIONS.items():
        names = [name for kind in classes for name in kind.__annotations__ if name in JobSpec.model_fields]
        rows = [cells(JobSpec, name) for name in names]
        for row, name in zip(rows, names, strict=True):
            row.insert(-1, EFFECTS[JobSpec.declared_effect(name) or Effect.CHANGES_ANSWERS])
        parts += [f"## {title}\n", table(["Setting", "Type", "Default", "Changes", "Meaning"], rows)]
        nested |= dict(classes_below(JobSpec, names))
    parts.append(NESTED)
    first_with: dict[tuple[type, str], str] = {}
    for kind, effect in nested.items():
        parts += [f"### {kind.__name__}\n", f"{prose(kind.__doc__)}\n", *fields(kind, effect, first_with)]
    return "\n".join(parts)


def fields(kind: type[Settings], outer: Effect, first_with: dict[tuple[type, str], str]) -> Iterator[str]:
    """Fields that an earlier class shares, and those that vLLM explains, are only named."""
    rows, only_named = [], defaultdict(list)
    for name in kind.model_fields:
        owner = next(base for base in kind.__mro__ if name in inspect.get_annotations(base))
        if (first := first_with.setdefault((owner, name), kind.__name__)) != kind.__name__:
            only_named[f"[{first}](#{first.lower()})"].append(f"`{name}`")
        elif kind is SamplingParams and name not in docstrings(kind):
            only_named["vLLM"].append(f"`{name}`")
        else:
            rows.append(cells(kind, name))
            if (effect := kind.declared_effect(name) or outer) != outer:
                rows[-1][-1] += f" {OTHER_EFFECTS[effect]}"
    yield table(["Setting", "Type", "Default", "Meaning"], rows)
    for place, names in only_named.items():
        yield f"It also takes {listed(names, 'and')}, as in {place}.\n"


def cells(kind: type[Settings], name: str) -> list[str]:
    """A docstring that ends in "See docs/page.md." makes the name a link to that page."""
    if (text := docstrings(kind).get(name)) is None:
        raise ValueError(f"{kind.__name__}.{name} has no docstring. Write one below the field.")
    guide = re.search(r"\s+See\s+docs/(\S+)\.$", text)
    field = kind.model_fields[name]
    default = field.get_default(call_default_factory=True)
    is_empty = isinstance(default, Settings) or default in (None, "", [], {})
    return [
        f"[`{name}`]({guide[1]})" if guide else f"`{name}`",
        type_name(field.annotation),
        "required" if field.is_required() else "" if is_empty else f"`{default}`",
        prose(text[: guide.start()] if guide else text),
    ]


def table(header: list[str], rows: list[list[str]]) -> str:
    first, *rest = (f"| {' | '.join(row)} |\n" for row in [header, *rows])
    return first + "|---" * len(header) + "|\n" + "".join(rest)


def listed(names: list[str], word: str) -> str:
    return f" {word} ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


@cache
def docstrings(kind: type[Settings]) -> dict[str, str]:
    """Python keeps no docstring of a field, and pydantic would read the source whenever a DAG is parsed."""
    texts = {}
    for base in reversed(kind.__mro__[: kind.__mro__.index(Settings)]):
        for pair in itertools.pairwise(ast.parse(inspect.getsource(base)).body[0].body):
            match pair:
                case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                    texts[name] = text
    return texts


def classes_below(kind: type[Settings], names: list[str]) -> Iterator[tuple[type[Settings], Effect]]:
    """Each with the effect of the field that holds it, which counts where its own fields declare none."""
    for name in names:
        found = members(kind.model_fields[name].annotation)
        found += [item for one in found if get_origin(one) is list for item in members(get_args(one)[0])]
        for member in found:
            if is_nested(member):
                yield member, kind.declared_effect(name) or Effect.CHANGES_ANSWERS
                yield from classes_below(member, list(member.model_fields))


def members(annotation: Any) -> list[Any]:
    """The types that a value may have, but for ``None``."""
    if get_origin(annotation) is Annotated:
        return members(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return [member for inner in get_args(annotation) for member in members(inner)]
    return [] if annotation is NoneType else [annotation]


def is_nested(member: Any) -> bool:
    return isinstance(member, type) and issubclass(member, Settings) and member not in TYPES


def type_name(annotation: Any) -> str:
    names = []
    for member in members(annotation):
        origin, inner = get_origin(member) or member, get_args(member)
        if origin is Literal:
            names += [f"`{value}`" for value in inner]
        elif origin is list:
            names.append(f"list of {TYPES[inner[0]]}s" if inner[0] in TYPES else "list")
        elif origin is tuple:
            names.append(f"pair of {type_name(inner[0])}s")
        else:
            names.append(
                f"[{origin.__name__}](#{origin.__name__.lower()})" if is_nested(origin) else TYPES[origin]
            )
    return listed(names, "or")


def prose(docstring: str) -> str:
    """On one line, and with a link, by its title, to each page that it names."""

    def link(named: re.Match[str]) -> str:
        title = (DOCS / named[1]).read_text().partition("\n")[0].removeprefix("# ")
        return f"[{title}]({named[1]}{named[2] or ''})"

    return re.sub(r"docs/([\w/-]+\.md)(#[\w-]+)?", link, " ".join(docstring.replace("``", "`").split()))


if __name__ == "__main__":
    (DOCS / "settings.md").write_text(page())
