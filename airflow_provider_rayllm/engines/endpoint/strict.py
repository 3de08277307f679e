"""OpenAI holds an answer only to a strict schema: one whose objects have all their fields, and no others."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

Schema = dict[str, Any]

# Beside these, closing an object or requiring its fields would change what the schema allows.
_NOT_STRICT = {"allOf", "oneOf", "not", "if", "patternProperties", "dependentRequired", "dependentSchemas"}
_NOT_STRICT |= {"dependencies", "minProperties", "maxProperties", "unevaluatedProperties", "prefixItems"}


def schema_of_labels(labels: Iterable[str]) -> Schema:
    label = {"type": "string", "enum": list(labels)}
    return {
        "type": "object",
        "properties": {"label": label},
        "required": ["label"],
        "additionalProperties": False,
    }


def strict_form(schema: Schema) -> Schema | None:
    """A field that may be left out may be null instead. ``None`` if the schema has no such form."""
    with suppress(ValueError, TypeError, AttributeError, RecursionError):  # a row's schema can hold anything
        if schema.get("type") == "object":
            return _strict(schema)
    return None


def _strict(schema: Schema) -> Schema:
    if schema.keys() & _NOT_STRICT or not schema.keys() & {"type", "$ref", "anyOf", "enum", "const"}:
        raise ValueError
    strict = {keyword: value for keyword, value in schema.items() if keyword != "default"}
    for keyword in schema.keys() & {"properties", "$defs", "definitions"}:
        strict[keyword] = {name: _strict(one) for name, one in schema[keyword].items()}
    if "items" in schema:
        strict["items"] = _strict(schema["items"])
    if "anyOf" in schema:
        strict["anyOf"] = list(map(_strict, schema["anyOf"]))
    elif "$ref" in strict and len(strict) > 1:  # nothing may stand beside it
        strict["anyOf"] = [{"$ref": strict.pop("$ref")}]
    if "properties" in schema or "object" in schema.get("type", ()):
        fields, required = strict.get("properties", {}), set(schema.get("required", ()))
        is_a_mapping = schema.get("additionalProperties", not fields) is not False
        if is_a_mapping or required - fields.keys() or "anyOf" in strict:
            raise ValueError
        strict["properties"] = {
            name: one if name in required else _or_null(one) for name, one in fields.items()
        }
        strict["additionalProperties"] = False
        if required != fields.keys() or "required" not in strict:
            strict["required"] = list(fields)
    return strict


def _or_null(schema: Schema) -> Schema:
    has_null = any("null" in one.get("type", ()) for one in schema.get("anyOf", [schema]))
    return schema if has_null else {"anyOf": [schema, {"type": "null"}]}


def without_added_nulls(text: str, schema: Schema) -> str:
    """An answer to the strict form, as one to ``schema``."""
    import jsonschema
    from referencing import Registry

    def paths(errors: Iterable[Any]) -> Iterator[tuple[Any, ...]]:
        for error in errors:
            if error.instance is None and error.absolute_path and isinstance(error.absolute_path[-1], str):
                yield tuple(error.absolute_path)
            yield from paths(error.context)

    with suppress(Exception):  # the task checks the answer, and says what is wrong with it
        value = json.loads(text)
        validator = jsonschema.validators.validator_for(schema)(schema, registry=Registry())
        for *steps, name in (added := set(paths(validator.iter_errors(value)))):
            holder = value
            for step in steps:
                holder = holder[step]
            del holder[name]
        if added and validator.is_valid(value):
            return json.dumps(value, ensure_ascii=False)
    return text


def label_in(text: str) -> str:
    """Of an answer to `schema_of_labels`. Any other text is left as it is."""
    with suppress(ValueError, RecursionError):
        match json.loads(text):
            case {"label": str(label)}:
                return label
    return text
