"""The tutorial's files and commands, as far as they need no engine."""

import argparse
import re
import runpy
import shlex
from importlib import import_module
from pathlib import Path
from unittest import mock

import pytest

from airflow_provider_rayllm.client.cli.main import COMMANDS, main
from airflow_provider_rayllm.planner.fingerprint import answer_settings

ROOT = Path(__file__).parents[2]
TUTORIAL = (ROOT / "docs" / "tutorial.md").read_text()


def commands(program, page=TUTORIAL):
    blocks = "".join(re.findall(r"^```console\n(.*?)^```", page, re.M | re.S)).replace("\\\n", "")
    return [shlex.split(line, comments=True) for line in re.findall(rf"^{program} (.*)", blocks, re.M)]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    for name, text in re.findall(r"Save this as `(.*?)`:\n\n```\w+\n(.*?)```", TUTORIAL, re.S):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_the_preview_prints_the_prompt_that_the_tutorial_names(folder, capsys):
    [preview] = [command for command in commands("rayllm") if command[0] == "preview"]
    assert main(preview) == 0
    assert re.search(r"it prints is `(.*?)`", TUTORIAL)[1] in capsys.readouterr().out


def test_the_dag_asks_what_the_command_asked_for_one_day(folder):
    from airflow.sdk import DAG
    from airflow.sdk.execution_time import macros

    with mock.patch("airflow_provider_rayllm.client.cli.follow.run_and_report", return_value=0) as run:
        for command in commands("rayllm"):
            assert command[0] != "run" or main(command) == 0
    trial, whole = (call.args[0] for call in run.call_args_list)
    assert (trial.limit, whole.limit) == (2, None)

    with mock.patch.object(DAG, "__enter__", autospec=True, side_effect=DAG.__enter__) as entered:
        runpy.run_path(str(folder / "dags" / "replies.py"))
    [(_, _, dag_id, day)] = [command for command in commands("airflow") if command[:2] == ["dags", "test"]]
    [dag] = entered.call_args.args
    [task] = dag.tasks
    task.render_template_fields({"ds": day, "macros": macros})
    daily, _ = task._resolve()
    assert dag.dag_id == dag_id
    assert answer_settings(daily, daily.model, {}) == answer_settings(whole, whole.model, {})
    assert Path(daily.input_path, "tickets.jsonl").is_file()
    assert Path(daily.output_path).parent == folder / whole.output_path


def test_airflow_takes_the_tutorials_commands():
    from airflow.cli.cli_parser import get_parser

    parsed = [get_parser().parse_args(command) for command in commands("airflow")]
    assert "rayllm" in [getattr(arguments, "conn_type", None) for arguments in parsed]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")
def test_ray_takes_the_tutorials_commands():
    from ray.scripts.scripts import cli

    token, start = (cli.commands[name].make_context(name, rest).params for name, *rest in commands("ray"))
    assert (token["generate"], start["head"]) == (True, True)


def test_every_rayllm_command_in_the_manual_parses():
    parser = argparse.ArgumentParser()
    subparsers = parser.add_subparsers()
    for name in COMMANDS:
        import_module(f"airflow_provider_rayllm.client.cli.{name}").add_parser(subparsers)
    pages = [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]
    found = [command for page in pages for command in commands("rayllm", page.read_text())]
    for command in found:
        assert parser.parse_args(command).handler, command
    assert {command[0] for command in found} == set(COMMANDS)
