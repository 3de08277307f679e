"""Stores jobs with a release's own code, beside what that release makes of each afterwards.

With the release checked out in RELEASE, and this file and jobs_COMMIT.py in the present tree:

    PYTHONPATH=RELEASE python tests/released/freeze.py tests/released/stored-COMMIT.tar.gz

A history returns its job's `settings` and `input`, and where they apply:

    actions       the only ones to try
    held_after    the actions that end with a result that must be approved
    compared      the only columns to record
    output_table, names_files, is_slow    what its tests need

It starts a small Ray for `transform`. Never write an archive again: add one for the new release.
"""

import contextlib
import gzip
import importlib
import json
import os
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import stored
from stored import ROOT

from tests.support.fake_engine import FakeModel
from tests.support.injection import inject

STATUS_KEYS = ("state", "rows_total", "rows_done", "rows_failed", "rows_truncated", "generated_tokens")


@contextlib.contextmanager
def copy_of(folder):
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copytree(folder, scratch, dirs_exist_ok=True)
        with contextlib.chdir(scratch):
            yield Path(scratch)


def forget_requests(folder):
    for log in folder.glob("*/*.log"):
        log.unlink()


def actions_for(job):
    has_a_point = {
        "retry": job["status"]["state"] == "failed",
        "rewrite": not job.get("needs_its_input"),
        "approve": "resume" in job.get("held_after", ()) and bool(job["reviews"]),
    }
    return job.get("actions") or [name for name in stored.ACTIONS if has_a_point.get(name, True)]


def freeze_job(folder, history, owed):
    FakeModel(folder / "model")
    with contextlib.chdir(folder):
        job = history()
        forget_requests(folder)
        for commit in folder.glob("*/_delta_log/*.json"):  # a remark in it names the real folder
            commit.write_text(commit.read_text().replace(str(folder.resolve()), str(ROOT)))
        job |= {"status": {key: stored.status()[key] for key in STATUS_KEYS}, "rows": {}}
        job["reviews"] = stored.reviews()
    for name in actions_for(job):
        with copy_of(folder), stored.surroundings_of(job):
            job["rows"][name] = stored.ACTIONS[name](job)
            if name == "resume":
                job |= {"owed": stored.paid(), "seeds": stored.seeds()}
            assert (len(job["owed"]), stored.paid()) == (owed, job["owed"]), (folder.name, name)
    (folder / "job.json").write_text(json.dumps(job))


def freeze_transform(ray, folder, settings, rows):
    FakeModel(folder / "model")
    job = {"settings": {"input_column": "question", **settings}, "input": rows}
    stored.transform(ray, folder, job["settings"], rows[:4])
    forget_requests(folder)
    with copy_of(folder) as copy:
        job["rows"] = stored.transform(ray, copy, job["settings"], rows[::-1])
        job |= {"owed": stored.paid(), "seeds": stored.seeds()}
    assert len(job["owed"]) == (len(rows) - 4) * len(settings.get("output_columns", [None]))
    (folder / "job.json").write_text(json.dumps(job))


def pack(folder, path):
    def plain(member):
        member.mtime, member.uid, member.gid, member.uname, member.gname = 0, 0, 0, "", ""
        return None if "__pycache__" in member.name else member

    with (
        path.open("xb") as file,
        gzip.GzipFile("", "wb", fileobj=file, mtime=0) as packed,
        tarfile.open(fileobj=packed, mode="w") as archive,
    ):
        for kind in sorted(folder.iterdir()):
            archive.add(kind, kind.name, filter=plain)


def main(archive):
    inject()
    os.environ.update(HF_HUB_OFFLINE="1", RAY_USAGE_STATS_ENABLED="0", USER="reviewer")
    release = importlib.import_module(archive.name.removesuffix(".tar.gz").replace("stored-", "jobs_"))
    with tempfile.TemporaryDirectory() as scratch:
        with getattr(release, "servers", contextlib.nullcontext)():
            for name, (history, owed) in release.JOBS.items():
                freeze_job(Path(scratch, "jobs", name), history, owed)
        import ray

        with ray.init(address="local", num_cpus=2, include_dashboard=False):
            for name, (settings, rows) in release.TRANSFORMS.items():
                freeze_transform(ray, Path(scratch, "transforms", name), settings, rows)
        pack(Path(scratch), archive)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
