"""Small PDF and Word files, written by hand."""

import io
import zipfile
import zlib
from xml.sax.saxutils import escape

from PIL import Image

SCAN = object()
"""A page that is one picture."""
_PICTURE = b"q 612 0 0 792 0 0 cm BI /W 1 /H 1 /BPC 8 /CS /G ID \x80 EI Q"
_RELATIONS = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
_NAMES = (
    'xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main" '
    'xmlns:mc="http://schemas.openxmlformats.org/markup-compatibility/2006"'
)


def stream(data, is_packed=False):
    data = data if is_packed else zlib.compress(data, 1)
    return b"<< /Length %d /Filter /FlateDecode >>\nstream\n%s\nendstream" % (len(data), data)


def pdf(*pages, size=(612, 792), page_keys=b"", catalog_keys=b"", font_keys=b"", objects=()):
    """A page is its text, `SCAN`, or a stream. ``objects`` are numbered from 4."""
    first = 4 + len(objects)
    kids = b" ".join(b"%d 0 R" % (first + 2 * at) for at in range(len(pages)))
    bodies = [
        b"<< /Type /Catalog /Pages 2 0 R %s >>" % catalog_keys,
        b"<< /Type /Pages /Kids [%s] /Count %d /MediaBox [0 0 %d %d] >>" % (kids, len(pages), *size),
        b"<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica /Encoding /WinAnsiEncoding %s >>" % font_keys,
        *objects,
    ]
    for page in pages:
        bodies.append(
            b"<< /Type /Page /Parent 2 0 R /Resources << /Font << /F 3 0 R >> >> /Contents %d 0 R %s >>"
            % (len(bodies) + 2, page_keys)
        )
        bodies.append(page if isinstance(page, bytes) else stream(drawn(page)))
    data, places = bytearray(b"%PDF-1.7\n"), b""
    for number, body in enumerate(bodies, 1):
        places += b"%010d 00000 n \n" % len(data)
        data += b"%d 0 obj\n%s\nendobj\n" % (number, body)
    table = b"xref\n0 %d\n0000000000 65535 f \n%s" % (len(bodies) + 1, places)
    end = b"trailer\n<< /Size %d /Root 1 0 R >>\nstartxref\n%d\n%%%%EOF\n" % (len(bodies) + 1, len(data))
    return bytes(data + table + end)


def drawn(page):
    if page is SCAN:
        return _PICTURE
    lines = b"".join(b"(%s) Tj T* " % line.encode("cp1252") for line in page.splitlines())
    return b"BT /F 10 Tf 12 TL 40 750 Td %sET" % lines


def run(text):
    return f"<w:r><w:t>{escape(text)}</w:t></w:r>"


def paragraph(text):
    return f"<w:p>{run(text)}</w:p>"


def table(*rows):
    cells = ("".join(f"<w:tc>{cell}</w:tc>" for cell in row) for row in rows)
    return "<w:tbl>" + "".join(f"<w:tr>{row}</w:tr>" for row in cells) + "</w:tbl>"


def docx(body, **parts):
    """``parts`` go by their kind, such as ``footer``. Each is XML, or a file's name and content."""

    def relations(targets):
        links = (
            f'<Relationship Id="{kind}" Type="{_RELATIONS}/{kind}" Target="{name}"/>'
            for kind, name in targets
        )
        names = 'xmlns="http://schemas.openxmlformats.org/package/2006/relationships"'
        return f"<Relationships {names}>{''.join(links)}</Relationships>"

    files = {
        kind: part if isinstance(part, tuple) else (f"{kind}.xml", f"<w:{kind} {_NAMES}>{part}</w:{kind}>")
        for kind, part in parts.items()
    }
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("_rels/.rels", relations([("officeDocument", "word/document.xml")]))
        archive.writestr("word/document.xml", f"<w:document {_NAMES}><w:body>{body}</w:body></w:document>")
        archive.writestr("word/_rels/document.xml.rels", relations((kind, files[kind][0]) for kind in files))
        for name, content in files.values():
            archive.writestr(f"word/{name}", content)
    return file.getvalue()


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)


def picture(color):
    Image.new("RGB", (8, 8), color).save(file := io.BytesIO(), "PNG")
    return file.getvalue()
