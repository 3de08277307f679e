"""The jobs of stored-d652ca7.tar.gz: what it newly stores, and the older kinds that it writes otherwise."""

import asyncio
import base64
import contextlib
import os
import shutil
import subprocess
from pathlib import Path
from unittest import mock

import jobs_7d99990 as older
import stored
from history import cut_short, days, engine_that, finished, job_of, with_cells
from stored import INPUT, MODEL, OUTPUT, ROOT, write_input
from tokenizers import Tokenizer, models, pre_tokenizers

from airflow_provider_rayllm.spec.job import JobSpec
from airflow_provider_rayllm.spec.request import JobRequest
from tests.support import postgres
from tests.support.documents import docx, paragraph, pdf, picture, write_files
from tests.support.fake_engine import FakeModel, fake_whisper
from tests.support.jobs import attempt_for, questions, retry_job, run_job
from tests.support.sound import encoded, tone

ENCODER = ROOT / "encoder"
# With the default, these jobs would lose their replaced answers a week after they were stored.
KEPT = {"keep_replaced_days": 365_000}


def changed(job, **settings):
    """The next run has other settings."""
    return job | {"settings": job["settings"] | settings}


def edited(job, name, rows):
    write_input(rows, name)
    return job | {"input": job["input"] | {name: rows}}


def only(job, *actions):
    return job | {"actions": actions}


def in_place(job):
    """Its published answers have other settings, so reuse_from passes it over."""
    return only(job, "resume", "rewrite")


def slow(job):
    return job | {"is_slow": True}


# Several columns

TICKETS = with_cells(question=lambda n: f"{'spam' if n % 3 == 2 else 'bill'} {n}")
COLUMNS = {
    "topic": {"task": "classify", "labels": ["bill", "spam"], "template": "Topic? {input}"},
    "summary": {"template": "{input}, a {topic}", "when": [["topic", "!=", "spam"]]},
}


def columns():
    vector = {"task": "embed", "model": FakeModel(ENCODER).path, "input_column": "summary"}
    return job_of(TICKETS, output_columns=COLUMNS | {"vector": vector})


def replaced_column():
    job = finished(changed(columns(), overwrite=True, **KEPT))
    other = job["settings"]["output_columns"] | {"summary": {"template": "In short: {input}"}}
    return in_place(finished(job, output_columns=other))


# Checks and approvals

HOLDS = {"type": "share", "where": [["id", "<", 9]], "at_least": 1}
MISSES = {"type": "accuracy", "against": "question", "at_least": 0.5}
ALWAYS_HELD = {"held_after": ["resume", "retry", "reuse", "rewrite"]}


def checks_passed():
    job = finished(job_of(), output_path=str(ROOT / "baseline"))
    drift = {"type": "drift", "against": str(ROOT / "baseline"), "at_most": 0.5}
    return finished(changed(job, checks=[HOLDS, drift, MISSES | {"severity": "warn", "name": "right"}]))


def check_missed():
    job = job_of(checks=[HOLDS, MISSES])
    assert run_job(**job["settings"]).error_code == "check_failed"
    return job | ALWAYS_HELD


def approved():
    """The reason holds for these files alone."""
    job = check_missed()
    stored.publish(OUTPUT)
    return job | {"held_after": ["reuse", "rewrite"]}


def with_a_delta_table(job):
    table = stored.TABLES["delta"](ROOT, "replies").as_output
    return changed(job, output_table=table) | {"output_table": "delta"}


def awaiting_approval():
    """An Airflow task's replacement of what is published and committed."""
    job = finished(with_a_delta_table(job_of(files=days(3))))
    job = changed(job, template="Q: {input}", overwrite=True, publish=False)
    request = JobRequest(run=JobSpec.parse(job["settings"]), task_run="replies/answer/1", job_name="try-1")
    assert asyncio.run(attempt_for(request).run()).summary.partitions_held == 2
    return job | ALWAYS_HELD


def gated_half_done():
    return cut_short(job_of(checks=[HOLDS], publish=False)) | ALWAYS_HELD


# A proxy


def proxied():
    """The fake encoder tells only a text's length, so the proxy cannot learn the rows of the middle one."""

    def text(number):
        label = ["bill", "spam"][number % 2]
        return f"{label} {number:04}" + "." * (3 if number % 42 < 2 else 9 * (number % 2))

    FakeModel(MODEL, max_sequences=256)
    proxy = {"model": FakeModel(ENCODER, max_sequences=256).path, "agreement": 0.98}
    rows = [{"id": number, "question": text(number)} for number in range(4200)]
    job = job_of(rows, **COLUMNS["topic"], proxy=proxy, rows_per_shard=2100)
    del job["input"]  # no action rewrites it
    return only(slow(job), "resume") | {"compared": ["id", "response", "response_answered_by"]}


