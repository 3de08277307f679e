"""Kills every part of a running job. `make test-faults` runs the full campaign, `make test` a short one."""

import os
import random
import subprocess
from collections import Counter

import pytest

from tests.faults.campaign import Round
from tests.support.flaky_s3 import flaky_s3
from tests.support.ray_nodes import Nodes
from tests.support.s3 import Bucket

pytestmark = pytest.mark.slow

IS_FULL = os.environ.get("RAYLLM_FAULT_CAMPAIGN") == "full"
SEED = int(os.environ.get("RAYLLM_FAULT_SEED", "1"))
KILLS = {"driver": 5, "worker": 9, "engine": 9, "node": 5, "head": 5}
CAMPAIGN = {
    "disk": {**KILLS, "full disk": 18} if IS_FULL else {"driver": 1, "engine": 1, "node": 1, "full disk": 1},
    "S3": {**KILLS, "s3 errors": 18} if IS_FULL else {"worker": 1, "head": 1, "s3 errors": 1},
}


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


@pytest.mark.timeout(3600 if IS_FULL else 600)
@pytest.mark.parametrize("storage", CAMPAIGN)
def test_no_fault_loses_or_doubles_a_row(storage, nodes, seaweed_s3, small_disk, tmp_path, capsys):
    chance = random.Random(f"{SEED}/{storage}")
    kinds = [kind for kind in Counter(CAMPAIGN[storage]).elements() if kind != "full disk" or small_disk]
    chance.shuffle(kinds)
    faults, rounds = [], 0
    with flaky_s3(seaweed_s3.endpoint) as proxy:
        while kinds:
            rounds += 1
            root = f"{seaweed_s3.url if storage == 'S3' else small_disk or tmp_path}/round-{rounds}"
            rows = min(4000, 400 + 400 * len(kinds))
            job = Round(nodes, proxy, seaweed_s3.access, root, tmp_path / f"model-{rounds}", rows, chance)
            try:
                while kinds and (engines := job.wait_for_rows_in_flight()):
                    job.deal(kinds.pop(), engines)
                faults += job.finish()
            finally:
                job.abandoned = True
                print("\n".join(job.log[-60:]) if job.client.is_alive() else "")

    with capsys.disabled():
        print(f"\n{len(faults)} faults on {storage}, seed {SEED}, {rounds} job(s): no row lost or doubled")
        for kind in sorted({fault.kind for fault in faults}):
            of_kind = [fault for fault in faults if fault.kind == kind]
            worst = max(of_kind, key=lambda fault: fault.redone)
            print(f"  {kind:10} {len(of_kind):3} x, most rows redone: {worst.redone} of {worst.allowed}")
