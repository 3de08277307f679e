"""The jobs of stored-7d99990.tar.gz."""

import json

import numpy as np
import pyarrow as pa
import stored
from history import cut_short, days, engine_that, finished, job_of, with_cells
from PIL import Image
from safetensors.numpy import save_file
from stored import MODEL, OUTPUT, ROOT, write_input

from tests.support.fake_engine import FakeModel
from tests.support.jobs import questions, retry_job, run_job

FUNCTION = """
from pydantic import BaseModel


class Result(BaseModel):
    text: str
    number: int


async def answer(row, llm) -> Result:
    reply = await llm.generate(f"Note {row['question']}")
    return Result(text=reply.text, number=row["id"])
"""


def conversation(number):
    first = {"role": "system", "content": "Sé breve."} | ({"name": "rules"} if number % 2 else {})
    return [first, {"role": "user", "content": f"question {number}"}]


def batch_lines():
    def line(number):
        body = {"model": "any", "messages": conversation(number), "max_tokens": 20 + number}
        return {"custom_id": f"line-{number}", "method": "POST", "url": "/v1/chat/completions", "body": body}

    return list(map(line, range(6)))


def template():
    rows = with_cells(order=lambda n: {"total": n / 4, "note": None}, lang=lambda n: "né"[n % 2])
    prompt = {"system_prompt": "Be {tone}.", "template": "{input} in {lang} for {order.total}"}
    return finished(job_of(rows, "a.parquet", prompt_config=prompt, template_vars={"tone": "brief"}))


def typed():
    schema = {"type": "object", "properties": {"why": {"type": "string"}, "label": {"enum": ["b", "a"]}}}
    FakeModel(MODEL, answer='{"why": "so", "label": "a"}')
    return finished(job_of(typed_output=True, sampling_params={"structured_outputs": {"json": schema}}))


def score():
    config = {"architectures": ["BertForSequenceClassification"], "id2label": {"0": "score"}}
    (MODEL / "config.json").write_text(json.dumps(config))
    return finished(job_of(with_cells(query=lambda n: f"is {n % 2}"), task="score", query_column="query"))


def lora():
    layer = "model.layers.0.self_attn.q_proj"
    save_file({f"{layer}.weight": np.zeros((2, 2), "f")}, MODEL / "model.safetensors")
    for fill, name in enumerate("xy"):
        (folder := ROOT / "adapters" / name).mkdir(parents=True)
        config = {"peft_type": "LORA", "r": 1, "lora_alpha": 8, "target_modules": ["q_proj"]}
        (folder / "adapter_config.json").write_text(json.dumps(config))
        shapes = {"A": (1, 2), "B": (2, 1)}
        tensors = {f"base_model.model.{layer}.lora_{k}.weight": np.full(shapes[k], fill, "f") for k in "AB"}
        save_file(tensors, folder / "adapter_model.safetensors")
    rows = with_cells(adapter=lambda n: ["x", "y", None][n % 3])
    return finished(job_of(rows, lora_config={"column": "adapter", "root": str(ROOT / "adapters")}))


def images():
    prompt = {"type": "multimodal", "image_column": "photo", "allowed_folders": [str(ROOT / "photos")]}
    (ROOT / "photos").mkdir()
    for number in range(2):
        Image.new("L", (2, 2), number).save(ROOT / "photos" / f"{number}.png")
    return finished(job_of(with_cells(photo=lambda n: f"{n % 2}.png"), prompt_config=prompt))


def row_function():
    (ROOT / "steps.py").write_text(FUNCTION)
    function = f"{ROOT}/steps.py:answer"
    return cut_short(job_of(input_column=None, row_function=function, sampling_params={"seed": 3}))


def spare_chunks():
    """Three rows left the input, the run on the rest failed, and now they are back."""
    job = finished(job_of(overwrite=True))
    write_input([*questions(3), *questions(1, first=6)], "a.jsonl")
    with engine_that(start_error="no GPU"):
        assert run_job(**job["settings"]).state == "failed"
    return job_of(questions(7), overwrite=True)


def shrunk_trial():
    """The answers that the smaller trial dropped are spare."""
    return finished(finished(job_of(), limit=4), limit=2)


