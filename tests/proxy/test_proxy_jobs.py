"""Whole jobs with a proxy, on the fake engine."""

import asyncio
import json
import time
from collections import Counter
from pathlib import Path

import pytest

from airflow_provider_rayllm.errors import ConfigError
from airflow_provider_rayllm.io.storage.router import Storage
from airflow_provider_rayllm.runtime import dispatcher
from airflow_provider_rayllm.runtime.proxy.cohort import Cohort
from airflow_provider_rayllm.runtime.transform.spec import TransformSpec
from airflow_provider_rayllm.spec.job import JobSpec
from airflow_provider_rayllm.spec.request import JobRequest
from airflow_provider_rayllm.status.overview import read_overview
from airflow_provider_rayllm.status.report.page import render_report
from tests.support.engines import EMBEDDING_MODEL
from tests.support.jobs import LocalBackend, attempt_for, read_output
from tests.support.pieces import with_a_tokenizer


def texts_by(rows, who, column="response"):
    return [row["question"] for row in rows if row[f"{column}_answered_by"] == who]


def agreement_of(rows, column="response"):
    labelled = [row for row in rows if row[column]]
    assert all(row[column] in row["question"] for row in labelled if row[f"{column}_answered_by"] == "model")
    return sum(row[column] in row["question"] for row in labelled) / len(labelled)


def stop_when(world, is_time, **settings):
    async def run():
        attempt = attempt_for(JobRequest(run=JobSpec.parse(world.job.settings(**world.settings(**settings)))))
        running = asyncio.create_task(attempt.run())
        while not (is_time() or running.done()):
            await asyncio.sleep(0)
        attempt.stop()
        return (await running).summary

    assert asyncio.run(run()).state == "stopped"


@pytest.mark.slow
def test_the_proxy_answers_its_share_on_one_gpu_and_only_the_models_answers_are_reused(job, world, tmp_path):
    job.write(world.rows(4500)[:1500], "day=1/a.jsonl")
    job.write(world.rows(4500)[1500:], "day=2/a.jsonl")
    summary, rows = world.run(backend=LocalBackend(room=1), rows_per_shard=1000), job.rows()
    by_proxy, by_model = texts_by(rows, "proxy"), texts_by(rows, "model")
    assert sorted(by_model) == sorted(world.asked)
    assert (summary.rows_by_proxy, summary.rows_generated) == (len(by_proxy), len(by_model))
    assert (summary.rows_done, summary.rows_resumed, summary.warnings) == (4500, 0, [])
    assert len(by_proxy) > 1500
    assert 0.95 <= agreement_of(rows) < 1
    assert {row["response_probabilities"] is None for row in rows if row["question"] in by_proxy[:9]} == {
        True
    }
    assert (job.model.starts(), world.encoder.starts(), len(world.embedded)) == (1, 1, 4500)
    assert "bill 0" in world.embedded  # without the template's words
    assert not list(job.output.rglob("*.chunk"))

    measured = summary.proxy["response"]
    assert measured.share == round(len(by_proxy) / 4500, 4)
    assert sum(label.rows for label in measured.labels.values()) == 1000
    assert all(0.9 <= label.agreement < 1 for label in measured.labels.values())
    overview = read_overview(Storage(), str(job.output))
    assert overview.summary.proxy == world.run().proxy == summary.proxy
    assert f"It answered <b>{measured.share:.0%}</b>" in render_report(Storage(), str(job.output))
    assert not world.asked + world.embedded

    world.run(None, output_path=str(tmp_path / "other"), reuse_from=str(job.output))
    assert sorted(world.asked) == sorted(by_proxy)
    assert all(row["response"] in row["question"] for row in read_output(tmp_path / "other"))

    world.run(0.98)
    assert set() < set(world.asked) < set(by_proxy)
    assert agreement_of(job.rows()) >= 0.98
    by_proxy = texts_by(job.rows(), "proxy")
    assert world.run(None).proxy == {}
    assert sorted(world.asked) == sorted(by_proxy)
    assert "response_answered_by" not in job.rows()[0]
    assert not list(job.output.rglob("*.calibration"))


