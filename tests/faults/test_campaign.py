"""Harms every part of a running job. `make test-faults` runs the full campaign, `make test` a short one."""

import os
import random
import subprocess
import time
from collections import Counter
from contextlib import suppress

import pytest

from tests.faults.campaign import DELAY, Fault, Round
from tests.faults.dealer import Dealer, TooLateError
from tests.support.fake_engine import FakeModel
from tests.support.flaky_s3 import flaky_s3
from tests.support.ray_nodes import Nodes
from tests.support.s3 import Bucket

IS_FULL = os.environ.get("RAYLLM_FAULT_CAMPAIGN") == "full"
SEED = int(os.environ.get("RAYLLM_FAULT_SEED", "1"))

pytestmark = [pytest.mark.slow, pytest.mark.engines, pytest.mark.timeout(1200 if IS_FULL else 600)]

# How often each kind is dealt: in the short campaign, and in the full one.
BLOWS = {
    "disk": {
        "driver": (1, 2),
        "engine": (1, 10),
        "worker": (0, 8),
        "node": (0, 2),
        "head": (0, 1),
        "full disk": (1, 12),
        "storage error": (0, 2),
        "bug": (0, 2),
        "second run": (0, 1),
    },
    "S3": {
        "driver": (0, 2),
        "engine": (0, 10),
        "worker": (0, 8),
        "node": (0, 2),
        "head": (1, 2),
        "S3 errors": (1, 20),
        "S3 outage": (0, 3),
        "storage error": (0, 1),
        "bug": (0, 1),
        "second run": (0, 2),
    },
}
LOSSES = {"worker with a slow row": (1, 18), "node with a slow row": (1, 2)}
DEADLY_ROWS = {"deadly row, adjacent": (2, 10), "deadly row, scattered": (1, 10)}
BAD_REQUESTS = {"request hangs once": (1, 200), "request always hangs": (1, 100), "half a surrogate": (1, 80)}
REWRITES = {"driver while reusing": (1, 8)}


def deck(counts, chance):
    kinds = [kind for kind, count in counts.items() for _ in range(count[IS_FULL])]
    chance.shuffle(kinds)
    return kinds


@pytest.fixture
def chance(request):
    return random.Random(f"{SEED}/{request.node.name}")


@pytest.fixture(scope="module")
def nodes(seaweed_endpoint):
    # The cluster has its own identity: no key travels with the job.
    with Nodes(Bucket(seaweed_endpoint, "").environment) as nodes:
        nodes.add({"num_cpus": 1}, {"num_cpus": 1})
        yield nodes


@pytest.fixture
def small_disk(tmp_path):
    """A real file system that can be filled, or `None` without the right to mount one."""
    folder = tmp_path / "disk"
    folder.mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs", folder], capture_output=True
    ).returncode:
        assert not IS_FULL, (
            "The full campaign mounts a small disk to fill. Run it as root, or in `unshare -rm`."
        )
        yield None
    else:
        yield folder
        subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.fixture(scope="module")
def dealt(pytestconfig):
    faults = []
    yield faults
    with pytestconfig.pluginmanager.get_plugin("capturemanager").global_and_fixture_disabled():
        print(f"\n{len(faults)} faults hit jobs that lost and doubled no row, seed {SEED}")
        for kind in sorted({fault.kind for fault in faults}):
            of_kind = [fault for fault in faults if fault.kind == kind]
            worst = max(of_kind, key=lambda fault: fault.redone)
            print(f"  {kind:24} {len(of_kind):3} x, most rows redone: {worst.redone} of {worst.allowed}")


@pytest.fixture
def start(nodes, seaweed_s3, tmp_path, dealt):
    """Starts a job, by default on S3."""
    jobs = []

    def start(rows, folder=seaweed_s3.url, behaviour=None, **settings):
        name = f"round-{len(jobs)}"
        model = FakeModel(tmp_path / name, **{"delay": DELAY, "max_sequences": 8, **(behaviour or {})})
        jobs.append(Round(nodes, proxy, seaweed_s3.access, f"{folder}/{name}", model, rows, **settings))
        return jobs[-1]

    with flaky_s3(seaweed_s3.endpoint) as proxy:
        yield start
        for job in jobs:
            job.abandoned = True
            for run in job.runs:
                run.join(30)
            print("\n".join(job.log[-80:]))


def deal_while_rows_last(job, kinds, chance):
    while kinds and (engines := job.wait_for_rows_in_flight()):
        time.sleep(chance.uniform(0, 0.6))  # to any moment between two checkpoints
        print(time.strftime("%X"), kinds[-1])
        with suppress(TooLateError):  # the next job gets it
            Dealer(job, engines, chance).deal(kinds[-1])
            kinds.pop()