def proxy_stopped_after(answers):
    job = proxied()
    with engine_that(die_after=answers, die_always=True):
        assert run_job(**job["settings"], max_engine_restarts=0).state == "failed"
    return job


def proxy_calibrated():
    job = proxy_stopped_after(1800)
    assert list(OUTPUT.rglob("*.calibration"))
    return job


def proxy_removed():
    """The model's own answers stay, and the proxy's labels are owed."""
    return changed(finished(proxied()), proxy=None) | {"compared": ["id", "response"]}


# Documents and recordings


def folder_of(files, format, column, **settings):
    write_files(INPUT, files)
    paths = {"model": str(MODEL), "input_path": str(INPUT), "output_path": str(OUTPUT)}
    options = {"input_options": {"format": format}, "input_column": column, "rows_per_shard": 3}
    return {"settings": paths | options | settings}


def documents(**settings):
    files = {
        "a.txt": "plain",
        "b.md": "# marked",
        "c.html": "<p>tagged</p>",
        "d.pdf": pdf("first", "second"),
        "more/e.docx": docx(paragraph("wörd")),
        "more/f.txt": "last",
    }
    return slow(folder_of(files, "documents", "text", **settings))


def damaged_document():
    job = documents(max_failed_rows=1)
    write_files(INPUT, {"g.pdf": b"%PDF-1.7 and no more"})
    return finished(job)


def pages():
    files = {"a.pdf": pdf("one", "two", size=(72, 72)), "b.pdf": pdf("three", size=(72, 36))}
    prompt = {"template": "{image} {text}"}
    return slow(folder_of(files, "pages", "image", prompt_config=prompt, keep_columns=["path", "page"]))


def recording(number):
    return encoded(tone(0.05, 400 + 100 * number))


def recordings():
    fake_whisper(MODEL)
    files = {f"{number}.wav": recording(number) for number in range(4)}
    return folder_of(files, "files", "path", task="transcribe", language="de")


def recordings_in_cells():
    fake_whisper(MODEL)
    cells = [f"data:audio/wav;base64,{base64.b64encode(recording(n)).decode()}" for n in range(2)]
    rows = [{"id": number, "question": cell} for number, cell in enumerate(cells)]
    return finished(job_of(rows, task="transcribe", keep_columns=["id"]))


def named_images():
    write_files(ROOT / "photos", {"0.png": picture("red"), "1.png": picture("blue")})
    prompt = {
        "template": "{image}{input}",
        "image_column": "photo",
        "allowed_folders": [str(ROOT / "photos")],
    }
    with stored.versions_that_outlive_a_copy():
        job = finished(job_of(with_cells(photo=lambda n: f"{n % 2}.png"), prompt_config=prompt))
    return job | {"names_files": True}


# One row to many


