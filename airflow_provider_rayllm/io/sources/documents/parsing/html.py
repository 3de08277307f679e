"""The text of an HTML page, with a line for each row of a table and tabs between its cells."""

import codecs
import re
from contextlib import suppress

from selectolax.lexbor import LexborHTMLParser, LexborNode

from airflow_provider_rayllm.io.sources.documents.parsing.text import decoded

_CHARSET = re.compile(rb"""<(?:meta[^>]+charset|\?xml[^>]+encoding)\s*=\s*["']?([\w-]+)""", re.I)
_PARAGRAPHS = (
    "address article aside blockquote dl figure h1 h2 h3 h4 h5 h6 hr ol p pre section table title ul"
)
_LINES = """br button caption center dd details dialog div dt fieldset figcaption footer form header label
    legend li main nav noscript option summary text textarea tr"""
# Stand-ins for line ends and tabs, which outlast the folding of white space.
_PARAGRAPH, _LINE, _CELL = "\ud800", "\ud801", "\ud802"
_KEPT = {ord(" "): "\ud803", ord("\t"): "\ud804", ord("\n"): "\ud805"}
_AROUND = dict.fromkeys(_PARAGRAPHS.split(), _PARAGRAPH) | dict.fromkeys(_LINES.split(), _LINE)
_SPACE = re.compile(r"[ \t\n\r\f]{2,}|[\t\n\r\f]")
_BREAK = re.compile(f"[{_PARAGRAPH}-{_CELL}][ {_PARAGRAPH}-{_CELL}]*")


def html_text(data: bytes, encoding: str | None) -> str:
    text = _marked_text(decoded(data, _declared_encoding(data) or encoding))
    text = _BREAK.sub(_spelled_out, _SPACE.sub(" ", text)).replace(" \n", "\n").replace(" \t", "\t")
    for character, stand_in in _KEPT.items():
        text = text.replace(stand_in, chr(character))
    return text.strip()


def _declared_encoding(data: bytes) -> str | None:
    with suppress(LookupError):
        if found := _CHARSET.search(data, 0, 4096):
            if (name := codecs.lookup(found[1].decode()).name).startswith("utf"):
                return None  # the bytes tell, and templates say so whatever the file is saved as
            return "cp1252" if name in ("iso8859-1", "ascii") else name  # as browsers do
    return None


def _marked_text(html: str) -> str:
    pieces = list[str]()
    waiting: list[tuple[LexborNode | str | None, bool]] = [(LexborHTMLParser(html).root, False)]
    while waiting:  # pages can nest deeper than Python recurses
        node, is_preformatted = waiting.pop()
        if node is None or isinstance(node, str):
            pieces.append(node or "")
            continue
        waiting.append((node.next, is_preformatted))
        if (tag := node.tag or "") == "-text":
            text = node.text_content or ""
            pieces.append(text.translate(_KEPT) if is_preformatted else text)
        elif tag in ("img", "input", "iframe"):
            pieces.append(f" {_text_in_attributes(tag, node.attributes)} ")
        elif tag not in ("script", "style"):
            pieces.append(around := _AROUND.get(tag, ""))
            waiting.append((_CELL if tag in ("td", "th") else around, False))
            waiting.append((node.child, is_preformatted or tag in ("pre", "textarea")))
    return "".join(pieces)


def _text_in_attributes(tag: str, attributes: dict[str, str | None]) -> str:
    if tag == "iframe":
        return _marked_text(attributes.get("srcdoc") or "")
    is_shown = attributes.get("type") not in ("hidden", "password", "checkbox", "radio")
    return attributes.get("alt") or (is_shown and attributes.get("value")) or ""


def _spelled_out(found: re.Match[str]) -> str:
    marks = found[0].rstrip(" ")
    if _CELL in marks and _LINE not in marks:
        return "\t" * marks.count(_CELL)
    return "\n\n" if _PARAGRAPH in marks else "\n"
