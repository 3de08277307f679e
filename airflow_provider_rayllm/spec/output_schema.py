"""The JSON schema of a pydantic model, which is all of it that reaches the cluster."""

import json
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema

# What pydantic's own schema leaves out: an empty default_factory's value, and which union is a Decimal.
EMPTY_DEFAULT, DECIMAL = "x-rayllm-default", "x-rayllm-decimal"


class _WithMarks(GenerateJsonSchema):
    def decimal_schema(self, schema: Any) -> dict[str, Any]:
        found = super().decimal_schema(schema)
        return found | {"anyOf": [one | {DECIMAL: True} for one in found["anyOf"]]}

    def default_schema(self, schema: Any) -> dict[str, Any]:
        factory = schema.get("default_factory")
        return super().default_schema(schema) | (
            {EMPTY_DEFAULT: factory()} if factory in (list, dict) else {}
        )


def as_the_model_gets_it(schema: Any) -> Any:
    if isinstance(schema, dict):
        return {
            name: as_the_model_gets_it(one)
            for name, one in schema.items()
            if name not in (EMPTY_DEFAULT, DECIMAL)
        }
    return list(map(as_the_model_gets_it, schema)) if isinstance(schema, list) else schema


def json_schema_of(given: Any) -> Any:
    if not (isinstance(given, type) and issubclass(given, BaseModel)):
        return json.loads(given) if isinstance(given, str) else given
    schema = given.model_json_schema(schema_generator=_WithMarks)
    if names := sorted(set(_own_code(given.__pydantic_core_schema__))):
        raise ValueError(
            f"output_schema: only the JSON schema of {given.__name__} reaches the cluster, so "
            f"{', '.join(names)} would not run. Use constraints such as Field(ge=0) and plain defaults, or "
            f"validate in a row_function. To do without, give {given.__name__}.model_json_schema()."
        )
    return schema


def _own_code(node: Any) -> Iterator[str]:
    """Validators and default factories."""
    if isinstance(node, dict):
        for code in (node.get("function"), node.get("default_factory")):
            module = getattr(code, "__module__", None) or ""
            if callable(code) and code not in (list, dict) and not module.startswith("pydantic"):
                yield getattr(code, "__name__", repr(code))
        node = [item for name, item in node.items() if name not in ("serialization", "metadata", "default")]
    for item in node if isinstance(node, list | tuple) else ():
        yield from _own_code(item)
