"""Word's automatic numbers, such as "4.2" or "Article IV", by which a text refers to its own clauses."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from xml.etree.ElementTree import Element

_ROMAN = (
    *((1000, "m"), (900, "cm"), (500, "d"), (400, "cd"), (100, "c"), (90, "xc")),
    *((50, "l"), (40, "xl"), (10, "x"), (9, "ix"), (5, "v"), (4, "iv"), (1, "i")),
)
_MOST_IN_LETTERS = 3999
_PLACE = re.compile("%([1-9])")


@dataclass(frozen=True)
class _Level:
    pattern: str
    format: str
    start: int
    style: str | None
    restarts_after: int
    """Only an item of one of that many first levels starts this one anew."""
    is_all_decimal: bool


class Numbering:
    def __init__(self, numbering: Element, styles: Element) -> None:
        self._styles = {_attribute(one, "styleId"): one for one in styles.iterfind("{*}style")}
        self._lists = {_attribute(one, "numId"): one for one in numbering.iterfind("{*}num")}
        self._schemes = {
            _attribute(one, "abstractNumId"): one for one in numbering.iterfind("{*}abstractNum")
        }
        self._begun = dict[str, tuple[dict[int, _Level], dict[int, int], dict[int, int]]]()
        self._counts = dict[Element, dict[int, int]]()

    def spell_out(self, element: Element) -> None:
        """Puts each paragraph's number before its text."""
        if element.tag.endswith("}p") and (label := self._next_label(element)):
            element.insert(0, text := Element("t"))
            text.text = f"{label} "
        for child in element:
            if not child.tag.endswith("}Fallback"):  # which repeats a text box
                self.spell_out(child)

    def _next_label(self, paragraph: Element) -> str:
        if any(paragraph.find(f"{{*}}pPr/{{*}}rPr/{{*}}{gone}") is not None for gone in ("del", "moveFrom")):
            return ""
        chain = list(self._with_its_styles(paragraph))
        name, depth = (
            next(filter(None, (_value(one, "pPr", "numPr", key) for one in chain)), "")
            for key in ("numId", "ilvl")
        )
        if name not in self._lists:
            return ""
        if name not in self._begun:
            self._begun[name] = self._begin(self._lists[name])
        levels, counts, restarts = self._begun[name]
        styles = [_attribute(one, "styleId") for one in chain[1:]]
        at = int(depth) if depth else next((at for at, one in levels.items() if one.style in styles), 0)
        if (level := levels.get(at)) is None:
            return ""
        for above in range(at):
            counts.setdefault(above, levels.get(above, level).start)
        counts[at] = restarts.pop(at, counts.get(at, level.start - 1) + 1)
        for below in [one for one in counts if one > at and at < levels.get(one, level).restarts_after]:
            del counts[below]

        def number(place: re.Match[str]) -> str:
            of = levels.get(index := int(place[1]) - 1, level)
            return _spelled(counts.get(index, of.start), "decimal" if level.is_all_decimal else of.format)

        return "" if level.format == "bullet" else _PLACE.sub(number, level.pattern).strip()

    def _with_its_styles(self, paragraph: Element) -> Iterator[Element]:
        yield paragraph
        name, seen = _value(paragraph, "pPr", "pStyle"), set[str]()
        while name and name in self._styles and name not in seen:
            seen.add(name)
            yield self._styles[name]
            name = _value(self._styles[name], "basedOn")

    def _begin(self, own: Element) -> tuple[dict[int, _Level], dict[int, int], dict[int, int]]:
        """Its levels, the counts that it shares with its scheme's other lists, and its restarts."""
        scheme = self._schemes.get(_value(own, "abstractNumId"), own)
        if link := _value(scheme, "numStyleLink"):
            scheme = next((one for one in self._schemes.values() if _value(one, "styleLink") == link), scheme)
        found = [*scheme.iterfind("{*}lvl"), *own.iterfind("{*}lvlOverride/{*}lvl")]
        levels, restarts = {int(_attribute(one, "ilvl") or 0): _level(one) for one in found}, {}
        for one in own.iterfind("{*}lvlOverride"):
            if (start := _value(one, "startOverride")) and (
                at := int(_attribute(one, "ilvl") or 0)
            ) in levels:
                levels[at], restarts[at] = replace(levels[at], start=int(start)), int(start)
        return levels, self._counts.setdefault(scheme, {}), restarts


def _level(element: Element) -> _Level:
    return _Level(
        _value(element, "lvlText") or "",
        _value(element, "numFmt") or "decimal",
        int(_value(element, "start") or 0),
        _value(element, "pStyle"),
        int(_value(element, "lvlRestart") or 9),
        element.find("{*}isLgl") is not None and _value(element, "isLgl") not in ("0", "false"),
    )


def _spelled(number: int, format: str) -> str:
    """In digits, if the format is of another script or in words."""
    if format.endswith(("Letter", "Roman")) and 0 < number <= _MOST_IN_LETTERS:
        text = _roman(number) if format.endswith("Roman") else _letters(number)
        return text.upper() if format.startswith("upper") else text
    return {"none": "", "bullet": "", "decimalZero": f"{number:02}"}.get(format, str(number))


def _letters(number: int) -> str:
    rounds, letter = divmod(number - 1, 26)
    return chr(ord("a") + letter) * (rounds + 1)


def _roman(number: int) -> str:
    return next((sign + _roman(number - worth) for worth, sign in _ROMAN if worth <= number), "")


def _attribute(element: Element, name: str) -> str | None:
    return next((value for key, value in element.items() if key.rpartition("}")[2] == name), None)


def _value(element: Element, *path: str) -> str | None:
    found = element.find("/".join(f"{{*}}{name}" for name in path))
    return None if found is None else _attribute(found, "val")
