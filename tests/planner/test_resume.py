"""A later run does only what is missing, and never mixes answers."""

import asyncio
import os
import shutil

import pytest

from airflow_provider_rayllm.checkpoint import envelope
from airflow_provider_rayllm.io.storage.router import Storage
from airflow_provider_rayllm.spec.job import JobSpec
from airflow_provider_rayllm.spec.request import JobRequest
from airflow_provider_rayllm.status.partitions import read_partition
from tests.support.fake_engine import FakeEngine
from tests.support.jobs import attempt_for, questions


def stop_after(job, rows, meanwhile=None, **settings):
    """Run until the engine has answered `rows`. Then stop, or await `meanwhile` and let it end."""

    async def run():
        attempt = attempt_for(JobRequest(run=JobSpec.parse(job.settings(**settings))))
        running = asyncio.create_task(attempt.run())
        while len(job.model.answered()) < rows:
            assert not running.done()
            await asyncio.sleep(0.005)
        attempt.stop() if meanwhile is None else await meanwhile()
        return (await running).summary

    job.model.configure(delay=0.02, max_sequences=4)
    try:
        return asyncio.run(run())
    finally:
        job.model.configure(delay=0)


def snapshot(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_a_finished_run_starts_no_engine_and_writes_nothing(job):
    job.write(20)
    job.succeed()
    before = snapshot(job.output)
    summary = job.succeed(num_workers=3, vllm_kwargs={"gpu_memory_utilization": 0.5}, rows_per_shard=7)
    assert (summary.rows_resumed, summary.rows_generated, job.model.starts()) == (20, 0, 1)
    assert snapshot(job.output) == before


@pytest.mark.parametrize("own_path", [False, True])
def test_a_stopped_run_saves_its_rows_and_resumes_on_other_workers(job, own_path):
    job.write(100)
    config = {"path": str(job.folder / "checkpoints")} if own_path else {}
    stopped = stop_after(job, 15, checkpoint_config=config)
    assert stopped.state == read_partition(Storage(), str(job.output)).status == "stopped"
    assert bool(list(job.folder.glob("checkpoints/**/*.chunk"))) == own_path

    summary = job.succeed(num_workers=2, checkpoint_config=config)
    assert summary.rows_resumed == stopped.rows_generated >= 15
    assert summary.rows_generated == 100 - summary.rows_resumed
    assert len(job.model.answered()) <= 105
    assert not list(job.folder.rglob("*.chunk"))
    job.assert_each_row_once(100)


@pytest.mark.parametrize("config", [{"checkpoint_frequency": 5}, {"checkpoint_interval": 0.05}])
def test_rows_are_saved_by_count_and_by_time(job, config):
    job.write(50)
    job.model.configure(delay=0.03, max_sequences=4)
    job.succeed(checkpoint_config={**config, "cleanup_checkpoint": False})
    assert len(list(job.output.rglob("*.chunk"))) >= 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "named"),
    [
        (
            {"sampling_params": {"temperature": 0.9}},
            "sampling_params.temperature: was the default, is now 0.9",
        ),
        ({"template": "Q: {input}"}, "template"),
        ({"prompt_config": {"type": "raw"}}, "prompt_config.type"),
        ({"vllm_kwargs": {"quantization": "fp8"}}, "vllm_kwargs.quantization"),
    ],
)
def test_a_changed_setting_is_refused_by_name_and_replaced_on_request(job, change, named):
    job.write(6)
    job.succeed(rows_per_shard=2)
    before = snapshot(job.output)
    error = job.fail(**change).error
    assert named in error
    assert "overwrite=True" in error
    assert snapshot(job.output) == before

    assert job.succeed(**change, overwrite=True).rows_generated == 6
    assert len(list(job.output.glob("part-*"))) == 1
    assert job.succeed(**change, overwrite=True).rows_generated == 0


def test_other_weights_under_the_same_name_are_refused(job):
    job.write(2)
    job.succeed()
    (job.model.folder / "model.safetensors").write_bytes(b"retrained")
    assert "model: was" in job.fail().error


def test_settings_may_change_while_nothing_was_answered(job):
    job.write(2)
    job.model.configure(start_error="no such dtype")
    job.fail(vllm_kwargs={"dtype": "float7"})
    job.model.configure(start_error=None)
    job.succeed()
    job.assert_each_row_once(2)


def test_a_changed_file_is_redone_alone(job):
    job.write(3)
    job.write([{"id": 3, "question": "wrong"}], "b.jsonl")
    job.succeed()
    job.write(2, "b.jsonl", first=3)
    assert job.succeed().rows_generated == 2
    job.assert_each_row_once(5)


def test_the_same_bytes_written_again_are_no_change_nor_is_a_moved_output(job):
    job.write(3)
    job.succeed()
    job.write(3)
    shutil.copytree(job.output, job.folder / "moved")
    assert job.succeed(output_path=job.folder / "moved").rows_resumed == 3


def test_a_late_file_is_processed_on_its_own(job):
    job.write(4)
    job.succeed()
    job.write(2, "0-late.jsonl", first=4)
    summary = job.succeed()
    assert (summary.rows_resumed, summary.rows_generated) == (4, 2)
    job.assert_each_row_once(6)


def test_a_late_file_that_does_not_fit_is_refused_by_name(job):
    job.write(2)
    job.succeed()
    job.write([{"id": 2, "question": "question 2", "extra": 1}], "late.jsonl")
    assert "late.jsonl does not fit" in job.fail().error
    assert (job.output / "_SUCCESS").exists()
    job.succeed(overwrite=True)
    assert [row["extra"] for row in job.rows()] == [None, None, 1]


