import json
import os
import subprocess
import sys

import psutil
import pytest

from airflow_provider_rayllm.client.bench import runner
from airflow_provider_rayllm.client.bench.legs import Measurement
from airflow_provider_rayllm.client.bench.results import LegResult, Results
from airflow_provider_rayllm.client.cli.main import main
from tests.support.airflow_services import wait_for

# Stands for a system: it starts a helper in a session of its own, then does what its leg's name says.
FAKE_LEG = """
import json, os, subprocess, sys, time
name = json.load(open(sys.argv[1]))["name"]
print(subprocess.Popen(["sleep", "100"], start_new_session=True).pid)
time.sleep(100 if name == "hangs" else 0.8)
if name == "crashes":
    os._exit(9)
work = {"rows": 4, "prompt_tokens": 50, "generated_tokens": 400}
times = {"first_request_at": time.time() - 0.5, "last_result_at": time.time()}
json.dump(work | times, open(sys.argv[2], "w"))
"""


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.slow
def test_a_leg_that_hangs_or_crashes_leaves_nothing_and_stops_no_other(
    word_tokenizer, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(runner, "_LEG_COMMAND", (sys.executable, "-c", FAKE_LEG))
    legs = [f"--leg={name}={{}}" for name in ("hangs", "crashes", "works")]
    options = [
        "--prompts=4",
        "--timeout=3",
        "--json",
        f"--tokenizer={word_tokenizer}",
        f"--results={tmp_path}",
    ]

    assert main(["bench", *legs, *options]) == 1

    results = json.loads(capsys.readouterr().out)
    assert results == json.loads((tmp_path / "results.json").read_text())
    hangs, crashes, works = results["legs"]
    assert "no result after 3 s" in hangs["error"]
    assert "code 9" in crashes["error"]
    assert works["rows_per_second"] == pytest.approx(8, rel=0.05)
    for leg in results["legs"]:
        assert is_gone(int((tmp_path / f"{leg['name']}.log").read_text()))


@pytest.mark.slow
def test_a_leg_ends_with_its_children_when_the_runner_is_gone(word_tokenizer, tmp_path):
    script = f"""
import sys
from airflow_provider_rayllm.client.bench import runner
from airflow_provider_rayllm.client.cli.main import main
runner._LEG_COMMAND = (sys.executable, "-c", {FAKE_LEG!r})
main(sys.argv[1:])
"""
    flags = ["--leg=hangs={}", "--prompts=4", f"--tokenizer={word_tokenizer}", f"--results={tmp_path}"]
    log, environment = tmp_path / "hangs.log", os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", script, "bench", *flags], env=environment) as bench:
        try:
            helper = int(wait_for(lambda: log.exists() and log.read_text(), "the leg to start"))
        finally:
            bench.kill()
    wait_for(lambda: is_gone(helper), "the leg's child to end")


@pytest.fixture
def results(plan):
    """Makes results from each leg's deviations from the same work."""

    def make(**deviations):
        legs = []
        for leg in plan(legs=list(deviations)).legs:
            work = {"rows": 12, "prompt_tokens": 600, "generated_tokens": 1200, "last_result_at": 13}
            measured = Measurement(first_request_at=10, **work | deviations[leg.name])
            legs.append(LegResult.of(leg, measured, 0, 20, "log"))
        return Results(workload="chat", rows=12, generated_tokens=1200, machine={"cores": "2"}, legs=legs)

    return make


@pytest.mark.parametrize("count", ["rows", "prompt_tokens", "generated_tokens"])
def test_a_leg_that_did_other_work_is_named(results, count):
    found = results(vllm={}, rayllm={count: 11})
    (problem,) = found.problems
    assert problem.startswith("rayllm did other work: 11 ")
    assert "same work" not in found.to_table()


def test_the_table_rates_each_leg_against_bare_vllm(results):
    table = results(vllm={}, rayllm={"last_result_at": 11.5}).to_table()
    vllm, product = (line.split() for line in table.splitlines()[3:5])
    assert vllm[:6] == ["vllm", "4.0", "1.00", "400", "10", "20"]
    assert product[:3] == ["rayllm", "8.0", "2.00"]
    assert "Every leg did the same work" in table