@pytest.mark.slow
@pytest.mark.usefixtures("small_samples")
def test_stops_at_each_stage_end_in_the_output_of_an_unbroken_run(job, world, tmp_path):
    job.write(world.rows(1800))
    job.model.configure(max_sequences=16)
    world.run(output_path=str(tmp_path / "unbroken"), rows_per_shard=300)
    paid = set(world.asked)
    world.asked.clear()
    world.embedded.clear()
    stop_when(world, lambda: len(world.embedded) > 900, rows_per_shard=300)
    stop_when(world, lambda: len(world.asked) > 300, rows_per_shard=300)
    stop_when(world, lambda: job.output.joinpath("part-000000.rayllm.parquet").exists(), rows_per_shard=300)
    (stored,) = job.output.rglob("*.calibration")
    before = stored.read_bytes()
    assert job.retry().state == "succeeded"
    assert job.rows() == read_output(tmp_path / "unbroken")
    assert (set(world.asked), stored.read_bytes()) == (paid, before)
    assert len(world.asked) < len(paid) + 60  # those in flight


@pytest.mark.slow
@pytest.mark.usefixtures("small_samples")
def test_a_later_day_takes_the_training_and_is_calibrated_on_its_own_rows(job, world):
    def run(day, rows, **more):
        name = f"dt=2026-12-0{day}"
        job.write(world.rows(rows, first=day * 10_000), f"{name}/a.jsonl")
        place = {"input_path": str(job.input / name), "output_path": str(job.output / name)}
        summary = world.run(**place, **more)
        assert agreement_of(read_output(place["output_path"])) >= 0.95
        return summary

    world.noise = 0.2
    run(1, 1500)
    assert run(2, 900).rows_by_proxy > 450  # which two samples would not leave
    world.noise = 3
    assert "cannot imitate the model" in run(3, 800).warnings[0]
    assert len(world.asked) == 800
    # Since that training no longer fits, wherever it is found.
    assert "too small to gain" in run(4, 800, reuse_from=str(job.output / "dt=2026-12-01")).warnings[0]
    assert not world.embedded


@pytest.mark.slow
@pytest.mark.usefixtures("small_samples")
def test_a_column_has_a_proxy_beside_repeated_and_failing_rows_and_later_columns_use_its_labels(job, world):
    job.write([*world.rows(1600), *[{"question": "spam again"}] * 300, *[{"question": "skip"}] * 50])
    world.fails_on = "77"
    columns = {
        "topic": world.settings(when=[("question", "!=", "skip")]),
        "reply": {"template": "{topic}!", "when": [("topic", "=", "bill")]},
    }
    summary = job.succeed(output_columns=columns, output_format="jsonl", max_failed_rows=50)

    def read():
        return [json.loads(line) for file in sorted(job.output.glob("part-*")) for line in file.open()]

    rows = read()
    assert agreement_of(rows, "topic") >= 0.95
    assert summary.columns["topic"].rows_by_proxy == len(by_proxy := texts_by(rows, "proxy", "topic")) > 300
    assert Counter(world.asked)["spam again"] == 1
    assert "spam again" not in by_proxy
    assert all((row["reply"] == "echo: bill!") == (row["topic"] == "bill") for row in rows)
    assert {row["topic_answered_by"] for row in rows[-50:]} == {None}

    failed, world.fails_on = [row["question"] for row in rows if row["topic_error"]], None
    world.asked.clear()
    again = job.retry(retry_failed_rows=True)
    assert sorted(world.asked) == sorted(failed) != []
    assert (texts_by(read(), "proxy", "topic"), again.proxy) == (by_proxy, summary.proxy)


@pytest.mark.slow
@pytest.mark.extended
@pytest.mark.usefixtures("small_samples")
def test_engines_die_and_a_shard_fails_while_the_proxy_is_prepared(job, world, monkeypatch):
    job.write(world.rows(1800))
    edited = job.write(world.rows(90, first=5000), "b.jsonl")
    world.encoder.configure(die_after=700)
    job.model.configure(die_after=200)
    draw = Cohort.draw
    monkeypatch.setattr(Cohort, "draw", lambda *given: (draw(*given), Path(edited).write_text("{}"))[0])
    summary = job.fail(**world.settings(rows_per_shard=300))
    assert (summary.engine_restarts, summary.shards_done, summary.shards_failed) == (2, 6, 1)
    assert summary.rows_by_proxy == len(texts_by(job.rows(), "proxy")) > 300
    assert agreement_of(job.rows()) >= 0.95


