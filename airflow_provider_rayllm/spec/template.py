"""Prompt templates: ``{name}`` is a column, ``{name.field}`` or ``{name[0]}`` a part, and the rest text."""

import re
from collections.abc import Callable, Collection

# A name starts with a letter, so a JSON example such as {"a": 1} needs no escaping.
NAME = r"[^\W\d](?:[\w \-]*\w)?"
_ITEM = re.compile(rf"""\.\d+|\[(?:-?\d+|{NAME}|"{NAME}"|'{NAME}')\]""")
_STEP = re.compile(r"[.\[]?[^.\[]+")
_PLACEHOLDER = re.compile(
    rf"(?P<escape>\\)?(?<!\{{)\{{(?P<name>{NAME}(?:\.(?!__){NAME}|{_ITEM.pattern})*)\}}"
)


class Template:
    r"""``{{ x }}`` and ``{{x}}`` stay as they are, and ``\{x}`` gives ``{x}``."""

    def __init__(self, text: str) -> None:
        self.text = text
        found = (match["name"] for match in _PLACEHOLDER.finditer(text) if not match["escape"])
        self.names = tuple(dict.fromkeys(found))

    def render(self, value_of: Callable[[str], str], known: Collection[str] | None = None) -> str:
        """Fill in the names in one pass, so that braces in a value are never read as a template.

        Given ``known``, a placeholder that does not start with one of these names is text.
        """

        def fill(match: re.Match[str]) -> str:
            if known is not None and match["name"] not in known and root_of(match["name"]) not in known:
                return match[0]
            return match[0][1:] if match["escape"] else value_of(match["name"])

        return _PLACEHOLDER.sub(fill, self.text)

    def fills_items(self, variables: Collection[str], takes_columns: bool) -> bool:
        """Whether an item, which was text to release 7d99990, changes the prompt whatever the row."""
        return any(
            names_an_item(match["name"])
            and (root_of(match["name"]) in variables or (takes_columns and match["escape"]))
            for match in _PLACEHOLDER.finditer(self.text)
        )


def root_of(name: str) -> str:
    return name.partition(".")[0].partition("[")[0]


def names_an_item(name: str) -> bool:
    return bool(_ITEM.search(name))


def paths_of(name: str) -> list[tuple[str, ...]]:
    """Each way to read it as a column and the steps within that, with the longest column first."""
    steps = _STEP.findall(name)
    return [
        ("".join(steps[:length]), *(step.strip(".[]\"'") for step in steps[length:]))
        for length in range(len(steps), 0, -1)
    ]
