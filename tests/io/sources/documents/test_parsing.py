"""What one file gives, from a parser's own process."""

import io
import signal
import threading
import zlib
from contextlib import closing, nullcontext, suppress

import psutil
import pytest
from PIL import Image

from airflow_provider_rayllm.errors import RowError
from airflow_provider_rayllm.io.sources.documents.parsing.page import Omission, Page
from airflow_provider_rayllm.io.sources.documents.parsing.pool import ParserPool
from airflow_provider_rayllm.spec.inputs import InputOptions
from tests.support.documents import SCAN, docx, drawn, paragraph, pdf, run, stream, table

pytestmark = pytest.mark.slow  # parsers are processes

FRENCH = "Le café où nous étions était fermé, et la facture de 12 € n'est pas réglée.\r\n"


@pytest.fixture(scope="module")
def documents():
    with closing(ParserPool(InputOptions(format="documents"), 1)) as pool:
        yield pool


@pytest.fixture(scope="module")
def pages():
    with closing(ParserPool(InputOptions(format="pages"), 1)) as pool:
        yield pool


def text_of(pool, name, data):
    return "\n\n".join(part.text for part in pool.parse(name, data) if isinstance(part, Page))


def sizes_of(pool, name, data):
    return [Image.open(io.BytesIO(page.image)).size for page in pool.parse(name, data)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32", "cp1252"])
def test_text_is_read_as_people_save_it(documents, encoding):
    assert text_of(documents, "a.txt", FRENCH.encode(encoding)) == FRENCH


def test_a_named_encoding_is_for_the_files_that_are_not_unicode():
    text = "Příliš žluťoučký kůň"
    with closing(ParserPool(InputOptions(format="documents", encoding="cp1250"), 1)) as pool:
        assert {text_of(pool, "a.md", text.encode(one)) for one in ("cp1250", "utf-8", "utf-16")} == {text}


def test_html_keeps_its_text_and_its_tables_and_loses_its_code(documents):
    page = """<html><head><meta charset="windows-1251"><title>Цены</title><style>p {}</style></head><body>
        <script>let a</script><!-- note --><h1>Fish &amp; <b>ch</b>ips</h1><p>One
        line<br>Two <img alt="a cod"><table><tr><th>Size <th><th>Price<tr><td><p>Small</p><td>x<td>4</table>
        <pre>a\n  b</pre><ul><li>first<li>second</ul><input value="typed"><input type="hidden" value="token">
        </body></html> after"""
    assert text_of(documents, "a.html", page.encode("cp1251")) == (
        "Цены\n\nFish & chips\n\nOne line\nTwo a cod\n\nSize\t\tPrice\n\nSmall\tx\t4\n\na\n  b\n\n"
        "first\nsecond\n\ntyped after"
    )


def test_html_that_only_claims_to_be_utf_8_is_read(documents):
    assert text_of(documents, "a.html", f'<meta charset="utf-8">{FRENCH}'.encode("cp1252")) == FRENCH.strip()


def test_deeply_nested_html_loses_nothing(documents):
    assert text_of(documents, "a.htm", b"<font>a " * 3000).split() == ["a"] * 3000


def test_word_text_is_found_wherever_it_stands(documents):
    box = f"<w:txbxContent>{paragraph('box')}</w:txbxContent>"
    body = [
        "<w:p><w:pPr><w:tabs><w:tab/></w:tabs></w:pPr>"
        f"{run('spl')}{run('it')}<w:r><w:tab/></w:r>{run('tab')}</w:p>",
        table(
            [paragraph("a"), table([paragraph("nested"), paragraph("cell")])],
            [paragraph("c"), paragraph("d")],
        ),
        f"<w:p><mc:AlternateContent><mc:Choice>{box}</mc:Choice><mc:Fallback>{box}</mc:Fallback>"
        "</mc:AlternateContent></w:p>",
        f"<w:sdt><w:sdtContent>{paragraph('control')}</w:sdtContent></w:sdt>",
        f"<w:p><w:ins>{run('inserted ')}</w:ins><w:del><w:r><w:delText>deleted</w:delText></w:r></w:del>"
        f"<w:moveFrom>{run('link')}</w:moveFrom><w:hyperlink>{run('link')}</w:hyperlink></w:p>",
        '<w:p><w:ddList><w:result w:val="1"/>'
        '<w:listEntry w:val="no"/><w:listEntry w:val="yes"/></w:ddList></w:p>',
    ]
    parts = {kind: paragraph(kind) for kind in ("comments", "endnotes", "footer", "footnotes", "header")}
    data = docx("".join(body), aFChunk=("a.html", "<p>imported"), oleObject=("a.bin", "x"), **parts)
    assert text_of(documents, "a.docx", data).split("\n\n") == [
        *("split\ttab", "a\tnested cell\nc\td", "box", "control", "inserted link", "yes", "imported"),
        *parts,
    ]
    assert Omission("an embedded file") in documents.parse("a.docx", data)


def test_words_automatic_numbers_are_spelled_out(documents):
    def level(at, kind, pattern):
        settings = f'<w:start w:val="1"/><w:numFmt w:val="{kind}"/><w:lvlText w:val="{pattern}"/>'
        return f'<w:lvl w:ilvl="{at}">{settings}</w:lvl>'

    def in_list(name, at):
        return f'<w:numPr><w:ilvl w:val="{at}"/><w:numId w:val="{name}"/></w:numPr>'

    levels = (
        level(0, "upperRoman", "Article %1") + level(1, "lowerLetter", "%1(%2)") + level(2, "bullet", "o")
    )
    restart = '<w:lvlOverride w:ilvl="0"><w:startOverride w:val="9"/></w:lvlOverride>'
    numbering = f'<w:abstractNum w:abstractNumId="7">{levels}</w:abstractNum>' + "".join(
        f'<w:num w:numId="{name}"><w:abstractNumId w:val="7"/>{more}</w:num>'
        for name, more in ((1, ""), (2, restart))
    )
    styles = (
        f'<w:style w:styleId="H"><w:pPr>{in_list(1, 0)}</w:pPr></w:style>'
        '<w:style w:styleId="Own"><w:basedOn w:val="H"/></w:style>'
    )
    heading, deleted = '<w:pStyle w:val="Own"/>', "<w:rPr><w:del/></w:rPr>"
    wanted = [
        *(
            (heading, "Article I x"),
            (in_list(1, 1), "I(a) x"),
            (in_list(1, 2), "x"),
            (in_list(1, 1), "I(b) x"),
        ),
        *((heading + deleted, "x"), (heading + in_list(0, 0), "x"), (heading, "Article II x")),
        *((in_list(1, 1), "II(a) x"), (in_list(2, 0), "Article IX x"), (in_list(2, 0), "Article X x")),
    ]
    body = "".join(f"<w:p><w:pPr>{settings}</w:pPr>{run('x')}</w:p>" for settings, _ in wanted)
    text = text_of(documents, "a.docx", docx(body, numbering=numbering, styles=styles))
    assert text.split("\n\n") == [line for _, line in wanted]


def test_a_picture_in_a_word_file_is_told_of(documents):
    assert Omission("a picture") in documents.parse("a.docx", docx(paragraph("See:"), image=("a.png", "x")))


def stamped(number):
    return stream(drawn(SCAN) + b" " + drawn(f"{'Licensed to a library. ' * 6} Page {number}"))


def test_a_pdf_gives_its_form_fields_and_notes(documents):
    annotations = [
        b"<< /Subtype /Widget /Parent 6 0 R /Rect [0 0 90 20] >>",
        b"<< /Subtype /Text /Contents (See me) /Rect [0 30 9 39] >>",
        b"<< /FT /Tx /T (Name) /V (Ada) /Kids [4 0 R] >>",
    ]
    keys = {"page_keys": b"/Annots [4 0 R 5 0 R]", "catalog_keys": b"/AcroForm << /Fields [6 0 R] >>"}
    data = pdf("A docu-\nment on COVID-\n19", objects=annotations, **keys)
    assert text_of(documents, "a.pdf", data) == "A document on COVID-19\nName: Ada\nSee me"


def test_a_pdf_keeps_rare_characters_and_text_beside_the_page(documents):
    to_unicode = stream(
        b"1 begincodespacerange <00> <FF> endcodespacerange 1 beginbfchar <78> <D835DC65> endbfchar"
    )
    data = pdf("1 x 2", size=(20, 20), font_keys=b"/ToUnicode 4 0 R", objects=[to_unicode])
    assert text_of(documents, "a.pdf", data) == "1 \U0001d465 2"


def test_a_few_pictures_among_many_pages_are_told_of(documents):
    parts = documents.parse("a.pdf", pdf(SCAN, "", *["text"] * 8, stamped(11)))
    assert parts[-1] == Omission("the picture on pages 1, 11")


@pytest.mark.parametrize(
    ("name", "make", "cause"),
    [
        ("a.pdf", lambda: pdf("text", SCAN), 'no text on page 2 of 2.*"format": "pages"'),
        ("a.pdf", lambda: pdf(stamped(9), stamped(10)), "no text on pages 1, 2 of 2"),
        (
            "a.docx",
            lambda: docx("<w:p/>", image=("a.png", "x"), footer=paragraph("1")),
            "pictures and no text",
        ),
        ("a.pdf", lambda: pdf("text")[:200], "damaged"),
        ("a.pdf", lambda: pdf(*[stream(b"")] * 10_001), "more than 10,000 pages"),
        ("a.docx", lambda: docx(paragraph("text"))[:-30], "damaged"),
        ("a.docx", lambda: b"\xd0\xcf\x11\xe0 and so on", "locked with a password"),
        ("a.rtf", lambda: b"{\\rtf1 text}", "Save it as .docx"),
        ("a.txt", lambda: bytes(range(256)), "set encoding"),
        ("a.txt", lambda: b"", "empty"),
        ("a.docx", lambda: docx('<w:sym w:char="D800"/>'), "damaged"),
        ("a.docx", lambda: docx("<a/>" * 8_000_000), "more than 8,000,000 XML tags"),
        ("a.docx", lambda: docx(" " * (2**27 + 1)), "more than 128 MiB"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(documents, name, make, cause):
    with pytest.raises(RowError, match=cause):
        documents.parse(name, make())
    assert text_of(documents, "b.txt", b"next") == "next"


@pytest.mark.extended
def test_a_pdf_that_unpacks_without_end_meets_the_cap_on_memory(documents):
    packer = zlib.compressobj()
    start, block = (packer.compress(b" " * 2**24) + packer.flush(zlib.Z_FULL_FLUSH) for _ in range(2))
    with pytest.raises(RowError, match="memory"):
        documents.parse("a.pdf", pdf(stream(start + block * 500, is_packed=True)))


def end(stopped, ending):
    stopped.send_signal(ending)
    with suppress(psutil.NoSuchProcess):
        stopped.resume()


@pytest.mark.parametrize(
    ("ending", "cause"), [(None, "takes over 60 s"), (signal.SIGABRT, "crashed"), (signal.SIGKILL, None)]
)
def test_a_parser_that_hangs_or_dies_costs_at_most_one_file(ending, cause):
    before = set(psutil.Process().children())
    with closing(ParserPool(InputOptions(format="documents"), 1)) as pool:
        pool.parse("a.txt", b"first")
        (child,) = set(psutil.Process().children()) - before
        child.suspend()
        if ending:
            threading.Timer(0.1, end, [child, ending]).start()
        else:
            pool._idle.queue[-1]._socket.settimeout(0.2)
        with pytest.raises(RowError, match=cause) if cause else nullcontext():
            assert text_of(pool, "b.txt", b"second") == "second"
        assert text_of(pool, "c.txt", b"third") == "third"
    assert set(psutil.Process().children()) == before


def test_pages_are_pictures_of_a_bounded_size(pages):
    assert [page.text for page in pages.parse("a.pdf", pdf("one", SCAN, ""))] == ["one", "", ""]
    assert sizes_of(pages, "a.pdf", pdf("text", size=(144, 72))) == [(300, 150)]
    assert max(sizes_of(pages, "a.pdf", pdf("text", size=(10**6, 10**6)))[0]) <= 2000


def test_a_tiff_gives_every_page_and_a_fax_its_shape(pages):
    first, second = Image.new("1", (200, 100)), Image.new("I;16", (4000, 10))
    first.save(file := io.BytesIO(), "TIFF", save_all=True, append_images=[second])
    assert sizes_of(pages, "a.tif", file.getvalue()) == [(200, 100), (2000, 5)]
    first.save(file := io.BytesIO(), "TIFF", dpi=(200, 100), compression="group4")
    assert sizes_of(pages, "a.tif", file.getvalue()) == [(200, 200)]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("pdf-samples/google-doc-document.pdf", ["Beautiful is better than ugly.", "Jakarta"]),
        ("pdf-samples/multicolumn.pdf", ["Two-Column Document", "Helsinki"]),
        ("pdf-samples/pdflatex-4-pages.pdf", ["Hello, here is some text without a meaning."]),
        ("docx-samples/footnotes.docx", ["Ouch.", "A tachyon walks into a bar.", "Fin."]),
        ("docx-samples/simple-list.docx", ["Apple\n\nBanana"]),
        ("docx-samples/tables.docx", ["Above\n\nTop left\tTop right\nBottom left\tBottom right\n\nBelow"]),
    ],
)
def test_files_that_others_made(documents, shared_data, name, words):
    text = text_of(documents, name, (shared_data / name).read_bytes())
    assert [one for one in words if one not in text] == []


@pytest.mark.parametrize(
    ("name", "cause"), [("grayscale-image.pdf", "a scan"), ("libreoffice-writer-password.pdf", "password")]
)
def test_unreadable_files_that_others_made(documents, shared_data, name, cause):
    with pytest.raises(RowError, match=cause):
        documents.parse(name, (shared_data / "pdf-samples" / name).read_bytes())