@pytest.mark.slow
@pytest.mark.usefixtures("small_samples")
def test_no_engine_is_released_during_a_long_calibration(job, world, monkeypatch):
    job.write(world.rows(1500))
    backend, calibrate, closed = LocalBackend(), Cohort.calibrate, []

    def calibrate_slowly(*given):
        monkeypatch.setattr(dispatcher, "_RELEASE_IDLE_AFTER_SECONDS", 0.5)
        before = backend.room._value
        time.sleep(2.5)
        closed.append(backend.room._value - before)
        return calibrate(*given)

    monkeypatch.setattr(Cohort, "calibrate", calibrate_slowly)
    world.run(backend=backend, num_workers=2)
    assert closed == [0]


def test_a_small_job_goes_to_the_model_whole_and_keeps_the_answers_of_a_job_without_a_proxy(job, world):
    job.write(world.rows(6))
    world.run(None)
    job.write(world.rows(3, first=10), "b.jsonl")
    summary = world.run()
    assert summary.warnings == [
        "The proxy of response: the job is too small to gain, so the model answers its 3 new row(s)."
    ]
    assert (len(world.asked), len(texts_by(job.rows(), "model")), world.encoder.starts()) == (3, 9, 0)


def test_an_embedding_model_that_is_not_there_is_refused_before_any_engine_starts(job, world):
    job.write(world.rows(6))
    error = job.fail(**world.settings(proxy={"model": str(job.folder / "none")})).error
    assert error.startswith("proxy.model: ")
    assert job.model.starts() == 0


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ({"output_columns": {"a": {"task": "embed"}}}, "no column has that"),
        ({"prompt_config": {"type": "multimodal"}, "template": None}, "reads only text"),
        ({"proxy": {"model": "m", "agreement": 95}}, "proxy.agreement"),
        (
            {"output_columns": {"a": {}, "b": {"when": [("a_probabilities.bill", ">", 0.5)]}}},
            "b uses 'a_probabilities', which is null where the proxy answers",
        ),
        ({"proxy": {"agreement": 0.9}}, "proxy.model: Field required"),
    ],
)
def test_settings_that_cannot_work_are_refused(job, world, settings, error):
    with pytest.raises(ConfigError, match=error):
        JobSpec.parse(job.settings(**world.settings(**settings)))


def test_another_task_refuses_a_proxy_before_any_engine_starts(job, world):
    job.write(world.rows(6))
    error = job.fail(**world.settings(task="generate", labels=None)).error
    assert ("proxy has no effect on task='generate'" in error, job.model.starts()) == (True, 0)


def test_a_check_on_the_probabilities_is_refused_before_any_engine_starts(job, world):
    job.write(world.rows(6))
    check = {"type": "share", "where": [("response_probabilities.bill", ">", 0.5)], "at_least": 0.2}
    assert "is null where the proxy answers" in job.fail(**world.settings(checks=[check])).error
    assert job.model.starts() == 0


def test_a_transform_refuses_a_proxy(world):
    with pytest.raises(ConfigError, match="one block at a time"):
        TransformSpec.parse(world.settings(model="m", input_column="question"))


@pytest.mark.slow
def test_the_pieces_of_a_few_texts_are_sampled_one_by_one(job, world, small_samples):
    with_a_tokenizer(job.model.folder, EMBEDDING_MODEL, 512)
    lines = [row["question"] + " x" * 4 for row in world.rows(1500)]
    job.write([{"question": ". ".join(lines[first::3])} for first in range(3)])
    summary = world.run(chunk={"tokens": 9}, rows_per_shard=400)
    assert summary.rows_total == 1500
    assert summary.rows_by_proxy == len(texts_by(job.rows(), "proxy")) > 300
