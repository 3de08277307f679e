"""Describes what a program can rely on.

`PYTHONPATH=RELEASE python tests/released/surface.py` prints the snapshot of the release checked out there.
"""

import argparse
import dataclasses
import importlib
import inspect
import json
import pkgutil
import typing

from pydantic import BaseModel

from airflow_provider_rayllm.client.cli.main import COMMANDS
from airflow_provider_rayllm.errors import RowError
from airflow_provider_rayllm.runtime.transform.spec import TransformSpec
from airflow_provider_rayllm.spec.job import JobSpec
from airflow_provider_rayllm.status.metrics import PartitionMetrics
from airflow_provider_rayllm.status.summary import Projection, Summary

PACKAGE = "airflow_provider_rayllm"
PUBLIC_MODULES = [PACKAGE, f"{PACKAGE}.operators", f"{PACKAGE}.sensors", f"{PACKAGE}.hooks"]
# Airflow's database holds the class path and the arguments of a deferred task's trigger.
TRIGGERS = [f"{PACKAGE}.triggers.job.RayJobTrigger", f"{PACKAGE}.triggers.partition.PartitionTrigger"]


def surface():
    """Each entry is one promise: a name, with its default or position where it has one."""
    return dict(sorted([*names(), *settings(), *flags(), *keys(), *triggers(), *row_functions()]))


def names():
    for module in map(importlib.import_module, PUBLIC_MODULES):
        for name in module.__all__:
            value = getattr(module, name)
            yield f"name {module.__name__}.{name}", None
            if issubclass(value, BaseModel):
                for position, field in enumerate(value.positional):
                    yield f"position {name}({field})", position
            else:
                yield from methods(value)
                for field in getattr(value, "template_fields", ()):
                    yield f"templated {name}.{field}", None


def methods(owner):
    for name, method in inspect.getmembers(
        owner, lambda one: inspect.isfunction(one) or inspect.ismethod(one)
    ):
        if (owner.__name__, name) == ("LLM", "__init__"):  # only the job calls it
            continue
        if method.__module__.startswith(PACKAGE) and (name == "__init__" or not name.startswith("_")):
            for position, parameter in enumerate(inspect.signature(method).parameters.values()):
                where = f"{owner.__name__}.{name}({parameter.name})"
                yield f"argument {where}", None
                if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
                    yield f"position {where}", position
                if parameter.default is not parameter.empty:
                    yield f"default {where}", repr(parameter.default)


def settings():
    engine_config = importlib.import_module(PACKAGE).vLLMEngineConfig
    for model in {inner for outer in (JobSpec, TransformSpec, engine_config) for inner in models_in(outer)}:
        for name, field in model.model_fields.items():
            yield f"setting {model.__name__}.{name}", None
            for choice in choices_in(field.annotation):
                yield f"choice {model.__name__}.{name}={choice}", None
            if not field.is_required():
                default = field.get_default(call_default_factory=True)
                yield (
                    f"default {model.__name__}.{name}",
                    "{}" if isinstance(default, BaseModel) else repr(default),
                )


def models_in(annotation):
    if inspect.isclass(annotation) and issubclass(annotation, BaseModel):
        yield annotation
        inner = [field.annotation for field in annotation.model_fields.values()]
    else:
        inner = typing.get_args(annotation)
    for one in inner:
        yield from models_in(one)


def choices_in(annotation):
    if typing.get_origin(annotation) is typing.Literal:
        return typing.get_args(annotation)
    return [choice for inner in typing.get_args(annotation) for choice in choices_in(inner)]


def flags():
    commands = argparse.ArgumentParser().add_subparsers()
    for name in COMMANDS:
        importlib.import_module(f"{PACKAGE}.client.cli.{name}").add_parser(commands)
    for name, parser in commands.choices.items():
        for action in parser._actions:
            for flag in action.option_strings or [action.dest]:
                yield f"flag rayllm {name} {flag}", action.nargs


def keys():
    yield from ((f"key Summary.{name}", None) for name in Summary.model_fields)
    yield from ((f"key Projection.{name}", None) for name in Projection.model_fields)
    yield from ((f"key PartitionMetrics.{name}", None) for name in PartitionMetrics.__annotations__)


def triggers():
    for path in TRIGGERS:
        parameters = inspect.signature(pkgutil.resolve_name(path)).parameters.values()
        yield from ((f"trigger {path}({one.name})", None) for one in parameters)
        yield f"required {path}", [one.name for one in parameters if one.default is one.empty]


def row_functions():
    """What their author uses beside `LLM`."""
    yield f"name {PACKAGE}.errors.{RowError.__name__}", None
    answer = typing.get_type_hints(importlib.import_module(PACKAGE).LLM.generate)["return"]
    for name in {*dir(answer), *(field.name for field in dataclasses.fields(answer))}:
        if not name.startswith("_"):
            yield f"attribute LLM.generate().{name}", None


if __name__ == "__main__":
    print(json.dumps(surface(), indent=0))
