"""The type of a JSON column, widened value by value.

A shape is a name from ``_SCALARS``, a list that holds its items' shape, or a dict of shapes.
"""

from typing import Any

import pyarrow as pa

from airflow_provider_rayllm.io.sources.files import limits
from airflow_provider_rayllm.io.sources.files.widening import EXACT_IN_FLOAT, LONG

Shape = Any

# A "long" is an integer that a float would round.
_SCALARS = {
    None: pa.null(),
    "bool": pa.bool_(),
    "int": pa.int64(),
    "long": pa.int64(),
    "float": pa.float64(),
    "text": pa.string(),
}
_WIDER = {
    ("int", "long"): "long",
    ("long", "int"): "long",
    ("int", "float"): "float",
    ("float", "int"): "float",
}


def widen(shape: Shape, value: Any, depth: int = 0) -> Shape:
    """The narrowest shape that holds ``value`` too. Lists and dicts are changed in place."""
    if value is None or shape == "text":
        return shape
    kind = type(value)
    if kind is dict or kind is list:
        if depth >= limits.MAX_TYPED_DEPTH or not (shape is None or type(shape) is kind):
            return "text"
        if kind is list:
            item_shape = shape[0] if shape else None
            for item in value:
                item_shape = widen(item_shape, item, depth + 1)
            return [item_shape]
        shape = shape or {}
        for key, item in value.items():
            shape[key] = widen(shape.get(key), item, depth + 1)
        return shape if len(shape) <= limits.MAX_TYPED_KEYS else "text"
    if kind is int:
        own = "int" if abs(value) <= EXACT_IN_FLOAT else "long" if -(2**63) <= value < 2**63 else "text"
    else:
        own = "float" if kind is float else "bool" if kind is bool else "text"
    if shape is None or shape == own:
        return own
    return _WIDER.get((shape, own), "text") if isinstance(shape, str) else "text"


def field_of(name: str, shape: Shape) -> pa.Field:
    if isinstance(shape, dict):
        return pa.field(name, pa.struct([field_of(key, item) for key, item in shape.items()]))
    if isinstance(shape, list):
        return pa.field(name, pa.list_(field_of("element", shape[0])))
    return pa.field(name, _SCALARS[shape], metadata=LONG if shape == "long" else None)
