"""`pages`, `explode` and `proxy` as deferred tasks on real Airflow and Ray, with the fake engine."""

import pytest

from tests.support.documents import pdf, write_files
from tests.support.fake_engine import FakeModel
from tests.support.jobs import questions, read_output, write_jsonl

pytestmark = [pytest.mark.slow, pytest.mark.engines, pytest.mark.extended]


def test_each_writes_its_rows_and_counts_them_in_xcom(airflow, tmp_path):
    for name in ("model", "encoder"):
        FakeModel(tmp_path / name, max_sequences=256, log=False)
    write_files(tmp_path / "in" / "pages", {"a.pdf": pdf("one", "two", size=(72, 72))})
    write_jsonl(tmp_path / "in" / "samples" / "a.jsonl", questions(3))
    # The fake encoder tells only a text's length.
    texts = [f"spam {number:04}........." if number % 2 else f"bill {number:04}" for number in range(4200)]
    write_jsonl(tmp_path / "in" / "proxy" / "a.jsonl", [{"question": text} for text in texts])

    run = airflow.trigger("pages_samples_proxy", folder=tmp_path)
    run.wait_for_success(timeout=400)

    pages, samples, labelled = (
        read_output(tmp_path / "out" / name) for name in ("pages", "samples", "proxy")
    )
    assert [(row["page"], row["response"].split()[-1]) for row in pages] == [(1, "one"), (2, "two")]
    assert [row["id"] for row in samples] == [0, 0, 1, 1, 2, 2]
    assert run.task("samples").xcom()["rows_exploded"] == 6
    assert [row["response"] for row in labelled] == [text[:4] for text in texts]
    by_proxy = sum(row["response_answered_by"] == "proxy" for row in labelled)
    assert run.task("proxy").xcom()["rows_by_proxy"] == by_proxy > 1000