def test_the_full_campaign_has_500_faults():
    tables = [*BLOWS.values(), LOSSES, DEADLY_ROWS, BAD_REQUESTS, REWRITES]
    assert sum(full for table in tables for _, full in table.values()) >= 500


@pytest.mark.parametrize("storage", BLOWS)
def test_no_fault_loses_or_doubles_a_row(storage, start, seaweed_s3, small_disk, tmp_path, chance, dealt):
    kinds = [kind for kind in deck(BLOWS[storage], chance) if kind != "full disk" or small_disk]
    folder = seaweed_s3.url if storage == "S3" else small_disk or tmp_path / "disk"
    while kinds:
        # Rows go on flowing while a second run starts.
        job = start(min(4000, 400 + 200 * len(kinds) + 1000 * kinds.count("second run")), folder)
        deal_while_rows_last(job, kinds, chance)
        job.finish()
        dealt += job.faults


def test_losses_do_not_end_a_job_that_saves_rows_nor_blame_a_slow_row(start, chance, dealt):
    kinds = deck(LOSSES, chance)
    # One worker, so that every loss counts against the same max_engine_restarts.
    job = start(300 + 110 * len(kinds), behaviour={"hold_on": "slow"}, marks={0: "slow"}, num_workers=1)
    deal_while_rows_last(job, kinds, chance)
    job.model.release()
    job.finish()
    assert (kinds, job.failed_tries, job.summary.engine_restarts) == ([], [], len(job.faults))
    dealt += job.faults


@pytest.mark.extended
def test_exactly_the_rows_that_kill_engines_become_error_rows(start, chance, dealt):
    kinds = sorted(deck(DEADLY_ROWS, chance))
    adjacent, rows = kinds.count("deadly row, adjacent"), 200 + 30 * len(kinds)
    numbers = [*range(40, 40 + adjacent), *chance.sample(range(100, rows), len(kinds) - adjacent)]
    marks = dict.fromkeys(numbers, "poison")
    job = start(rows, behaviour={"die_on": "poison"}, marks=marks, max_failed_rows=len(kinds))
    job.runs[0].join(60 + 15 * len(kinds))
    deaths = job.model.events("deaths")
    for kind, number in zip(kinds, numbers, strict=True):
        job.faults.append(Fault(kind, {one["pid"] for one in deaths if one["prompt"] == job.prompts[number]}))
        assert job.faults[-1].engines_ended
    job.finish(dict.fromkeys(numbers, "kept killing the engine"))
    assert job.failed_tries == []
    assert job.model.starts() <= 2 * len(kinds) + 5 + 1  # the second worker's first start
    dealt += job.faults


@pytest.mark.extended
def test_bad_requests_cost_no_engine(start, chance, dealt):
    # Far enough apart that they never fill an engine, and followed by rows that flow while they are noticed.
    marks = {20 * index: kind for index, kind in enumerate(deck(BAD_REQUESTS, chance))}
    behaviour = {"stall_once_on": "hangs once", "stall_on": "always hangs", "garble_on": "surrogate"}
    job = start(
        max(marks) + 1500,
        behaviour={**behaviour, "delay": 0.5, "max_sequences": 32},
        marks=marks,
        timeouts={"stall": 2},
        max_failed_rows=len(marks),
    )
    errors = {"request always hangs": "made no token for 2 s, 2 times", "half a surrogate": "surrogate pair"}
    job.finish({number: errors[kind] for number, kind in marks.items() if kind in errors})
    hangs = {"request hangs once": 1, "request always hangs": 2}
    assert Counter(event["prompt"] for event in job.model.events("stalls")) == {
        job.prompts[number]: hangs[kind] for number, kind in marks.items() if kind in hangs
    }
    assert (job.failed_tries, job.summary.engine_restarts) == ([], 0)
    dealt += map(Fault, marks.values())


@pytest.mark.extended
def test_no_answer_is_paid_for_again_when_the_driver_dies_while_it_reuses_them(start, nodes, chance, dealt):
    job = start(400, behaviour={"delay": 0}, overwrite=True, rows_per_shard=10)
    job.finish()
    for number, kind in enumerate(deck(REWRITES, chance)):
        chance.shuffle(job.prompts)
        job.write_input(f"{number}.jsonl")
        job.summary, tries = None, len(job.failed_tries)
        job.start_a_run()
        job.wait_for(lambda: any(".chunk" in one.path for one in job.storage.list_tree(job.root)), "reuse")
        time.sleep(chance.uniform(0, 0.8))  # to a moment before, during or after the claims
        nodes.driver().kill()
        job.finish()
        assert (len(job.failed_tries), len(job.model.answered())) == (tries + 1, 400)
        dealt.append(Fault(kind))
