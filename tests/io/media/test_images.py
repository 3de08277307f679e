"""Every name here resolves, through a stub, to this test's own server. No other connection can open."""

import asyncio
import base64
import io
import os
import socket
import threading
import time

import pytest
from PIL import Image

from airflow_provider_rayllm import MultimodalConfig
from airflow_provider_rayllm.errors import RowError
from airflow_provider_rayllm.io.media import images
from airflow_provider_rayllm.io.media import web as images_web
from airflow_provider_rayllm.io.storage.router import Storage
from tests.support.http_server import serve


def encode(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


RED = encode(Image.new("RGB", (40, 20), "red"))


def load(*sources, folders=(), access=None, **settings):
    async def run():
        loader = images.ImageLoader(MultimodalConfig(**settings), Storage(access), [*map(str, folders)])
        try:
            return await loader.load(list(sources))
        finally:
            await loader.close()

    return asyncio.run(run())


@pytest.fixture
def web(monkeypatch):
    at_once, lock = [0, 0], threading.Lock()

    def reply(request):
        path, _, target = request.path.partition("?to=")
        if path == "/slow":
            with lock:
                at_once[:] = at_once[0] + 1, max(at_once[1], at_once[0] + 1)
            time.sleep(0.05)
            with lock:
                at_once[0] -= 1
        if path == "/flaky" and len(server.requests) == 1:
            return 503, b""
        return {
            "/redirect": (302, b"", {"Location": target}),
            "/loop": (302, b"", {"Location": "/loop"}),
            "/missing": (404, b""),
            "/endless": (200, bytes(2**20)),
        }.get(path, (200, RED))

    with serve(reply) as server:
        server.lookups, server.at_once, connect = [], at_once, socket.socket.connect

        def resolve(host, port, *_, **__):
            server.lookups.append(host)
            return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", ("127.0.0.1", port))]

        def connect_to_our_server_only(self, address):
            assert address == ("127.0.0.1", server.port)
            return connect(self, address)

        monkeypatch.setattr(socket, "getaddrinfo", resolve)
        monkeypatch.setattr(socket.socket, "connect", connect_to_our_server_only)
        monkeypatch.setattr(images_web, "_PAUSES_SECONDS", (0, 0))
        server.url = f"http://images.test:{server.port}"
        server.load = lambda *sources, **more: load(*sources, allowed_private_hosts=["images.test"], **more)
        yield server


def test_every_kind_of_source_loads_in_order(tmp_path, web):
    (tmp_path / "red.png").write_bytes(RED)
    blue = encode(Image.new("RGB", (4, 4), "blue"))
    found = web.load(
        blue,
        str(tmp_path / "red.png"),
        "red.png",
        f"file://{tmp_path}/red.png",
        f"{web.url}/red.png",
        f"data:image/png;base64,{base64.b64encode(RED).decode()}",
        {"bytes": None, "path": "red.png"},
        {"bytes": blue, "path": "elsewhere.png"},
        folders=[tmp_path],
    )
    assert [image.getpixel((0, 0)) for image in found] == [(0, 0, 255), *[(255, 0, 0)] * 6, (0, 0, 255)]


@pytest.mark.slow
def test_s3_images_load_from_the_allowed_prefix_only(moto_s3):
    storage = Storage(moto_s3.access)
    for key in ("in/red.png", "inner/red.png"):
        storage.write(f"{moto_s3.url}/{key}", RED)
    where = {"folders": [f"{moto_s3.url}/in"], "access": moto_s3.access}
    assert len(load(f"{moto_s3.url}/in/red.png", "red.png", **where)) == 2
    for name in (f"{moto_s3.url}/inner/red.png", "../inner/red.png"):
        with pytest.raises(RowError, match="outside the allowed folders"):
            load(name, **where)


def test_images_shrink_to_fit_and_keep_their_shape():
    assert load(RED, image_size=(10, 10))[0].size == (10, 5)
    assert load(RED, image_size=(512, 512))[0].size == (40, 20)


def test_the_model_sees_what_a_person_would():
    exif = Image.Exif()
    exif[0x0112] = 6
    sideways, clear, deep = load(
        encode(Image.new("RGB", (40, 20)), "JPEG", exif=exif),
        encode(Image.new("RGBA", (4, 4), (0, 0, 0, 0))),
        encode(Image.new("I;16", (4, 4), 2**15)),
    )
    assert sideways.size == (20, 40)
    assert clear.getpixel((0, 0)) == (255, 255, 255)
    assert deep.getpixel((0, 0)) == (128, 128, 128)


@pytest.mark.parametrize(
    ("source", "settings", "reason"),
    [
        (b"not an image", {}, "none of JPEG"),
        (RED[:-30], {}, "damaged"),
        (encode(Image.new("RGB", (4, 4)), "EPS"), {}, "none of JPEG"),
        (RED, {"max_image_bytes": 10}, "max_image_bytes"),
        (RED, {"max_image_pixels": 799}, "40 x 20 is above max_image_pixels"),
        ("missing.png", {}, "no such file"),
        ("pipe", {}, "no such file"),
        ("a\0b", {}, "not a valid path"),
        ("x" * 5000, {}, "too long"),
        ("ftp://images.test/a.png", {}, "expected a path"),
        ("http://", {}, "HTTP address"),
        ("data:image/png;base64,A", {}, "base64"),
        (None, {}, "holds None"),
        (42, {}, "holds 42"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_image_is_an_error_of_its_row(tmp_path, web, source, settings, reason):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(RowError, match=reason):
        load(source, folders=[tmp_path], **settings)


def test_a_row_has_a_bounded_number_of_images():
    with pytest.raises(RowError, match="3 images, and max_images_per_row is 2"):
        load(RED, RED, RED, max_images_per_row=2)


@pytest.mark.parametrize("name", ["{root}/in-2/a.png", "../in-2/a.png", "link.png", "{root}/absent.png"])
def test_a_row_cannot_read_outside_the_allowed_folders(tmp_path, name):
    for folder in ("in", "in-2"):
        (tmp_path / folder).mkdir()
    (tmp_path / "in-2/a.png").write_bytes(RED)
    (tmp_path / "in/link.png").symlink_to(tmp_path / "in-2/a.png")
    with pytest.raises(RowError, match="outside the allowed folders"):
        load(name.format(root=tmp_path), folders=[tmp_path / "in"])


def test_allowed_folders_replace_the_folders_of_the_input(tmp_path):
    (tmp_path / "a.png").write_bytes(RED)
    assert load(str(tmp_path / "a.png"), allowed_folders=[str(tmp_path)])
    with pytest.raises(RowError, match="outside"):
        load(str(tmp_path / "a.png"), folders=[tmp_path], allowed_folders=[])


@pytest.mark.parametrize("host", ["images.test", "127.0.0.1", "2130706433", "127.1", "[::ffff:127.0.0.1]"])
def test_a_private_address_is_not_contacted(web, host):
    with pytest.raises(RowError, match=r"private address|not a plain IP address"):
        load(f"http://{host}:{web.port}/red.png")
    assert web.requests == []


@pytest.mark.parametrize(
    "target", ["http://internal.test:{}/secret", "http://127.0.0.1:{}/secret", "file:///a"]
)
def test_a_redirect_cannot_leave_the_allowed_hosts(web, target):
    with pytest.raises(RowError, match=r"private address|HTTP address"):
        web.load(f"{web.url}/redirect?to={target.format(web.port)}")
    assert len(web.requests) == 1


def test_an_allowed_network_and_its_redirects_are_followed(web):
    assert load(f"{web.url}/redirect?to=/red.png", allowed_private_hosts=["127.0.0.0/8"])


def test_the_connection_uses_the_lookup_that_was_checked_and_no_proxy(web, monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://proxy.test:{web.port}")
    web.load(f"{web.url}/red.png")
    assert web.lookups == ["images.test"]


def test_which_addresses_count_as_private():
    def is_refused(address):
        try:
            images_web.AddressGuard([]).check("images.test", address)
        except RowError:
            return True
        return False

    private = "10.1.2.3 192.168.0.9 100.64.0.9 169.254.7.7 0.0.0.0 224.0.0.9 ::1 :: fe80::9 fd12::9 fec0::9"
    carried = "::ffff:10.1.2.3 ::10.1.2.3 64:ff9b::a01:203 2002:a01:203::"
    assert [address for address in f"{private} {carried}".split() if not is_refused(address)] == []
    assert not any(map(is_refused, ["44.1.2.3", "2600::9", "64:ff9b::2c01:203"]))


@pytest.mark.parametrize(
    ("path", "reason"),
    [("missing", "answered 404"), ("loop", "redirects more"), ("endless", "max_image_bytes")],
)
def test_a_bad_download_is_an_error_of_its_row(web, path, reason):
    with pytest.raises(RowError, match=reason):
        web.load(f"{web.url}/{path}", max_image_bytes=1000)


def test_a_busy_server_is_asked_again(web):
    assert web.load(f"{web.url}/flaky")
    assert len(web.requests) == 2


def test_downloads_overlap_up_to_a_bound(web, monkeypatch):
    monkeypatch.setattr(images, "FILES_AT_ONCE", 3)
    web.load(*[f"{web.url}/slow"] * 8)
    assert 2 <= web.at_once[1] <= 3


def test_loading_pauses_while_too_many_pixels_wait_for_the_engine(monkeypatch):
    monkeypatch.setattr(images, "_WAITING_PIXELS", 100)

    async def run():
        loader = images.ImageLoader(MultimodalConfig(), Storage(), [])
        first = await loader.load([RED])
        second = asyncio.ensure_future(loader.load([RED]))
        await asyncio.sleep(0.05)
        assert not second.done()
        first.clear()
        async with asyncio.timeout(5):
            assert len(await second) == 1
        await loader.close()

    asyncio.run(run())


@pytest.mark.parametrize("kind", ["TIFF", "GIF", "PNG", "WEBP"])
def test_a_file_of_several_pictures_is_not_taken_for_its_first(kind):
    first, *others = (Image.new("RGB", (8, 8), color) for color in ("red", "green", "blue"))
    with pytest.raises(RowError, match="several pages or frames"):
        load(encode(first, kind, save_all=True, append_images=others))


@pytest.mark.parametrize("kind", ["TIFF", "MPO"])
def test_a_preview_in_the_file_is_no_second_picture(kind):
    preview = Image.new("RGB", (4, 4), "blue")
    preview.encoderinfo = {"tiffinfo": {254: 1}}
    (image,) = load(encode(Image.new("RGB", (8, 8), "red"), kind, save_all=True, append_images=[preview]))
    assert (image.size, image.getpixel((0, 0))[0] > 250) == ((8, 8), True)
