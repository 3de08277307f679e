"""The Python of the newest vLLM, on this CPU. `make lint` lays it out, and checks our types against it."""

import ast
import json
import os
import shutil
import subprocess
import sys

import pyarrow.parquet as pq
import pytest

from airflow_provider_rayllm.engines.vllm.install import NEWEST
from airflow_provider_rayllm.planner.chat_format import OWN_FORMATS
from tests.support.airflow_services import REPOSITORY
from tests.support.engines import TEXT_MODEL, needs_vllm
from tests.support.injection import INJECTED

FOLDER = REPOSITORY / ".compat" / "newest-vllm"

pytestmark = [
    pytest.mark.slow,
    needs_vllm,
    pytest.mark.skipif(not FOLDER.exists(), reason="make lint lays it out"),
]


def run(*arguments, cwd=REPOSITORY, before=()):
    variables = {
        "PYTHONPATH": os.pathsep.join(map(str, [*before, FOLDER, INJECTED, REPOSITORY])),
        "TRITON_INTERPRET": "1",
        "VLLM_CACHE_ROOT": str(FOLDER / "cache"),  # two versions would evict each other's entries
    }
    done = subprocess.run(
        [sys.executable, "-m", *arguments],
        cwd=cwd,
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-3000:]
    return done.stdout


def passes(chosen, *files):
    return " passed" in run("pytest", "-q", *(f"tests/{one}.py" for one in files), "-k", chosen)


def test_it_renders_and_parses_as_the_workloads_expect():
    chosen = "test_parsers or tools_and_calls or sample_of"
    assert passes(chosen, "tasks/prompts/test_token_ids", "workloads/test_parsers")


@pytest.mark.engines
def test_it_answers_as_the_workloads_expect():
    assert passes("logprobs_agree or more_stops or at_the_start", "workloads/test_text_model")


@pytest.mark.engines
@pytest.mark.extended
def test_it_scores_classifies_calls_tools_and_shows_its_progress():
    chosen = "both_engines or start_alike or recipe_with_a_tool or shows_its_progress"
    assert passes(chosen, "workloads/test_text_model", "workloads/test_encoders")


@pytest.mark.engines
@pytest.mark.extended
def test_it_transcribes():
    assert passes("example or transformers or noise", "workloads/test_speech_model")


@pytest.mark.engines
@pytest.mark.extended
def test_a_still_newer_one_answers_without_our_hooks_and_the_job_says_so(tmp_path):
    details = shutil.copytree(
        FOLDER / f"vllm-{NEWEST}.dist-info", tmp_path / "newer" / "vllm-9.0.0.dist-info"
    )
    (details / "METADATA").write_text("Name: vllm\nVersion: 9.0.0+cpu\n")
    rows = [
        {"text": "red green blue " * 8 + "red", "own": json.dumps(one)} for one in ({"dry_multiplier": 0}, {})
    ]
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    job = {"model": TEXT_MODEL, "input_path": "in.jsonl", "input_column": "text", "output_path": "out"}
    job |= {"prompt_config": {"type": "raw"}, "sampling_column": "own", "vllm_kwargs": {"max_model_len": 64}}
    job["sampling_params"] = {"temperature": 0, "max_tokens": 3, "dry_multiplier": 5.0}
    (tmp_path / "job.yaml").write_text(json.dumps(job))

    command = ("airflow_provider_rayllm.client.cli", "run", "--json", "--config", "job.yaml")
    summary = json.loads(run(*command, cwd=tmp_path, before=[details.parent]))

    plain, dry = pq.read_table(tmp_path / "out")["response"].to_pylist()
    assert plain == " green blue red" != dry
    assert "the cluster has 9.0.0+cpu" in summary["warnings"][0]
    assert summary["accelerations"]["decode_attention"].startswith("off: ")


def test_we_know_each_architecture_whose_chats_it_writes_by_code():
    registry = ast.parse((FOLDER / "vllm/renderers/registry.py").read_bytes())
    (table,) = (one for one in registry.body if ast.unparse(one).startswith("_VLLM_RENDERERS ="))
    own = {mode for mode, (module, _) in ast.literal_eval(table.value).items() if module != "hf"}
    architectures = [
        name.value
        for branch in ast.walk(ast.parse((FOLDER / "vllm/config/model.py").read_bytes()))
        if isinstance(branch, ast.If) and ast.unparse(branch.test).startswith("arch ")
        if ast.unparse(branch.body[0]).removeprefix("self.tokenizer_mode = ").strip("'") in own
        for name in ast.walk(branch.test)
        if isinstance(name, ast.Constant)
    ]
    assert len(architectures) > 8
    assert [name for name in architectures if not OWN_FORMATS.match(name)] == []
