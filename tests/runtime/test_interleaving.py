"""Rows that share a document reach one engine together, in whichever files of a partition they lie."""

import asyncio
import itertools
from random import Random

import pytest

from airflow_provider_rayllm.runtime.file_work import FileWork
from airflow_provider_rayllm.runtime.interleaving import Outline, merged_order
from airflow_provider_rayllm.spec.job import JobSpec
from airflow_provider_rayllm.spec.request import JobRequest
from tests.support.jobs import attempt_for

INSTRUCTIONS = "Read this closely. " * 40 + "{input}"


def spread(job, documents=20, files=8, folder=""):
    """Six questions on each document, shuffled."""
    texts = [f"<{folder}{one}> {f'page {one} ' * 120}? {n}" for one in range(documents) for n in range(6)]
    Random(0).shuffle(texts)
    for number in range(files):
        job.write([{"question": text} for text in texts[number::files]], f"{folder}{number}.jsonl")
    return [text for number in range(files) for text in texts[number::files]]


def documents_in_turn(prompts):
    return [name for name, _ in itertools.groupby(prompt.split("<")[1].split(">")[0] for prompt in prompts)]


@pytest.mark.slow
def test_each_document_is_sent_once_by_partition_and_the_output_keeps_its_order(job, mocker):
    texts = spread(job, folder="dt=1/") + spread(job, folder="dt=2/")
    job.model.configure(answer="yes", delay=0.06)
    loads = mocker.spy(FileWork, "load")
    job.succeed(template=INSTRUCTIONS)
    sent = documents_in_turn(job.model.answered())
    assert [name[:4] for name in sent] == ["dt=1"] * 20 + ["dt=2"] * 20
    assert [row["question"] for row in job.rows()] == texts
    assert loads.call_count == 2 * 16, "once for the driver, and once for the worker"


@pytest.mark.slow
def test_a_stopped_job_resumes_with_each_row_answered_once(job):
    texts = spread(job)
    job.model.configure(hold_on="<7>")

    async def stop_halfway():
        attempt = attempt_for(JobRequest(run=JobSpec.parse(job.settings())))
        running = asyncio.create_task(attempt.run())
        while len(job.model.answered()) < 114:
            await asyncio.sleep(0.01)
        attempt.stop()
        return await running

    assert asyncio.run(stop_halfway()).summary.state == "stopped"
    job.model.release()
    assert job.succeed().rows_generated == 6
    assert [row["response"] for row in job.rows()] == [f"echo: {text}" for text in texts]


def test_two_engines_and_the_death_of_one_lose_no_row(job):
    texts = spread(job)
    job.model.configure(die_after=30, delay=0.01)
    assert job.succeed(num_workers=2).engine_restarts == 1
    assert [row["response"] for row in job.rows()] == [f"echo: {text}" for text in texts]


def test_a_file_that_breaks_fails_alone(job, mocker):
    spread(job)
    job.model.configure(start_delay=0.3)
    load, seen = FileWork.load, []

    def break_after_the_first_look(work, storage, shard):
        seen.append(shard.file.name)
        if shard.file.name == "3.jsonl" and seen.count("3.jsonl") > 1:
            raise ValueError("It broke.")
        return load(work, storage, shard)

    mocker.patch.object(FileWork, "load", break_after_the_first_look)
    summary = job.fail(max_shard_retries=0)
    assert (summary.shards_done, summary.shards_failed) == (7, 1)


@pytest.mark.parametrize(
    ("one", "other", "expected"),
    [
        (["iiax", "iibx"], ["iiay", "iiby"], [("a", 0), ("b", 0), ("a", 1), ("b", 1)]),
        (["iiiiiia", "iiiiiib"], ["iiiiiic", "iiiiiid"], None),
        (["aax", "aay"], ["bbx", "bby"], None),
        (["", ""], ["", ""], None),
    ],
)
def test_shards_are_merged_only_for_what_some_rows_share_across_them(one, other, expected):
    outlines = {"a": Outline(dict(enumerate(one)), 0), "b": Outline(dict(enumerate(other)), 0)}
    assert merged_order(outlines) == expected
