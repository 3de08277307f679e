"""The command on a real Ray, which has the user's code only if the job brings it."""

import json

import pytest

from airflow_provider_rayllm.client.cli.main import main
from airflow_provider_rayllm.client.cluster.run import run_job
from airflow_provider_rayllm.spec.job import JobSpec
from airflow_provider_rayllm.spec.request import JobRequest
from tests.support.jobs import read_output

pytestmark = pytest.mark.slow

FUNCTION = """
    import os
    from pathlib import Path
    import house_style  # only runtime_env brings it

    async def f(row, llm) -> str:
        if row["id"] == 2 and not Path(os.environ["MENDED"]).exists():
            raise OSError("The service is down.")
        return (await llm.generate(house_style.GREETING + row["question"])).text
"""


def test_code_and_packages_travel_and_a_retry_needs_them_again(job, module, ray_cluster, monkeypatch, capsys):
    def rayllm(*arguments):
        main([*map(str, arguments), "--ray-address", ray_cluster.address, "--json"])
        return json.loads(capsys.readouterr().out)

    module(FUNCTION)
    module("GREETING = 'Hi, '", "packages/house_style/__init__.py")
    monkeypatch.chdir(job.folder / "code")
    monkeypatch.setenv("RAY_AUTH_TOKEN", ray_cluster.token)
    environment = {"py_modules": ["packages/house_style"], "env_vars": {"MENDED": str(job.folder / "mended")}}
    (config := job.folder / "job.yaml").write_text(json.dumps({"runtime_env": environment}))
    job.write(4)
    paths = ("--model", job.model.path, "--input", job.input, "--output", job.output)
    summary = rayllm("run", *paths, "--row-function", "mine:f", "--config", config)
    assert (summary["error"], summary["rows_generated"]) == (None, 3)
    assert job.rows()[2]["response_error"] == "mine.py, line 7, in f: OSError: The service is down."

    (job.folder / "mended").touch()
    assert (
        "give the retry the same runtime_env"
        in job.retry(retry_failed_rows=True, row_function="mine:f").error
    )
    assert rayllm("retry", job.output, "--failed-rows", "--config", config)["rows_generated"] == 1
    assert [row["response"] for row in job.rows()] == [f"echo: Hi, question {number}" for number in range(4)]


def test_nothing_of_one_jobs_code_or_runtime_env_reaches_the_next_on_a_warm_engine(job, module, ray_cluster):
    def run(name, **settings):
        function = module(f"""
            import builtins, os
            async def f(row, llm) -> list[str | None]:
                found = [getattr(builtins, "left", None), os.environ.get("LEFT")]
                builtins.left = os.environ["LEFT"] = "{name}"
                return ["{name}", *found]
        """)
        spec = JobSpec.parse(job.settings(row_function=function, output_path=job.folder / name, **settings))
        summary = run_job(JobRequest(run=spec), cluster=ray_cluster).summary
        return summary.engines_reused, read_output(job.folder / name)[0]["response"]

    job.write(1)
    assert run("first", keep_warm=120) == (0, ["first", None, None])
    assert run("apart", runtime_env={"env_vars": {"LEFT": "set"}}) == (0, ["apart", None, "set"])
    assert run("next") == (1, ["next", None, None])
