import json
import sys

import pytest

from airflow_provider_rayllm.client.cli.main import main
from airflow_provider_rayllm.spec.request import SECRETS_FILE
from tests.support.mock_dashboard import TOKEN

JOB = ["--model", "org/model", "--input", "/in", "--output", "/out", "--input-column", "q"]


@pytest.fixture
def rayllm(dashboard, monkeypatch, capsys):
    monkeypatch.setenv("RAY_AUTH_TOKEN", TOKEN)
    monkeypatch.delenv("HF_TOKEN", raising=False)
    dashboard.on_submit = lambda job: job.say("a line of the job") or job.succeed()

    def run(*arguments):
        return main([*arguments, "--ray-address", dashboard.address]), *capsys.readouterr()

    return run


def test_with_json_standard_output_holds_only_the_summary(rayllm):
    code, out, err = rayllm("run", *JOB, "--json")
    assert (code, json.loads(out)["rows_total"]) == (0, 10)
    assert "a line of the job" in err
    assert "10 of 10 rows" in err


def test_a_terminal_gets_a_progress_bar(rayllm, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    _, out, err = rayllm("run", *JOB)
    assert "100%|" in err
    assert "succeeded" in out


def test_flags_win_over_the_file_and_keep_the_rest_of_it(rayllm, dashboard, tmp_path):
    config = tmp_path / "job.yaml"
    config.write_text("model: other\nsampling_params: {top_p: 0.5, temperature: 1}\nnum_workers: [1, 3]\n")
    rayllm("run", *JOB, "--config", str(config), "--temperature", "0", "--template", "Q: {input}")
    spec = dashboard.job.request["run"]
    assert (spec["model"], spec["num_workers"], spec["template"]) == ("org/model", [1, 3], "Q: {input}")
    assert (spec["sampling_params"]["temperature"], spec["sampling_params"]["top_p"]) == (0, 0.5)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("modle: x", "Did you mean 'model'"),
        ("model: x", "Give --input, --output, --input-column"),
        ("- a list", "must hold settings by name"),
        ("a: [", "Cannot read"),
    ],
)
def test_a_wrong_file_is_one_message_and_no_job(rayllm, dashboard, tmp_path, content, message):
    (tmp_path / "job.yaml").write_text(content)
    code, out, err = rayllm("run", "--config", str(tmp_path / "job.yaml"))
    assert (code, out, dashboard.submitted) == (1, "", [])
    assert message in err


def test_a_wrong_task_is_refused_before_a_remote_job_is_submitted(rayllm, dashboard, tmp_path):
    (tmp_path / "job.yaml").write_text("task: embedd")
    code, _, err = rayllm("run", *JOB, "--config", str(tmp_path / "job.yaml"))
    assert (code, dashboard.submitted) == (1, [])
    assert "Did you mean 'embed'" in err


def test_a_failed_job_exits_with_1_its_cause_and_its_summary(rayllm, dashboard):
    dashboard.on_submit = lambda job: job.fail("The engine ran out of memory.", rows_done=3)
    code, out, err = rayllm("run", *JOB, "--json")
    assert (code, json.loads(out)["rows_done"]) == (1, 3)
    assert err.endswith("rayllm: The engine ran out of memory.\n")


def test_aws_keys_reach_a_remote_cluster_only_on_request(rayllm, dashboard, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "my-id")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "my-secret")
    rayllm("run", *JOB)
    assert SECRETS_FILE not in dashboard.job.files
    rayllm("run", *JOB, "--forward-aws-credentials")
    assert dashboard.job.files[SECRETS_FILE]["aws_secret_access_key"] == "my-secret"


def test_retry_sends_the_named_shards_and_the_new_resources(rayllm, dashboard):
    assert (
        rayllm("retry", "/out/", "--shard", "a", "--shard", "b", "--failed-rows", "--num-workers", "3")[0]
        == 0
    )
    assert dashboard.job.request["retry"] == {
        "output_path": "/out",
        "shards": ["a", "b"],
        "overwrite": False,
        "retry_failed_rows": True,
        "truncated_rows": False,
        "max_tokens": None,
        "row_function": None,
        "column_functions": {},
        "runtime_env": {},
        "overrides": {"num_workers": 3},
    }


def test_retry_goes_to_the_cluster_of_the_last_run(rayllm, dashboard, monkeypatch):
    rayllm("run", *JOB)
    origin = dashboard.job.request["origin"]
    monkeypatch.setattr("airflow_provider_rayllm.status.partitions.read_origin", lambda *_: origin)
    assert main(["retry", "/out"]) == 0
    assert dashboard.job.request["retry"]["output_path"] == "/out"


def test_another_command_at_the_same_output_leaves_a_running_job_alone(rayllm, dashboard):
    rayllm("run", *JOB)
    running = dashboard.job
    running.state = "RUNNING"
    assert rayllm("retry", "/out")[0] == rayllm("run", *JOB, "--temperature", "0")[0] == 0
    assert running.state == "RUNNING"


def test_every_input_is_taken_and_a_tokenizers_path_is_made_absolute(
    rayllm, dashboard, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "job.yaml").write_text("vllm_kwargs: {tokenizer: ./words}")
    rayllm("run", *JOB, "--input", "/more", "--config", "job.yaml")
    spec = dashboard.job.request["run"]
    assert (spec["input_path"], spec["vllm_kwargs"]) == (["/in", "/more"], {"tokenizer": f"{tmp_path}/words"})


def test_a_setting_that_the_file_gives_twice_is_refused(rayllm, tmp_path):
    (tmp_path / "job.yaml").write_text(
        "sampling_params: {temperature: 0}\nsampling_params: {max_tokens: 5}\n"
    )
    code, _, err = rayllm("run", *JOB, "--config", str(tmp_path / "job.yaml"))
    assert code
    assert "line 2: sampling_params is given twice" in err
