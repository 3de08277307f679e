"""Whole jobs on folders of documents."""

import json
import shutil

import pytest

from airflow_provider_rayllm.client.cli.main import main
from airflow_provider_rayllm.client.cluster.run import run_job
from airflow_provider_rayllm.io.sources.documents.parsing import pool
from airflow_provider_rayllm.io.storage.router import Storage
from airflow_provider_rayllm.planner.documents import bundling
from airflow_provider_rayllm.spec.inputs import InputOptions
from airflow_provider_rayllm.spec.job import JobSpec
from airflow_provider_rayllm.spec.request import JobRequest
from airflow_provider_rayllm.status.missing import missing_by_input
from airflow_provider_rayllm.status.overview import read_overview
from airflow_provider_rayllm.status.report.failed_rows import read_failed_rows
from tests.support.document_job import echoes, notes
from tests.support.documents import SCAN, docx, paragraph, pdf, picture

pytestmark = pytest.mark.slow  # parsers are processes


def test_each_document_is_a_row_and_a_bad_one_an_error_row_that_names_it(job):
    good = {
        "a.pdf": pdf("one", "two"),
        "b/c.DOCX": docx(paragraph("three")),
        "_d.html": "<p>four",
        "README.md": "# 5",
    }
    bad = {"scan.pdf": pdf(SCAN), "broken.pdf": b"%PDF-", "blank.docx": docx(""), "empty.txt": ""}
    job.write(good | bad | {"e.xlsx": "x", ".hidden.txt": "x", "cover.pdf": pdf(SCAN, *["x"] * 10)})
    assert job.fail().error_code == "too_many_failed_rows"
    assert job.cost(max_failed_rows=4) == ([], 0)
    answers = job.answers()
    assert [answers[name] for name in good] == ["echo: one\n\ntwo", "echo: three", "echo: four", "echo: # 5"]
    assert [name for name in answers if answers[name].startswith(f"{job.input}/{name}: it ")] == sorted(bad)
    assert list(job.rows()[0])[:3] == ["path", "text", "response"]
    failed = read_failed_rows(Storage(), read_overview(Storage(), str(job.output)))
    assert [row.file for row in failed] == sorted(bad)
    skipped, omitted = job.summary.warnings[:2]
    assert ("1 .xlsx" in skipped, "cover.pdf (the picture on page 1)" in omitted) == (True, True)
    for name in bad:  # they had no answer to lose
        (job.input / name).unlink()
    assert (job.cost(), len(job.rows())) == (([], 0), 5)


def test_a_rerun_parses_and_pays_for_only_what_has_changed(job):
    job.write(files := notes(*range(30)))
    assert job.cost(rows_per_shard=10)[1] == 30
    parts = sorted(job.output.glob("part-*"))
    untouched = parts[1].stat().st_mtime_ns
    job.write(files)  # the same again
    assert (job.cost(rows_per_shard=10), job.model.starts(), len(parts)) == (([], 0), 1, 3)
    job.write(changes := {"3.txt": "edited", "25.txt": "note 52", "new.md": "new"})
    assert missing_by_input(
        Storage(), str(job.output), [str(job.input)], None, InputOptions(format="documents")
    )
    assert job.cost(rows_per_shard=10) == (sorted(changes), 3)
    assert (job.answers(), job.stored_texts()) == (
        echoes(files | changes),
        sorted((files | changes).values()),
    )
    assert parts[1].stat().st_mtime_ns == untouched
    assert not missing_by_input(
        Storage(), str(job.output), [str(job.input)], None, InputOptions(format="documents")
    )


def test_renamed_and_moved_documents_cost_nothing(job):
    job.write(notes(1, 2))
    job.succeed()
    (job.input / "1.txt").rename(job.input / "one.txt")
    job.input = job.input.rename(job.folder / "elsewhere")
    assert (job.cost(), job.answers()) == (([], 0), {"2.txt": "echo: note 2", "one.txt": "echo: note 1"})


def test_a_deleted_document_is_refused_kept_or_dropped(job):
    job.write(notes(1, 2, 3))
    job.succeed()
    (job.input / "2.txt").unlink()
    refusal = job.fail()
    assert (refusal.error_code, "2.txt is no longer in the input" in refusal.error) == ("input_missing", True)
    job.write({"1.txt": "edited"})
    assert job.cost(missing_input="keep") == (["1.txt"], 1)
    assert job.answers() == echoes(notes(2, 3) | {"1.txt": "edited"})
    assert job.cost(missing_input="drop") == ([], 0)
    assert (sorted(job.answers()), job.stored_texts()) == (["1.txt", "3.txt"], ["edited", "note 3"])
    job.write(notes(2))
    assert job.cost() == (["2.txt"], 0)