def test_resume_can_be_turned_off(job):
    job.write(3)
    job.succeed()
    assert job.succeed(checkpoint_config={"resume_from_checkpoint": False}).rows_generated == 3
    job.assert_each_row_once(3)


def flip_a_byte(file):
    times, data = file.stat(), bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)
    os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))


@pytest.mark.parametrize("harm", [os.unlink, flip_a_byte])
@pytest.mark.parametrize(
    ("pattern", "redone"),
    [("part-000001*", 2), ("**/000001.done", 2), ("**/*.plan", 0), ("**/*.state", 0), ("_SUCCESS", 0)],
)
def test_a_damaged_or_missing_file_is_noticed_and_only_its_rows_are_redone(job, harm, pattern, redone):
    job.write(6)
    job.succeed(rows_per_shard=2)
    harm(next(job.output.glob(pattern)))
    assert job.succeed(rows_per_shard=2).rows_generated == redone
    assert read_partition(Storage(), str(job.output)).status == "complete"
    job.assert_each_row_once(6)


def test_a_lost_plan_leaves_no_surplus_file(job):
    job.write(6)
    job.succeed(rows_per_shard=2)
    next(job.output.rglob("*.plan")).unlink()
    assert "3 output file(s)" in job.fail().error
    assert "3 output file(s)" in job.succeed(overwrite=True).warnings[0]
    job.assert_each_row_once(6)


def test_a_job_never_takes_its_own_output_for_input(job):
    job.write(3)
    for _ in range(2):
        in_place = job.succeed(
            input_path=f"{job.input}/*.jsonl", output_path=job.input, output_format="jsonl"
        )
        assert in_place.rows_total == 3
    job.succeed(input_path=job.input / "a.jsonl")
    error = job.fail(input_path=f"{job.output}/*.parquet", output_column="second", overwrite=True).error
    assert "The input is the output" in error
    job.assert_each_row_once(3)


@pytest.mark.parametrize(("before", "after"), [("", "dt=1"), ("dt=1", ""), ("dt=1", "dt=1/hour=0")])
def test_input_that_was_partitioned_anew_is_refused_and_not_doubled(job, before, after):
    old = job.write(3, f"./{before}/a.jsonl")
    job.succeed()
    os.unlink(old)
    job.write(3, f"./{after}/a.jsonl")
    assert "partitioned anew" in job.fail(overwrite=True).error
    job.assert_each_row_once(3)


@pytest.mark.parametrize("turns", range(16))
def test_a_stop_that_coincides_with_the_end_of_a_wait_is_not_lost(job, mocker, turns):
    async def start(_, trial):
        attempt.stop()
        for _ in range(turns):  # of the event loop, while the stop makes its way down
            await asyncio.sleep(0)

    job.write(200)
    job.model.configure(delay=0.02)
    mocker.patch.object(FakeEngine, "start", start)
    attempt = attempt_for(JobRequest(run=JobSpec.parse(job.settings())))
    assert asyncio.run(attempt.run()).summary.state == "stopped"
    assert len(job.model.answered()) < 200


def test_a_damaged_chunk_is_redone(job):
    job.write(60)
    stopped = stop_after(job, 20, checkpoint_config={"checkpoint_frequency": 5})
    flip_a_byte(next(job.output.rglob("*.chunk")))
    assert 0 < job.succeed().rows_resumed < stopped.rows_generated
    job.assert_each_row_once(60)


@pytest.mark.slow
def test_a_chunk_that_vanishes_during_the_run_is_redone(job):
    async def remove_a_chunk():
        next(job.output.rglob("*.chunk")).unlink()

    job.write(80)
    assert (
        stop_after(job, 30, remove_a_chunk, checkpoint_config={"checkpoint_frequency": 5}).state
        == "succeeded"
    )
    job.assert_each_row_once(80)


def test_without_its_checkpoints_an_output_is_redone_but_never_mixed(job):
    job.write(6)
    job.succeed(rows_per_shard=2)
    shutil.rmtree(job.output / "_rayllm")
    assert "answers that this run would not give" in job.fail(template="Q: {input}").error
    assert "have lost their plan" in job.fail().error
    assert job.succeed(overwrite=True).rows_generated == 6
    job.assert_each_row_once(6)


def test_nothing_that_we_did_not_write_is_deleted(job):
    job.write(2)
    job.succeed()
    theirs = [job.output / name for name in ("part-00000.parquet", "notes.txt", "_rayllm/chunks/mine.chunk")]
    for file in theirs:
        file.write_text("not ours")
    job.succeed(template="Q: {input}", overwrite=True)
    assert [file.read_text() for file in theirs] == ["not ours"] * 3


def test_another_tools_finished_output_is_left_alone(job):
    job.write(2)
    job.output.mkdir()
    (job.output / "_SUCCESS").touch()
    assert "another tool" in job.fail(overwrite=True).error
    assert os.listdir(job.output) == ["_SUCCESS"]


@pytest.mark.slow
def test_of_two_runs_at_one_output_the_later_wins_and_the_earlier_says_so(job):
    async def run_another():
        job.model.configure(delay=0)
        later = JobSpec.parse(job.settings(template="new {input}", overwrite=True))
        assert (await attempt_for(JobRequest(run=later)).run()).summary.state == "succeeded"

    job.write(300)
    assert "Another run took over" in stop_after(job, 25, run_another, rows_per_shard=20).error
    assert [row["response"] for row in job.rows()] == [
        f"echo: new {row['question']}" for row in questions(300)
    ]


def test_a_newer_format_is_refused_and_not_taken_for_damage(job, monkeypatch):
    job.write(2)
    monkeypatch.setattr(envelope, "FORMAT_VERSION", 99)
    job.succeed()
    monkeypatch.undo()
    assert "checkpoint format 99" in job.fail().error