def redo(has_an_engine=True):
    rows = with_cells(question=lambda n: f"question {n}" + " and more" * (n % 2))
    job = finished(job_of(rows, sampling_params={"max_tokens": 3}))
    with engine_that(start_error=None if has_an_engine else "no GPU"):
        summary = retry_job(OUTPUT, truncated_rows=True, max_tokens=9)
    assert summary.rows_generated == 3 * has_an_engine
    # A reopened shard has no file of requests until a worker loads it.
    return job | {"needs_its_input": not has_an_engine}


def tables(kind):
    tickets, replies = stored.TABLES[kind](ROOT), stored.TABLES[kind](ROOT, "replies")
    rows = [row | {"dt": f"2026-12-0{row['id'] // 3 + 1}"} for row in questions(6)]
    tickets.append(pa.Table.from_pylist(rows), ["dt"])
    settings = {"model": str(MODEL), "input_column": "question", "output_path": str(OUTPUT)}
    return {"settings": {**settings, **tickets.as_input, "output_table": replies.as_output}, "table": kind}


def older_snapshot(kind):
    job = cut_short(tables(kind))
    stored.TABLES[kind](ROOT).delete("id = 4")  # a job that goes on with its snapshot still has this row
    return job


REPEATS = with_cells(question=lambda n: f"question {n % 3}")
# How each job came about, and how many requests it still has to pay for.
JOBS = {
    "text": (lambda: finished(job_of(files=days(3))), 0),
    "csv-to-jsonl": (lambda: finished(job_of(name="a.csv", output_format="jsonl")), 0),
    "openai": (lambda: finished(job_of(batch_lines(), input_column="body", output_format="openai")), 0),
    "template": (template, 0),
    "conversation": (lambda: finished(job_of(with_cells(question=conversation), "a.parquet")), 0),
    "json-cells": (
        lambda: finished(
            job_of(with_cells(question=lambda n: json.dumps(conversation(n))), input_is_json=True)
        ),
        0,
    ),
    "seeded": (lambda: finished(job_of(REPEATS, sampling_params={"seed": 7, "n": 2, "logprobs": 1})), 0),
    "sampling-column": (
        lambda: finished(job_of(with_cells(how=lambda n: {"max_tokens": n + 1}), sampling_column="how")),
        0,
    ),
    "typed": (typed, 0),
    "classify": (lambda: finished(job_of(task="classify", labels=["1", "2", "other"])), 0),
    "embed": (lambda: finished(job_of(task="embed", output_column="vector")), 0),
    "score": (score, 0),
    "lora": (lora, 0),
    "images": (images, 0),
    "selection": (lambda: finished(job_of(filters=[["id", ">", 1]], keep_columns=["id"])), 0),
    "error-row": (lambda: finished(job_of([*questions(5), {"id": 5}], max_failed_rows=1)), 0),
    "half-done": (lambda: cut_short(job_of(files=days(), sampling_params={"seed": 7}), answers=10), 2),
    "half-done-with-a-path": (lambda: cut_short(job_of(checkpoint_config={"path": str(ROOT / "saved")})), 1),
    "spare-chunks": (spare_chunks, 1),
    "trial-limit": (shrunk_trial, 2),
    "trial-sample": (lambda: finished(job_of(questions(12), sample=0.5)), 0),
    "redo": (redo, 0),
    "redo-half-done": (lambda: redo(has_an_engine=False), 3),
    "row-function": (row_function, 1),
    "delta": (lambda: finished(tables("delta")), 0),
    "delta-half-done": (lambda: cut_short(tables("delta")), 1),
    "delta-older-snapshot": (lambda: older_snapshot("delta"), 1),
    "iceberg": (lambda: finished(tables("iceberg")), 0),
    "iceberg-half-done": (lambda: cut_short(tables("iceberg")), 1),
    "iceberg-older-snapshot": (lambda: older_snapshot("iceberg"), 1),
}
# The first four rows of each are saved.
TRANSFORMS = {
    "equal-rows": ({"template": "Q: {input}", "sampling_params": {"seed": 1}}, REPEATS),
    "conversations-by-id": ({"id_column": "id"}, with_cells(question=conversation)),
}
