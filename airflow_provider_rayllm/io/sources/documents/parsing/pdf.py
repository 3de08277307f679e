"""The pages of a PDF, each with its text, its form fields and its notes."""

import ctypes
import re
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

import pypdfium2 as pdfium
import pypdfium2.raw as raw

from airflow_provider_rayllm.errors import RowError
from airflow_provider_rayllm.io.sources.documents import limits
from airflow_provider_rayllm.io.sources.documents.parsing.page import LONGEST_SIDE, Omission, Page, as_jpeg

_SCALE = 150 / 72
# A scanner or an archive may stamp a line on each page.
_STAMP_CHARACTERS = 300
_NUMBER = re.compile(r"\d+")
_SHAPES_OF_OUTLINED_TEXT = 100
# A cover or a full-page figure looks like a scan.
_SHARE_OF_PICTURES = 0.1
# PDFium joins the lines round a hyphen, and leaves one of these marks.
_SYLLABLE_BREAK, _HYPHEN = (
    re.compile(r"[\x02\ufffe](?<=[^\W\dA-Z].)(?=[^\W\dA-Z])"),
    re.compile("[\x02\ufffe]"),
)


def pdf_pages(data: bytes, with_images: bool) -> Iterator[Page | Omission]:
    with closing(_opened(data)) as pdf:
        pictures = dict[int, str]()  # by page, its text without numbers
        for index in range(len(pdf)):
            with closing(pdf[index]) as page:
                printed = _printed_text(page)
                if (
                    not with_images
                    and len(printed) < _STAMP_CHARACTERS
                    and _is_a_picture(page, bool(printed))
                ):
                    pictures[index + 1] = _NUMBER.sub("0", printed)
                text = "\n".join(filter(None, dict.fromkeys([printed, *_annotations(pdf, page)])))
                yield Page(text, _image_of(page) if with_images else None)
        scans = [number for number, text in pictures.items() if not text]
        if len(pictures) == len(pdf) > 1 and len(set(pictures.values())) == 1:  # each has the same stamp
            scans = list(pictures)
        if len(scans) > _SHARE_OF_PICTURES * len(pdf):
            raise RowError(
                f"it is a scan with no text on {_numbered(scans)} of {len(pdf)}. Give it to a vision model "
                'with input_options={"format": "pages"}, or add text with OCR.'
            )
        if pictures:
            yield Omission(f"the picture on {_numbered(list(pictures))}")
        if pdf.count_attachments():
            yield Omission("an embedded file")


def _opened(data: bytes) -> Any:
    try:
        pdf = pdfium.PdfDocument(data)
    except pdfium.PdfiumError as error:
        if error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
            raise RowError("it is locked with a password. Save a copy without one in its place.") from None
        raise
    if len(pdf) > limits.PAGES:
        raise limits.exceeded(f"has more than {limits.PAGES:,} pages")
    if pdf.get_formtype() == raw.FORMTYPE_XFA_FULL:  # its pages only say to get another viewer
        raise RowError("it is a dynamic XFA form. Print it to a PDF from Adobe Reader.")
    pdf.init_forms()
    return pdf


def _printed_text(page: Any) -> str:
    with closing(page.get_textpage()) as found:
        text = found.get_text_range().replace("\r\n", "\n").replace("\0", "")
    return _HYPHEN.sub("-", _SYLLABLE_BREAK.sub("", text)).strip()


def _is_a_picture(page: Any, has_text: bool) -> bool:
    """Scanners may cut a page into strips, and printers may draw letters as shapes."""
    objects = list(page.get_objects())
    boxes = (one.get_bounds() for one in objects if one.type == raw.FPDF_PAGEOBJ_IMAGE)
    covered = sum((right - left) * (top - bottom) for left, bottom, right, top in boxes)
    if has_text:
        return bool(covered > page.get_width() * page.get_height() / 2)
    return bool(covered) or len(objects) >= _SHAPES_OF_OUTLINED_TEXT


def _annotations(pdf: Any, page: Any) -> Iterator[str]:
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation = raw.FPDFPage_GetAnnot(page, index)
        kind = raw.FPDFAnnot_GetSubtype(annotation)
        if kind == raw.FPDF_ANNOT_WIDGET and pdf.formenv:
            if value := _string(raw.FPDFAnnot_GetFormFieldValue, pdf.formenv, annotation):
                yield f"{_string(raw.FPDFAnnot_GetFormFieldName, pdf.formenv, annotation)}: {value}"
        elif kind not in (raw.FPDF_ANNOT_POPUP, raw.FPDF_ANNOT_LINK):
            key = b"V" if kind == raw.FPDF_ANNOT_WIDGET else b"Contents"
            yield _string(raw.FPDFAnnot_GetStringValue, annotation, key)
        raw.FPDFPage_CloseAnnot(annotation)


def _string(get: Callable[..., int], *arguments: Any) -> str:
    buffer = ctypes.create_string_buffer(size := get(*arguments, None, 0))
    get(*arguments, ctypes.cast(buffer, ctypes.POINTER(raw.FPDF_WCHAR)), size)
    return "\n".join(buffer.raw.decode("utf-16-le", "replace").replace("\0", "").splitlines()).strip()


def _image_of(page: Any) -> bytes:
    # One pixel less, since the size is rounded up.
    with closing(page.render(scale=min(_SCALE, (LONGEST_SIDE - 1) / max(page.get_size())))) as bitmap:
        return as_jpeg(bitmap.to_pil().convert("RGB"))


def _numbered(pages: list[int]) -> str:
    more = f" and {len(pages) - 5} more" if len(pages) > 5 else ""
    return f"page{'s' * (len(pages) > 1)} {', '.join(map(str, pages[:5]))}{more}"
