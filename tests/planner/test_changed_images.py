"""An answer is reused only for the image that it was made from."""

import hashlib
import io
import itertools
import json
import shutil
import threading
from unittest.mock import Mock

import pytest

from airflow_provider_rayllm.errors import StorageError
from airflow_provider_rayllm.io.storage.router import Storage
from airflow_provider_rayllm.runtime.file_work import FileWork
from tests.support.http_server import serve

Image = pytest.importorskip("PIL.Image")

PHOTOS = {"template": "{image}{input}", "image_column": "photo"}


def png(width):
    Image.new("L", (width, 2)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def write(job, photos, cells=lambda name, photo: {"question": name, "photo": photo}):
    job.write([cells(name, photo) for name, photo in zip("ab", photos, strict=True)])
    for name in "ab":
        (job.input / f"{name}.png").write_bytes(png(2))


@pytest.fixture
def paid_anew(job):
    """The rows that a new output pays for, when it reuses the last one."""
    outputs = itertools.pairwise(itertools.chain([job.output], (job.folder / str(n) for n in range(9))))

    def run(**settings):
        (old, new), before = next(outputs), len(job.model.answered())
        job.succeed(**settings, output_path=new, reuse_from=old)
        return sorted(prompt[-1] for prompt in job.model.answered()[before:])

    return run


def parts(name, photo):
    return [{"type": "image_url", "image_url": {"url": photo}}, {"type": "text", "text": name}]


def chat(content):
    return [{"role": "user", "content": content}]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "cells"),
    [
        ({"prompt_config": PHOTOS}, lambda name, photo: {"question": name, "photo": photo}),
        ({"prompt_config": PHOTOS}, lambda name, photo: {"question": name, "photo": [{"path": photo}]}),
        ({}, lambda *row: {"question": chat(parts(*row))}),
        ({"input_is_json": True}, lambda *row: {"question": json.dumps(chat(json.dumps(parts(*row))))}),
    ],
)
def test_a_changed_file_is_answered_again(job, paid_anew, settings, cells):
    write(job, ["a.png", "b.png"], cells)
    job.succeed(**settings)
    (job.input / "b.png").write_bytes(png(30))
    assert paid_anew(**settings) == ["b"]
    assert paid_anew(**settings) == []
    (job.input / "a.png").write_bytes(png(30))
    (job.input / "a.jsonl").rename(job.input / "b.jsonl")
    assert job.succeed(**settings, output_path=job.folder / "1", overwrite=True).rows_generated == 1


@pytest.mark.parametrize("how", ["resumed", "retried", "requests lost"])
def test_an_answer_does_not_take_on_the_version_of_a_later_run(job, paid_anew, monkeypatch, how):
    write(job, ["a.png", "b.png"])
    settings = {"prompt_config": PHOTOS, "max_failed_rows": 1}
    if how == "resumed":
        with monkeypatch.context() as broken:
            broken.setattr(FileWork, "publish", Mock(side_effect=StorageError("The disk is full.")))
            job.fail(**settings, max_shard_retries=0)
    else:
        (job.input / "b.png").write_bytes(b"damaged" if how == "retried" else png(2))
        job.succeed(**settings)
    (job.input / "a.png").write_bytes(png(30))
    if how == "resumed":
        assert job.succeed(**settings).rows_generated == 0
    elif how == "retried":
        (job.input / "b.png").write_bytes(png(2))
        assert job.retry(retry_failed_rows=True).rows_generated == 1
    else:
        shutil.rmtree(job.output / "_rayllm/requests")
    assert paid_anew(**settings) == (["a", "b"] if how == "requests lost" else ["a"])


@pytest.mark.slow
def test_an_image_that_is_replaced_for_a_while_leaves_no_answer_to_reuse(
    job, paid_anew, moto_s3, monkeypatch
):
    def replaced_afterwards(*arguments):
        loaded = load(*arguments)
        storage.write(f"{folder}/a.png", png(30))
        return loaded

    storage, folder, load = Storage(moto_s3.access), f"{moto_s3.url}/photos", FileWork.load
    for name in "ab":
        storage.write(f"{folder}/{name}.png", png(2))
    job.write([{"question": name, "photo": f"{name}.png"} for name in "aab"])
    settings = {
        "prompt_config": PHOTOS | {"allowed_folders": [folder]},
        "sampling_params": {"temperature": 0},
        "access": moto_s3.access,
    }
    with monkeypatch.context() as patch:
        patch.setattr(FileWork, "load", replaced_afterwards)
        job.succeed(**settings)
    storage.write(f"{folder}/a.png", png(2))
    assert paid_anew(**settings) == ["a"]


def test_rows_of_one_run_share_an_answer_only_for_one_version_of_their_image(job, monkeypatch):
    def replaced_for_the_second(work, storage, shard):
        if shard.planned.number:
            assert is_saved.wait(30)
            (job.input / "a.png").write_bytes(png(30))
        return load(work, storage, shard)

    load, save, is_saved = FileWork.load, FileWork.save, threading.Event()
    monkeypatch.setattr(FileWork, "load", replaced_for_the_second)
    monkeypatch.setattr(FileWork, "save", lambda *arguments: (save(*arguments), is_saved.set())[0])
    write(job, ["a.png", "a.png"], lambda name, photo: {"question": "same", "photo": photo})
    job.succeed(
        prompt_config=PHOTOS,
        sampling_params={"temperature": 0},
        rows_per_shard=1,
        checkpoint_config={"checkpoint_frequency": 1},
    )
    assert len(job.model.answered()) == 2


def test_a_redo_leaves_the_other_answers_reusable(job, paid_anew):
    write(
        job, ["a.png", "b.png"], lambda name, photo: {"question": name.replace("b", "long b"), "photo": photo}
    )
    settings = {"prompt_config": PHOTOS, "sampling_params": {"max_tokens": 2}}
    job.succeed(**settings)
    assert job.retry(truncated_rows=True, max_tokens=9).rows_generated == 1
    assert paid_anew(**settings) == []


@pytest.mark.parametrize("has_etags", [True, False])
def test_an_address_counts_by_its_etag(job, paid_anew, has_etags):
    images = {"/a": png(2), "/b": png(2)}

    def reply(request):
        if request.path == "/moved":
            return 302, b"", {"Location": "/b"}
        image = images[request.path]
        return 200, image, {"ETag": hashlib.sha256(image).hexdigest()} if has_etags else {}

    with serve(reply) as server:
        write(job, [f"http://127.0.0.1:{server.port}/{name}" for name in ("a", "moved")])
        allowed = PHOTOS | {"allowed_private_hosts": ["127.0.0.1"]}
        job.succeed(prompt_config=allowed)
        images["/b"] = png(30)
        assert paid_anew(prompt_config=allowed) == (["b"] if has_etags else ["a", "b"])
        server.requests.clear()
        assert paid_anew(prompt_config=PHOTOS, max_failed_rows=2) == server.requests == []
