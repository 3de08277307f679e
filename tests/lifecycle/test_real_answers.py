"""The operator on real vLLM and S3, on a cluster that has neither Airflow nor this package."""

import io
import json
import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from airflow_provider_rayllm.client.cluster.embedded import embedded_ray
from airflow_provider_rayllm.io.storage.router import Storage
from tests.support.airflow_services import REPOSITORY, connection_to
from tests.support.injection import INJECTED

pytestmark = [pytest.mark.slow, pytest.mark.engines]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS, MODES = 20, ("waiting", "deferred")
# In a process of its own, so that the tests' process does not keep torch and the model.
GREEDY_DECODING = """
import json, sys
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

name, questions = sys.argv[1], json.load(sys.stdin)
tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
torch.set_num_threads(1)  # the job starts meanwhile
answers, by_length = {}, sorted(questions, key=len)  # so that a batch has little padding
for first in range(0, len(questions), 16):
    asked = by_length[first : first + 16]
    chats = [[{"role": "user", "content": question}] for question in asked]
    batch = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
    )
    tokens = model.generate(**batch, do_sample=False, max_new_tokens=16)[:, batch["input_ids"].shape[1] :]
    texts = tokenizer.batch_decode(tokens, skip_special_tokens=True)
    answers.update(zip(asked, zip(texts, batch["attention_mask"].sum(dim=1).tolist())))
print(json.dumps(list(zip(*(answers[question] for question in questions)))))
"""


@pytest.fixture
def questions():
    """GSM8K's where the shared data is at hand."""
    gsm8k = REPOSITORY.parent / "shared" / "data" / "gsm8k" / "test.jsonl"
    if gsm8k.exists():
        return [json.loads(line)["question"] for line in gsm8k.read_text().splitlines()[:ROWS]]
    return [
        f"A shelf holds {a} boxes of {b} pens. How many pens is that?"
        for a in range(2, 6)
        for b in range(11, 16)
    ]


@pytest.fixture
def bare_cluster(tmp_path, monkeypatch):
    """A Ray whose Python has all that ours has, but for Airflow and this package."""
    venv.create(tmp_path / "venv", symlinks=True)
    [packages] = (tmp_path / "venv" / "lib").glob("*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "airflow" not in entry.name:
            (packages / entry.name).symlink_to(entry)
    python = str(tmp_path / "venv" / "bin" / "python")
    environment = os.environ | {"PYTHONPATH": INJECTED}
    for module in ("airflow", "airflow_provider_rayllm"):
        tried = subprocess.run(
            [python, "-c", f"import {module}"], env=environment, cwd=tmp_path, capture_output=True
        )
        assert b"ModuleNotFoundError" in tried.stderr
    monkeypatch.setattr(sys, "executable", python)
    with embedded_ray(environment=environment) as ray:
        monkeypatch.undo()
        yield ray.cluster


def rows_in(storage, folder):
    files = [file.path for file in storage.list_tree(folder) if file.path.endswith(".parquet")]
    return [row for file in files for row in pq.read_table(io.BytesIO(storage.read(file)[0])).to_pylist()]


def test_a_waiting_and_a_deferred_task_give_transformers_answers_from_s3_to_s3(
    airflow, bare_cluster, seaweed_s3, questions
):
    storage, keys = Storage(seaweed_s3.access), seaweed_s3.access.secrets
    ids = {mode: range(first, ROWS, 2) for first, mode in enumerate(MODES)}
    for mode in MODES:
        lines = [json.dumps({"id": number, "question": questions[number]}) for number in ids[mode]]
        storage.write(f"{seaweed_s3.url}/in/{mode}/a.jsonl", "\n".join(lines).encode())
    airflow.add_connection("bare", **connection_to(bare_cluster))
    airflow.add_connection(
        "greedy_s3",
        conn_type="aws",
        login=keys.aws_access_key_id,
        password=keys.aws_secret_access_key,
        extra=seaweed_s3.access.s3.model_dump_json(include={"endpoint_url", "region_name"}),
    )
    run = airflow.trigger("greedy", model=MODEL, bucket=seaweed_s3.url)
    command = [sys.executable, "-c", GREEDY_DECODING, MODEL]
    reference = subprocess.run(
        command, input=json.dumps(questions), stdout=subprocess.PIPE, text=True, check=True
    )
    texts, prompt_lengths = json.loads(reference.stdout.splitlines()[-1])
    run.wait_for_success(timeout=500)

    same = 0
    for mode in MODES:
        rows, task = rows_in(storage, f"{seaweed_s3.url}/out/{mode}"), run.task(mode)
        assert sorted(row["id"] for row in rows) == list(ids[mode])
        same += sum(row["response"] == texts[row["id"]] for row in rows)
        assert all(row["response_prompt_tokens"] == prompt_lengths[row["id"]] for row in rows)
        for count in ("prompt_tokens", "generated_tokens"):
            assert sum(row[f"response_{count}"] for row in rows) == task.xcom()[count]
        assert ("Pausing task as DEFERRED" in task.log()) == (mode == "deferred")
    assert same >= 0.95 * ROWS
    assert run.task("deferred").xcom()["engines_reused"] == 1
