"""Embeddings on vLLM. `test_encoders` has the other engine."""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.engines import (
    EMBEDDING_MODEL,
    POOLING_OF_VERSION_6,
    ROUNDING,
    example_settings,
    needs_vllm,
    shared_engine,
)
from tests.support.jobs import read_output, run_job
from tests.support.replies import batch_line, results_in

pytestmark = [pytest.mark.slow, needs_vllm]


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    """In files whose pooling vLLM cannot read by itself."""
    from huggingface_hub import hf_hub_download

    folder = tmp_path_factory.mktemp("model")
    shutil.copytree(Path(hf_hub_download(EMBEDDING_MODEL, "config.json")).parent, folder, dirs_exist_ok=True)
    for name, content in POOLING_OF_VERSION_6.items():
        (folder / name).write_text(json.dumps(content))
    arguments = {"hf_overrides": {"is_matryoshka": True}}
    with shared_engine(tmp_path_factory, model=str(folder), task="embed", vllm_kwargs=arguments) as engine:
        yield engine


def test_the_embeddings_example_agrees_with_transformers(llm, tmp_path, monkeypatch):
    import torch
    from transformers import AutoModel, AutoTokenizer

    monkeypatch.chdir(tmp_path)
    rows = llm.output(example_settings("embeddings"))
    kind = pq.read_table("out").schema.field("embedding").type
    assert (kind.list_size, kind.value_type) == (384, pa.float32())
    cat, kitten, rates = (np.array(row["embedding"]) for row in rows)
    assert cat @ kitten > cat @ rates + 0.3
    inputs = AutoTokenizer.from_pretrained(EMBEDDING_MODEL)(rows[0]["text"], return_tensors="pt")
    with torch.no_grad():
        mean = AutoModel.from_pretrained(EMBEDDING_MODEL)(**inputs).last_hidden_state[0].mean(0)
    assert cat == pytest.approx((mean / mean.norm()).numpy(), abs=1e-4 * ROUNDING)


def test_a_long_text_is_an_error_row_or_is_truncated_on_request(llm):
    rows = ["short", "word " * 600]
    short, long = llm.answer(rows, task="embed")
    assert (len(short["response"]), long["response"]) == (384, None)
    assert "too long" in long["response_error"]
    _, cut = llm.answer(rows, task="embed", truncate_prompts="right")
    assert (len(cut["response"]), cut["response_prompt_tokens"]) == (384, 256)


def test_a_batch_line_may_have_several_inputs_and_dimensions(llm):
    lines = [
        batch_line("both", "embeddings", input=["A cat.", "Interest rates."]),
        batch_line("short", "embeddings", input="Interest rates.", dimensions=8),
        batch_line("too long", "embeddings", input=["A cat.", "word " * 600]),
    ]
    job = {**llm.files(lines), "input_column": "body", "output_format": "openai", "max_failed_rows": 1}
    llm.run(**job, task="embed")
    both, short, too_long = results_in(Path(job["output_path"]))
    cat, rates = (np.array(one["embedding"]) for one in both["response"]["body"]["data"])
    assert cat @ rates < 0.5
    start = rates[:8] / np.linalg.norm(rates[:8])
    assert short["response"]["body"]["data"][0]["embedding"] == pytest.approx(start, abs=1e-4 * ROUNDING)
    assert "too long" in too_long["error"]["message"]


def test_embeddings_resume(llm):
    job = {**llm.files([f"text {number}" for number in range(6)]), "task": "embed"}
    llm.stop_after = 2
    assert llm.run(**job).state == "stopped"
    assert [len(row["response"]) for row in llm.output(job)] == [384] * 6
    assert len(llm.token_ids) == 4


def test_the_encoder_engine_finishes_what_vllm_began(llm):
    job = {**llm.files([f"text {number}" for number in range(6)]), "task": "embed"}
    whole = np.array(
        [row["response"] for row in llm.output({**job, "output_path": job["output_path"] + "2"})]
    )
    llm.stop_after = 2
    assert llm.run(**job).state == "stopped"
    summary = run_job(model=llm.model, **job)
    assert (summary.rows_resumed, summary.rows_generated) == (2, 4)
    mixed = np.array([row["response"] for row in read_output(job["output_path"])])
    assert mixed == pytest.approx(whole, abs=1e-4 * ROUNDING)