def test_a_document_that_was_renamed_and_edited_is_followed_but_a_like_one_is_no_sign(job):
    form = "Dear customer, here is your invoice for this month.\n"
    job.write({"a.txt": form + "First words\nSecond words\nThird", "b.txt": form + "12 euros"})
    job.succeed()
    (job.input / "a.txt").unlink()
    job.write({"c.txt": form + "40 euros"})
    assert job.fail().error_code == "input_missing"
    job.write({"a2.md": form + "First words\nSecond words\nLast"})
    assert (job.cost(), sorted(job.answers())) == ((["a2.md"], 2), ["a2.md", "b.txt", "c.txt"])


def test_a_refused_run_leaves_no_text_of_a_deleted_document_for_good(job):
    job.write(notes(1, 2))
    job.succeed()
    (job.input / "1.txt").unlink()
    job.write({"secret.txt": "secret"})
    job.fail()
    (job.input / "secret.txt").unlink()
    job.write(notes(1))
    assert (job.cost(), job.stored_texts()) == (([], 0), ["note 1", "note 2"])


def test_another_prompt_is_refused_before_any_parsing_and_parses_nothing_again(job):
    job.write(notes(1))
    job.succeed()
    job.write(notes(2))
    assert (job.fail(template="Say {input}").error_code, job.parsed) == ("settings_changed", ["1.txt"])
    assert job.cost(template="Say {input}", overwrite=True) == (["2.txt"], 2)


def test_daily_additions_do_not_pile_up_small_files(job, monkeypatch):
    monkeypatch.setattr(bundling, "_MOST_SMALL_BUNDLES", 2)
    for day in range(3):
        job.write(notes(day))
        assert job.cost() == ([f"{day}.txt"], 1)
    assert (len(list(job.output.glob("part-*"))), job.answers()) == (1, echoes(notes(0, 1, 2)))


def test_lost_or_damaged_bundles_are_parsed_again_and_nothing_is_paid(job):
    job.write(notes(1, 2))
    job.succeed(rows_per_shard=1)
    first, second = job.output.glob("_rayllm/documents/*.rows")
    first.unlink()
    second.write_bytes(second.read_bytes()[:-9])
    assert (job.cost(), job.answers()) == ((["1.txt", "2.txt"], 0), echoes(notes(1, 2)))


def test_a_retry_of_failed_rows_reads_their_documents_again_and_no_others(job):
    job.write(notes(1, 2) | {"3.pdf": b"%PDF-"})
    job.fail(max_failed_rows=0)
    job.write({"3.pdf": pdf("mended"), "1.txt": "edited", "4.txt": "new"})
    job.parsed.clear()
    assert job.retry(retry_failed_rows=True).state == "succeeded"
    assert (job.parsed, job.answers()) == (["3.pdf"], echoes(notes(1, 2) | {"3.pdf": "mended"}))
    assert job.retry(overwrite=True).state == "succeeded"
    assert (job.answers()["1.txt"], len(job.model.answered())) == ("echo: edited", 5)


def test_partitions_filters_and_a_trial(job):
    job.write({"dt=1/a.txt": "a", "dt=1/b.txt": "b", "dt=2/x/c.txt": "c", "dt=3/d.txt": "d"})
    chosen = {
        "partitions": ["dt=1", "dt=2"],
        "filters": [("path", "!=", "dt=1/b.txt")],
        "template": "{dt} {input}",
    }
    assert job.cost(limit=1, **chosen) == (["a.txt", "b.txt", "c.txt"], 1)
    assert job.cost(**chosen) == ([], 1)
    assert job.answers() == {"dt=1/a.txt": "echo: 1 a", "dt=2/x/c.txt": "echo: 2 c"}


def test_answers_follow_a_renamed_partition(job):
    job.write({"dt=1/a.txt": "a", "dt=1/b.txt": "b", "dt=2/c.txt": "c"})
    job.succeed()
    (job.input / "dt=1").rename(job.input / "dt=3")
    assert (job.cost()[1], sorted(job.answers())) == (0, ["dt=2/c.txt", "dt=3/a.txt", "dt=3/b.txt"])
    assert job.stored_texts() == ["a", "b", "c"]