def pieces(chunk, **settings):
    tokenizer = Tokenizer(models.WordLevel({"?": 0}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(MODEL / "tokenizer.json"))
    (MODEL / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    (MODEL / "config.json").write_text('{"max_position_embeddings": 40}')
    texts = [" ".join(f"Line {line} of téxt {number} ends." for line in range(7)) for number in range(2)]
    rows = [{"id": number, "question": text} for number, text in enumerate([*texts, "Short."])]
    return slow(job_of(rows, task="embed", chunk=chunk, **settings))


def samples():
    return job_of(explode=True, sampling_params={"n": 2, "seed": 7})


def exploded_lists():
    (ROOT / "steps.py").write_text(
        "async def answer(row, llm) -> list[str] | None:\n"
        "    words = (await llm.generate(row['question'])).text.split()\n"
        "    return [words, [], None][row['id'] % 3]\n"
    )
    return finished(job_of(input_column=None, row_function=f"{ROOT}/steps.py:answer", explode=True))


# Reruns

MENDED = [*questions(5), {"id": 5, "question": "mended"}]


def replaced():
    """The next run undoes a change of the prompt."""
    return in_place(finished(finished(job_of(overwrite=True, **KEPT)), template="Q: {input}"))


def replacement_half_done():
    """The old files are still published, beside a staged one."""
    return cut_short(changed(finished(job_of()), template="Q: {input}", overwrite=True))


def edit_undone():
    finished(job_of(**KEPT))
    (INPUT / "a.jsonl").unlink()
    return edited(finished(job_of(MENDED, "b.jsonl", **KEPT)), "b.jsonl", questions(6))


def edit_half_done():
    job = edited(finished(job_of()), "a.jsonl", [*MENDED, *questions(2, first=6)])
    return cut_short(job, answers=2)


def renamed_partition():
    job = finished(job_of(files=days(3)))
    (INPUT / "dt=2026-12-02").rename(INPUT / "dt=2026-12-03")
    return finished(
        job | {"input": {name.replace("-02", "-03"): rows for name, rows in job["input"].items()}}
    )


def dropped_file():
    """The file has come back since its answers were dropped."""
    files = {"one/a.jsonl": questions(3), "two/a.jsonl": questions(3, first=3)}
    job = finished(job_of(files=files, missing_input="drop", **KEPT))
    shutil.rmtree(INPUT / "two")
    return edited(finished(job), "two/a.jsonl", files["two/a.jsonl"])


def failures_accepted():
    job = job_of([*questions(4), {"id": 4}, {"id": 5}], max_failed_rows=0)
    assert run_job(**job["settings"]).state == "failed"
    assert retry_job(OUTPUT, overrides={"max_failed_rows": 2}).state == "succeeded"
    return only(job, "resume")  # any other output has the job's own limit


def shrunk_trial():
    return finished(finished(job_of(**KEPT), limit=4), limit=2)


def short_ways():
    FakeModel(MODEL, answer='{"day": "2026-12-01"}')
    schema = {"type": "object", "properties": {"day": {"type": "string", "format": "date"}}}
    rows = with_cells(choices=lambda n: [{"text": "no"}, {"text": f"yes {n}"}], price=lambda n: n / 4)
    prompt = {"system_prompt": "Be brief.", "template": "{input} {choices[1].text} {price}"}
    return finished(job_of(rows, "a.parquet", output_schema=schema, **prompt))


# Output tables


def in_postgres():
    table = stored.Postgres()
    table.execute("DROP SCHEMA IF EXISTS kb CASCADE")
    job = finished(job_of(files=days(3), task="embed", output_table=table.as_output))
    program = Path(postgres.__file__).parents[2] / ".tools/pgvector/bin/pg_dump"
    dump = subprocess.check_output([program, "--inserts", "--no-owner", "--no-privileges"], text=True)
    statements = (line for line in dump.splitlines() if line and not line.startswith(("--", "\\", "SET ")))
    stored.DUMP.write_text("\n".join(statements))
    return slow(job) | {"output_table": "postgres"}


def with_a_row_to_replace(job):
    """The next commit must know the row that it deletes as its own."""
    return only(edited(job, "dt=2026-12-02/a.jsonl", MENDED[3:]), "resume")


@contextlib.contextmanager
def servers():
    with postgres.with_pgvector() as server, mock.patch.dict(os.environ, postgres.Database(server).variables):
        yield


AGAIN = ["half-done", "error-row", "openai", "row-function", "delta-older-snapshot", "iceberg"]
# How each job came about, and how many requests it still has to pay for.
JOBS = {name: older.JOBS[name] for name in AGAIN} | {
    "redo-half-done": (lambda: only(older.redo(has_an_engine=False), "resume", "retry"), 3),
    "columns": (lambda: finished(columns()), 0),
    "columns-half-done": (lambda: cut_short(columns(), answers=8), 4),
    "column-replaced": (replaced_column, 0),
    "checks-passed": (checks_passed, 0),
    "check-missed": (check_missed, 0),
    "approved": (approved, 0),
    "awaiting-approval": (awaiting_approval, 0),
    "gated-half-done": (gated_half_done, 1),
    "proxy": (lambda: finished(proxied()), 0),
    "proxy-half-sampled": (lambda: proxy_stopped_after(1700), 168),
    "proxy-calibrated": (proxy_calibrated, 68),
    "proxy-removed": (proxy_removed, 2332),
    "documents": (damaged_document, 0),
    "documents-half-done": (lambda: cut_short(documents()), 1),
    "pages": (lambda: finished(pages()), 0),
    "recordings": (lambda: finished(recordings()), 0),
    "recordings-half-done": (lambda: only(cut_short(recordings(), answers=2), "resume", "retry"), 2),
    "recordings-in-cells": (recordings_in_cells, 0),
    "named-images": (named_images, 0),
    "chunk-fills-the-context": (lambda: finished(pieces({})), 0),
    "chunk-half-done": (lambda: cut_short(pieces({"tokens": 16, "overlap": 6})), 8),
    "samples": (lambda: finished(samples()), 0),
    "samples-half-done": (lambda: cut_short(samples()), 1),
    "exploded-lists": (exploded_lists, 0),
    "replaced": (replaced, 0),
    "replacement-half-done": (replacement_half_done, 1),
    "edit-undone": (edit_undone, 0),
    "edit-half-done": (edit_half_done, 1),
    "renamed-partition": (renamed_partition, 0),
    "dropped-file": (dropped_file, 0),
    "failures-accepted": (failures_accepted, 0),
    "trial-limit": (shrunk_trial, 2),
    "short-ways": (short_ways, 0),
    "delta-edited": (lambda: with_a_row_to_replace(finished(with_a_delta_table(job_of(files=days(3))))), 1),
    "postgres": (in_postgres, 0),
    "postgres-edited": (lambda: with_a_row_to_replace(in_postgres()), 1),
}
# The first four rows are saved.
TRANSFORMS = {
    "columns": ({"output_columns": COLUMNS | {"summary": {"template": "A {topic}: {input}"}}}, TICKETS)
}
