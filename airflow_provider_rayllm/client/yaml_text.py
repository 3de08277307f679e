"""Settings in YAML. PyYAML follows YAML 1.1, where ``01234`` is 668, ``NO`` false and ``12:30`` 750."""

import re
from typing import Any

import yaml

_TAG = "tag:yaml.org,2002:"
_OTHER_BASE = re.compile(r"[-+]?0[\d_]+|.*:.*")
_EXPONENT = re.compile(r"[-+]?\d+[eE][-+]\d+")
_COMPARED_OR_SHOWN = {"filters", "template_vars", "labels"}


def load_yaml(text: str | bytes) -> Any:
    """Raises `yaml.YAMLError`."""
    loader = yaml.SafeLoader(text)
    if (node := loader.get_single_node()) is None:
        return None
    _keep_texts(node, None, is_the_top=True)
    return loader.construct_document(node)


def _keep_texts(
    node: Any, setting: str | None, takes_a_switch: bool = False, is_the_top: bool = False
) -> None:
    """``setting`` is the one around ``node`` that takes any value, and for which its spelling counts."""
    if node.id == "mapping":
        seen = set()
        for key, value in node.value:
            name = str(key.value)
            if name in seen:  # YAML would keep the last one without a word
                raise yaml.YAMLError(f"line {key.start_mark.line + 1}: {name} is given twice. Keep one.")
            seen.add(name)
            _keep_texts(key, None)
            inner = name if is_the_top and name in _COMPARED_OR_SHOWN else setting
            _keep_texts(value, inner, takes_a_switch=not inner and name != "const")
    elif node.id == "sequence":
        is_ordered = setting == "filters" and any(one.value in ("<", "<=", ">", ">=") for one in node.value)
        for item in node.value:
            _keep_texts(item, None if is_ordered else setting)
    elif not node.style:
        node.tag = _TAG + _kind(node.tag.removeprefix(_TAG), node.value, setting, takes_a_switch)


def _kind(kind: str, text: str, setting: str | None, takes_a_switch: bool) -> str:
    if kind == "bool":
        is_text = not takes_a_switch and text.lower() not in ("true", "false")
    elif kind in ("int", "float"):
        is_text = bool(_OTHER_BASE.fullmatch(text) or (setting and str(yaml.safe_load(text)) != text))
    elif kind == "str" and not setting and _EXPONENT.fullmatch(text):
        return "float"
    else:
        is_text = kind == "value" or (kind == "timestamp" and setting in ("template_vars", "labels"))
    return "str" if is_text else kind
