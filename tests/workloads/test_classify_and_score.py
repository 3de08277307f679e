"""What needs no real model. `test_text_model` and `test_encoders` compare the numbers with transformers."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from airflow_provider_rayllm.errors import ConfigError
from airflow_provider_rayllm.planner.model import resolve_model
from airflow_provider_rayllm.spec.access import Access
from airflow_provider_rayllm.spec.job import JobSpec

CLASSIFY = {"task": "classify", "labels": ["lamp", "sofa"]}
SCORE = {"task": "score", "query_column": "query"}
SENTIMENT = ["NEGATIVE", "POSITIVE"]
ONE_OUTPUT = {"architectures": ["XForSequenceClassification"], "num_labels": 1}


def give_a_head(job, labels):
    config = {"architectures": ["XForSequenceClassification"], "id2label": dict(enumerate(labels))}
    (job.model.folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("output_format", ["parquet", "jsonl"])
def test_classify_writes_a_label_and_probabilities_and_reuses_them(job, output_format):
    rows = [{"question": text} for text in ("a sofa", None, "a lamp", "a sofa")]
    job.write(rows)
    assert job.succeed(**CLASSIFY, output_format=output_format).rows_deduplicated == 1
    job.write([*rows, {"question": "lamp, lamp"}])
    assert job.succeed(**CLASSIFY, output_format=output_format, overwrite=True).rows_reused == 3
    (part,) = job.output.glob("part-*")
    found = job.rows() if output_format == "parquet" else list(map(json.loads, part.read_text().splitlines()))
    assert [row["response"] for row in found] == ["sofa", None, "lamp", "sofa", "lamp"]
    assert [row["response_probabilities"] for row in found[:2]] == [{"lamp": 0.1, "sofa": 0.9}, None]
    assert "labels: was" in job.fail(task="classify", labels=["a", "b"], output_format=output_format).error


@pytest.mark.parametrize(
    ("head", "labels", "written"),
    [
        (SENTIMENT, None, SENTIMENT),
        (SENTIMENT, ["positive", "negative"], ["negative", "positive"]),
        (["LABEL_0", "LABEL_1"], ["spam", "ham"], ["spam", "ham"]),
    ],
)
def test_a_head_brings_its_labels(job, head, labels, written):
    give_a_head(job, head)
    job.write([{"question": written[1]}, {"question": None}])
    job.succeed(task="classify", labels=labels)
    assert job.retry(retry_failed_rows=True).state == "succeeded"
    assert list(job.rows()[0]["response_probabilities"].items()) == list(
        zip(written, (0.1, 0.9), strict=True)
    )
    spec = JobSpec.parse(job.settings(task="classify", labels=labels))
    assert resolve_model(spec, Access()).engine_setup(spec, 0, None).needs.pooling == "classify"


def test_a_score_is_reused_for_the_same_query_only(job):
    give_a_head(job, ["LABEL_0"])
    job.write([{"query": "red lamp", "question": "a red lamp"}])
    job.succeed(**SCORE, keep_columns=[])
    job.write([{"query": query, "question": "a red lamp"} for query in ("lamp", "red lamp")])
    assert job.succeed(**SCORE, keep_columns=[], overwrite=True).rows_reused == 1
    assert [row["response"] for row in job.rows()] == [1, 2]


def test_score_reads_the_query_and_tells_rows_apart_by_it(job):
    give_a_head(job, ["LABEL_0"])
    job.write([{"question": "a b", "query": query} for query in ("a b", "a", None, " ")])
    job.succeed(**SCORE, max_failed_rows=2)
    assert pq.read_table(job.output).schema.field("response").type == pa.float64()
    assert [(row["response"], row["response_error"]) for row in job.rows()] == [
        (2, None),
        (1, None),
        (None, "The column 'query' is null."),
        (None, "The column 'query' is empty."),
    ]
    assert "Did you mean 'query'" in job.fail(task="score", query_column="querry").error


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("config.json", {**ONE_OUTPUT, "model_type": "qwen3"}),
        ("config.json", {**ONE_OUTPUT, "model_type": "llama_bidirec"}),
        (
            "config.json",
            {**ONE_OUTPUT, "classifier_from_token": ["no", "yes"], "is_original_qwen3_reranker": True},
        ),
        ("sentence_bert_config.json", {"modality_config": {"text": {}, "message": {}}}),
    ],
)
def test_a_reranker_with_a_prompt_of_its_own_gets_no_plain_pair(job, file, content):
    give_a_head(job, ["LABEL_0"])
    (job.model.folder / file).write_text(json.dumps(content))
    job.write([{"question": "a lamp", "query": "lamp"}])
    assert "Remove query_column, and write the prompt" in job.fail(**SCORE).error
    job.succeed(task="score", template="{query}: {input}")


@pytest.mark.parametrize(
    ("head", "settings", "message"),
    [
        (None, {"task": "classify"}, "needs labels"),
        (None, {"labels": ["a", "b"]}, "Set task='classify'"),
        (None, {"query_column": "q"}, "Set task='score'"),
        (None, {**CLASSIFY, "labels": ["a"]}, "at least 2"),
        (None, {**CLASSIFY, "labels": ["a", "a"]}, "given twice"),
        (None, {**CLASSIFY, "labels": ["a", " "]}, "is empty"),
        (None, {**CLASSIFY, "labels": [True, False]}, "in quotes"),
        (None, {**CLASSIFY, "sampling_params": {"n": 2}}, "does not sample"),
        (None, {**CLASSIFY, "reasoning": True}, "writes no reply"),
        (None, {**CLASSIFY, "output_format": "openai"}, "Write parquet or jsonl"),
        (None, {"task": "classify", "endpoint": "http://127.0.0.1:1/v1"}, "needs labels"),
        (None, {**SCORE, "endpoint": "http://127.0.0.1:1/v1"}, "Remove endpoint"),
        (None, SCORE, "is no reranker"),
        (SENTIMENT, CLASSIFY, "trained for the labels"),
        (SENTIMENT, SCORE, "Use task='classify'"),
        (["LABEL_0"], {"task": "classify"}, "Use task='score'"),
        (["LABEL_0"], {"task": "score"}, "needs query_column"),
        (["LABEL_0"], {**SCORE, "prompt_config": {"system_prompt": "Rank."}}, "pair of plain texts"),
    ],
)
def test_what_cannot_work_is_refused_before_any_work(job, head, settings, message):
    if head:
        give_a_head(job, head)
    with pytest.raises(ConfigError, match=message):
        resolve_model(JobSpec.parse(job.settings(**settings)), Access())
