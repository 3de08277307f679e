"""The text of a Word file: its body, and then its headers, notes, comments, charts and diagrams.

python-docx leaves out text boxes, notes, content controls and tracked insertions, so this walks the XML.
"""

import email
import io
import posixpath
import re
from collections.abc import Iterator
from urllib.parse import unquote
from xml.etree.ElementTree import Element, fromstring
from zipfile import ZipFile

from airflow_provider_rayllm.errors import RowError
from airflow_provider_rayllm.io.sources.documents import kinds, limits
from airflow_provider_rayllm.io.sources.documents.parsing.numbering import Numbering
from airflow_provider_rayllm.io.sources.documents.parsing.page import Omission, Page
from airflow_provider_rayllm.io.sources.documents.parsing.text import decoded

NOT_A_DOCX = "it is locked with a password, or is no .docx file. Save it as .docx or PDF, with no password."
_WITH_TEXT = ("header", "footer", "footnotes", "endnotes", "comments", "diagramData", "chart", "chartEx")
_BODY_PARTS = {"diagramData", "chart", "chartEx", "aFChunk"}
_CHARACTERS = {"tab": "\t", "ptab": "\t", "br": "\n", "cr": "\n", "noBreakHyphen": "-"}
# Formatting, and what tracked changes have taken away.
_LEFT_OUT = {"pPr", "rPr", "tblPr", "tcPr", "sectPr", "sdtPr", "del", "moveFrom"}
_GAP = re.compile(r"\n\s*\n")


def word_parts(data: bytes) -> Iterator[Page | Omission]:
    package = _Package(data)
    body = next((name for kind, name in package.related("") if kind == "officeDocument"), None)
    if body is None or _name(root := package.xml(body)) != "document":
        raise RowError(NOT_A_DOCX)
    parts, texts = package.related(body), set[str]()
    by_kind = dict(parts)
    if "image" in by_kind:
        is_written = any((one.text or "").strip() for one in root.iterfind(".//{*}t"))
        if not (is_written or by_kind.keys() & _BODY_PARTS):
            raise RowError(
                "it has pictures and no text. Save it as a PDF, and give that to a vision model with "
                'input_options={"format": "pages"}.'
            )
        yield Omission("a picture")
    if "numbering" in by_kind:
        styles = package.xml(by_kind["styles"]) if "styles" in by_kind else Element("styles")
        Numbering(package.xml(by_kind["numbering"]), styles).spell_out(root)
    yield Page(_tidy(_text_of(root)))
    for kind, name in parts:
        if kind in _WITH_TEXT:
            if (text := _tidy(_text_of(package.xml(name)))) not in texts:  # headers repeat
                texts.add(text)
                yield Page(text)
            if not kind.startswith("chart"):  # whose workbook holds what it shows
                parts += [part for part in package.related(name) if part not in parts]
        elif kind == "aFChunk":
            yield from _imported(name, package.read(name))
        elif kind in ("oleObject", "package"):
            yield Omission("an embedded file")


class _Package:
    def __init__(self, data: bytes) -> None:
        self._archive, self._room = ZipFile(io.BytesIO(data)), limits.UNPACKED_BYTES
        self._files = {one.filename.replace("\\", "/").lower(): one for one in self._archive.infolist()}

    def read(self, name: str) -> bytes:
        file = self._files[name.lower()]
        self._room -= file.file_size
        if self._room < 0:
            raise limits.exceeded(f"unpacks to more than {limits.UNPACKED_BYTES >> 20} MiB")
        with self._archive.open(file) as part:
            return part.read(file.file_size)  # it may hold more than it says

    def xml(self, name: str) -> Element:
        if (data := self.read(name)).count(b"<") > limits.XML_TAGS:
            raise limits.exceeded(f"has more than {limits.XML_TAGS:,} XML tags")
        return fromstring(data)

    def related(self, name: str) -> list[tuple[str, str]]:
        """The kind and the name of each part that this one uses."""
        folder, own = posixpath.split(name)
        if (listing := posixpath.join(folder, "_rels", f"{own}.rels").lower()) not in self._files:
            return []
        links = (one for one in self.xml(listing) if one.get("TargetMode") != "External")
        parts = (
            (one.get("Type", ""), posixpath.join(folder, unquote(one.get("Target", "")))) for one in links
        )
        return sorted((kind.rpartition("/")[2], posixpath.normpath(path).lstrip("/")) for kind, path in parts)


def _imported(name: str, data: bytes) -> Iterator[Page | Omission]:
    """Programs that write Word files put in whole documents of other formats, for Word to convert."""
    from airflow_provider_rayllm.io.sources.documents.parsing.html import html_text

    extension = kinds.extension_of(name)
    if data.startswith(b"PK"):
        yield from word_parts(data)
    elif extension in ("mht", "mhtml"):
        for part in email.message_from_bytes(data).walk():
            if part.get_content_type() == "text/html" and isinstance(
                html := part.get_payload(decode=True), bytes
            ):
                yield Page(html_text(html, part.get_content_charset()))
    elif extension in (*kinds.HTML, "txt"):
        yield Page(decoded(data, None) if extension == "txt" else html_text(data, None))
    else:
        yield Omission("an embedded file")


def _name(element: Element) -> str:
    return element.tag.rpartition("}")[2]


def _text_of(element: Element) -> str:
    name = _name(element)
    if name in _LEFT_OUT:
        return ""
    if name == "t" and not len(element):  # in a diagram, it holds paragraphs
        return element.text or ""
    if name == "AlternateContent":  # the same text box, for new and for old programs
        return max(map(_text_of, element), key=len, default="")
    inner = "".join(map(_text_of, element))
    match name:
        case "p" | "tbl":
            return f"{inner}\n\n"
        case "tr":
            return inner.removesuffix("\t") + "\n"
        case "tc":
            return " ".join(inner.split()) + "\t"
        case "txbxContent":
            return f"\n\n{inner}"
        case "v":  # a chart's label or value
            return f"{element.text or ''}\n"
        case "docPr" | "textpath":  # a picture's description, and WordArt
            return f" {text} " if (text := element.get("descr") or element.get("string")) else ""
        case "sym":
            return "".join(chr(int(code, 16)) for key, code in element.items() if key.endswith("}char"))
        case "ddList":
            return _chosen_entry(element)
    return _CHARACTERS.get(name, inner)


def _chosen_entry(choices: Element) -> str:
    values = [(_name(one), value) for one in choices for value in one.attrib.values()]
    entries, settings = [value for name, value in values if name == "listEntry"], dict(values)
    return "".join(entries[int(settings.get("result", settings.get("default", 0))) :][:1])


def _tidy(text: str) -> str:
    return _GAP.sub("\n\n", text).strip()