def test_the_cluster_parses_and_not_the_driver(job, ray_cluster):
    job.write(notes(1) | {"a.pdf": pdf("one"), "b.pdf": b"%PDF-"})
    summary = run_job(
        JobRequest(run=JobSpec.parse(job.settings(max_failed_rows=1))), cluster=ray_cluster
    ).summary
    assert (summary.state, summary.rows_failed, job.answers()["a.pdf"]) == ("succeeded", 1, "echo: one")


def test_documents_that_move_into_partitions_are_not_published_twice(job):
    job.write(notes(1))
    job.succeed()
    shutil.rmtree(job.input)
    job.write({"dt=1/1.txt": "note 1"})
    assert job.fail().error_code == "input_repartitioned"


def test_documents_in_a_bucket(job, moto_s3):
    storage, root = Storage(moto_s3.access), moto_s3.url
    settings = {"access": moto_s3.access, "input_path": f"{root}/in", "output_path": f"{root}/out"}
    for name, text in (notes(1, 2) | {"_posts/3.md": "post"}).items():
        storage.write(f"{root}/in/{name}", text.encode())
    assert job.cost(**settings) == (["1.txt", "2.txt", "3.md"], 3)
    storage.write(f"{root}/in/2.txt", b"edited")
    assert (job.cost(**settings), job.summary.rows_total) == ((["2.txt"], 1), 3)
    assert len(storage.list_folder(f"{root}/out/_rayllm/documents").files) == 1


def test_pages_have_their_number_their_text_and_their_image(job):
    job.write({"a.pdf": pdf("one", SCAN, size=(200, 800))})
    pages = {
        "input_options": {"format": "pages"},
        "input_column": "image",
        "prompt_config": {"template": "{image}?"},
    }
    assert job.cost(**pages) == (["a.pdf"], 2)
    assert [(row["path"], row["page"], row["text"], row["image"][:2]) for row in job.rows()] == [
        ("a.pdf", 1, "one", b"\xff\xd8"),
        ("a.pdf", 2, "", b"\xff\xd8"),
    ]
    job.write({"a.pdf": pdf("new", "one", SCAN, size=(200, 800))})
    assert job.cost(**pages) == (["a.pdf"], 1)


@pytest.mark.parametrize(
    ("files", "wanted"),
    [
        ({"a.txt": "Dear Sir,\nthanks, and more.", "b.txt": "Hello\nworld"}, "documents"),
        ({"a.md": "text\nmore", "b.txt": "Hello\nmore"}, "documents"),
        ({"a.pdf": pdf("text")}, "documents"),
        ({"a.pdf": pdf("text"), "metadata.json": '{"by": "us"}'}, "documents"),
        ({"a.tiff": "x"}, "pages"),
        ({"a.wav": "x"}, "files"),
    ],
)
def test_a_folder_without_format_is_refused_with_the_setting(job, files, wanted):
    job.write(files)
    assert f'input_options={{"format": "{wanted}"}}' in job.fail(input_options={}).error
    assert not job.model.starts()


@pytest.mark.parametrize(("name", "path"), [("a.txt", ""), ("a.csv", ""), ("a.text", "a.text")])
def test_a_table_beside_documents_is_still_read(job, name, path):
    others = {"one.png": picture("red"), "README.md": "Hi", "notes.md": "Hi", "codebook.pdf": pdf("x")}
    job.write({name: "id,text\n1,one\n2,two\n"} | others)
    assert job.succeed(input_options={}, input_path=str(job.input / path)).rows_total == 2


def test_a_wrong_column_or_a_missing_library_is_refused_before_any_work(job, monkeypatch):
    job.write(notes(1, 2))
    assert "There are: path, text." in job.fail(input_column="body").error
    monkeypatch.setattr(pool, "find_spec", lambda name: None)
    assert "airflow-provider-rayllm[documents]" in job.fail().error
    assert (job.parsed, job.model.starts()) == ([], 0)


def test_the_preview_parses_only_the_first_documents(job, capsys):
    job.write(notes(*range(30)))
    (config := job.folder / "job.yaml").write_text(json.dumps(job.settings(model=None)))
    assert main(["preview", "--config", str(config)]) == 0
    printed = capsys.readouterr()
    assert ("\n1.txt\n" in printed.out, "note 1" in printed.out, len(job.parsed)) == (True, True, 20)
    assert "first 20 of 30 files" in printed.out + printed.err
    assert not job.output.exists()
