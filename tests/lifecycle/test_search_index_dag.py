"""dags/rayllm_search_index.py over two days, on real Airflow, Ray, MiniLM and Postgres."""

import json
import shutil

import pytest

from tests.support.airflow_services import REPOSITORY
from tests.support.engines import EMBEDDING_MODEL

pytestmark = [pytest.mark.slow, pytest.mark.engines]


def reference_model():
    import torch
    from transformers import AutoModel, AutoTokenizer

    tokenizer, model = (
        AutoTokenizer.from_pretrained(EMBEDDING_MODEL),
        AutoModel.from_pretrained(EMBEDDING_MODEL),
    )

    def embed(text):
        with torch.no_grad():
            return json.dumps(model(**tokenizer(text, return_tensors="pt"))[0][0].mean(0).tolist())

    return embed


def test_the_index_follows_edits_and_a_deletion_and_pays_only_for_new_chunks(airflow, database, tmp_path):
    folder = shutil.copytree(REPOSITORY / "dags" / "data" / "handbook", tmp_path / "handbook")
    airflow.add_connection("postgres_default", **database.as_connection)

    def start():
        return airflow.trigger("rayllm_search_index", documents=folder, vectors=tmp_path / "vectors")

    def outcome(run):
        run.wait_for_success()
        assert database.server.password not in run.task("index").log()
        rows = database("SELECT path, chunk_start, chunk_end, text, xmin::text FROM kb.chunks")
        return run.task("index").xcom(), set(rows)

    def search(question):
        return database("SELECT path, text FROM kb.chunks ORDER BY response <=> %s", embed(question))[0]

    run = start()
    embed = reference_model()
    summary, first = outcome(run)
    assert summary["rows_generated"] == len(first) >= 7
    assert search("I cannot log in any more")[0] == "it/passwords.html"
    assert search("Where can I charge my electric car?")[0] == "parking.md"
    database("CREATE INDEX ON kb.chunks USING hnsw (response vector_cosine_ops)")

    travel, leave = folder / "travel.md", folder / "leave.txt"
    travel.write_text(travel.read_text().replace("up to 140 euros", "as much as 165 euros"))
    leave.write_text(leave.read_text().replace("28 days", "30 days"))
    (folder / "parking.md").unlink()
    (folder / "pets.md").write_text("# Pets\n\nDogs are welcome at the office on Fridays, on a leash.\n")
    summary, second = outcome(start())

    path, text = search("How expensive may my hotel be?")
    assert (path, "165 euros" in text) == ("travel.md", True)
    assert search("May I bring my puppy to work?")[0] == "pets.md"
    assert {row[0] for row in second} == {"it/passwords.html", "leave.txt", "pets.md", "travel.md"}
    for path in ("leave.txt", "pets.md", "travel.md"):
        whole, own = (folder / path).read_text(), [row for row in second if row[0] == path]
        assert all(text == whole[start:end] for _, start, end, text, _ in own)
        assert {at for _, start, end, *_ in own for at in range(start, end)} >= set(range(len(whole.strip())))
    for *_, text, _ in second:
        [(distance,)] = database("SELECT response <=> %s FROM kb.chunks WHERE text = %s", embed(text), text)
        assert distance < 1e-3

    new_texts = {row[3] for row in second} - {row[3] for row in first}
    assert 3 <= summary["rows_generated"] == len(new_texts) <= 4
    assert summary["rows_total"] == len(second)
    same = {row[:4] for row in first} & {row[:4] for row in second}
    assert {row[:4] for row in first & second} == same != set(), "rows that stayed were not written again"
