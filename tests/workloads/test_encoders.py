"""The encoder engine on real models, against transformers and against vLLM."""

import gc
import json
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import yaml

from airflow_provider_rayllm.client.cli.main import main
from airflow_provider_rayllm.engines.encoder.engine import EncoderEngine
from airflow_provider_rayllm.engines.models.hub import cached_snapshot
from airflow_provider_rayllm.engines.protocol import EncoderModel
from airflow_provider_rayllm.planner.model import resolve_model
from airflow_provider_rayllm.spec.access import Access
from airflow_provider_rayllm.spec.job import JobSpec
from airflow_provider_rayllm.tasks import answers
from tests.support.engines import (
    EMBEDDING_MODEL,
    ROUNDING,
    code_blocks,
    example_settings,
    needs_vllm,
    shared_engine,
)
from tests.support.jobs import read_output, run_job
from tests.support.pieces import prose
from tests.support.replies import batch_line, results_in

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
SENTIMENT_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
MODULES = [
    {"type": f"sentence_transformers.models.{name}", "path": path}
    for name, path in (("Transformer", ""), ("Pooling", "1_Pooling"), ("Normalize", "2_Normalize"))
]
FILES = {
    "config.json": {"model_type": "bert", "architectures": ["BertModel"], "max_position_embeddings": 512},
    "modules.json": MODULES,
    "1_Pooling/config.json": {"pooling_mode_mean_tokens": True, "include_prompt": True},
    "sentence_bert_config.json": {"max_seq_length": 256},
}
HEAD = {
    "model_type": "roberta",
    "architectures": ["XForSequenceClassification"],
    "max_position_embeddings": 130,
}
HEAD_ONLY = {"config.json": HEAD, "sentence_bert_config.json": {}}
LOGITS = {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}
LOGITS_OF_VERSION_6 = {"activation_fn": "torch.nn.modules.linear.Identity"}
ONE_SCORE = HEAD_ONLY | {"config.json": HEAD | {"num_labels": 1}}
STALE_LOGITS = ONE_SCORE | {
    "config.json": ONE_SCORE["config.json"] | LOGITS,
    "config_sentence_transformers.json": {"activation_fn": "torch.nn.modules.activation.Sigmoid"},
}
SCORE = {"task": "score", "query_column": "question"}


@pytest.fixture(autouse=True)
def _as_if_in_a_process_of_its_own():
    thresholds = gc.get_threshold()
    with mock.patch.dict("os.environ"):
        yield
    gc.unfreeze()
    gc.set_threshold(*thresholds)


@pytest.mark.parametrize(
    ("files", "settings", "expected"),
    [
        ({}, {}, ("mean", "normalize", 256)),
        ({"modules.json": MODULES[:2]}, {}, ("mean", None, 256)),
        ({"1_Pooling/config.json": {"pooling_mode_cls_token": True}}, {}, ("first", "normalize", 256)),
        ({}, {"vllm_kwargs": {"max_model_len": 64, "enforce_eager": True}}, ("mean", "normalize", 64)),
        (HEAD_ONLY, {"task": "classify"}, ("head", "softmax", 128)),
        (HEAD_ONLY | {"config.json": HEAD | LOGITS}, {"task": "classify"}, ("head", "softmax", 128)),
        (ONE_SCORE, SCORE, ("head", "sigmoid", 128)),
        (ONE_SCORE | {"config_sentence_transformers.json": LOGITS_OF_VERSION_6}, SCORE, ("head", None, 128)),
        (ONE_SCORE, SCORE | {"vllm_kwargs": {"pooler_config": {"use_activation": False}}}, None),
        (STALE_LOGITS, SCORE, ("head", "sigmoid", 128)),
        (HEAD_ONLY, {}, None),
        ({"1_Pooling/config.json": {"pooling_mode_lasttoken": True}}, {}, None),
        ({"modules.json": [*MODULES[:2], {"type": "sentence_transformers.models.Dense"}]}, {}, None),
        ({"modules.json": []}, {}, None),
        ({"config.json": {"model_type": "qwen3"}}, {}, None),
        ({"config.json": {"model_type": "bert", "auto_map": {"AutoModel": "own.Model"}}}, {}, None),
        ({}, {"vllm_kwargs": {"runner": "pooling"}}, None),
        ({}, {"vllm_kwargs": {"pooler_config": {"pooling_type": "CLS"}}}, None),
        ({}, {"vllm_kwargs": {"hf_overrides": {"is_matryoshka": True}}}, None),
        ({}, {"vllm_kwargs": {"max_model_len": 512}}, None),
        ({}, {"task": "generate"}, None),
    ],
)
def test_the_models_files_and_the_settings_choose_the_engine(job, files, settings, expected):
    (job.model.folder / "1_Pooling").mkdir()
    for name, content in (FILES | files).items():
        (job.model.folder / name).write_text(json.dumps(content))
    model = resolve_model(JobSpec.parse(job.settings(**{"task": "embed", **settings})), Access())
    assert model.encoder == (expected and EncoderModel(*expected, lowers_case=False))


def from_transformers(model, kind, *texts, **options):
    import torch
    import transformers

    inputs = transformers.AutoTokenizer.from_pretrained(model)(
        *texts, return_tensors="pt", padding=True, **options
    )
    with torch.no_grad():
        return getattr(transformers, kind).from_pretrained(model)(**inputs)[0], inputs["attention_mask"]


@pytest.mark.slow
@needs_vllm
def test_vectors_are_the_models_own_whatever_else_is_in_the_batch(job):
    texts = [f"Text {number}. " + "The cat sleeps. " * (number % 7) for number in range(40)]
    texts += ["word " * 600, texts[3], "Ça va? 你好"]
    job.write([{"question": text} for text in [*texts, None]])
    arguments = {"max_num_seqs": 32, "max_num_batched_tokens": 256}
    summary = job.succeed(
        model=EMBEDDING_MODEL, task="embed", truncate_prompts="right", vllm_kwargs=arguments
    )
    *rows, null = job.rows()
    states, mask = from_transformers(EMBEDDING_MODEL, "AutoModel", texts, truncation=True, max_length=256)
    sums = (states * mask[..., None]).sum(1)
    expected = (sums / sums.norm(dim=1, keepdim=True)).numpy()
    assert np.array([row["response"] for row in rows]) == pytest.approx(expected, abs=1e-4 * ROUNDING)
    assert [row["response_prompt_tokens"] for row in rows] == mask.sum(1).tolist()
    assert (null["response"], summary.rows_deduplicated, summary.rows_failed) == (None, 1, 1)
    assert any("rows_input_cut" in warning for warning in summary.warnings)


@pytest.mark.slow
@needs_vllm
@pytest.mark.parametrize(
    ("template", "includes_prompt"), [(None, True), (None, False), ("passage: {input}", False)]
)
def test_a_models_prompt_is_read_and_pooled_as_sentence_transformers_does(job, template, includes_prompt):
    model = shutil.copytree(cached_snapshot(EMBEDDING_MODEL, None), job.folder / "saved")
    saved = {"prompts": {"query": "A query: "}, "default_prompt_name": "query"}
    (model / "config_sentence_transformers.json").write_text(json.dumps(saved))
    pooling = {"pooling_mode_mean_tokens": True, "include_prompt": includes_prompt}
    (model / "1_Pooling/config.json").write_text(json.dumps(pooling))
    job.write([{"question": "A cat."}, {"question": "Alpha " + "word " * 600}])
    job.succeed(model=str(model), task="embed", template=template, truncate_prompts="left")
    prompt, tokens = ("passage: ", 2) if template else ("A query: ", 3)
    texts = [f"{prompt}A cat.", prompt + "word " * (254 - tokens)]
    states, mask = from_transformers(EMBEDDING_MODEL, "AutoModel", texts)
    mask[:, : 0 if includes_prompt else 1 + tokens] = 0
    sums = (states * mask[..., None]).sum(1)
    expected = (sums / sums.norm(dim=1, keepdim=True)).numpy()
    assert np.array([row["response"] for row in job.rows()]) == pytest.approx(expected, abs=1e-4 * ROUNDING)


@pytest.mark.slow
@needs_vllm
def test_a_batch_line_may_have_several_inputs_and_a_bad_one_fails_alone(job):
    job.write(
        [
            batch_line("both", "embeddings", input=["A cat.", "Interest rates."]),
            batch_line("short", "embeddings", input="A cat.", dimensions=8),
            batch_line("too long", "embeddings", input="word " * 600),
            batch_line("one", "embeddings", input="Interest rates."),
        ]
    )
    job.succeed(
        model=EMBEDDING_MODEL, task="embed", input_column="body", output_format="openai", max_failed_rows=2
    )
    both, short, too_long, one = results_in(job.output)
    expected = one["response"]["body"]["data"][0]["embedding"]
    assert both["response"]["body"]["data"][1]["embedding"] == pytest.approx(expected, abs=1e-5)
    assert "Matryoshka" in short["error"]["message"]
    assert "too long" in too_long["error"]["message"]


@pytest.mark.slow
@needs_vllm
def test_the_manuals_pieces_get_the_vectors_of_their_texts(job):
    job.write([{"text": prose(0, 12) + " 你好。" * 100}])
    (example,) = map(yaml.safe_load, code_blocks("chunks", "yaml"))
    job.succeed(**example | {"input_path": str(job.input), "output_path": str(job.output)})
    rows = job.rows()
    states, mask = from_transformers(EMBEDDING_MODEL, "AutoModel", [row["text"] for row in rows])
    sums = (states * mask[..., None]).sum(1)
    expected = (sums / sums.norm(dim=1, keepdim=True)).numpy()
    assert np.array([row["response"] for row in rows]) == pytest.approx(expected, abs=1e-4 * ROUNDING)
    assert (len(rows) > 3, mask.sum(1).max() <= 242) == (True, True)


@pytest.mark.slow
@needs_vllm
def test_every_row_that_was_cut_says_so_in_its_outcome(job, mocker):
    records, long = mocker.spy(answers, "_record"), "word " * 600
    inputs = [long, long, "A cat.", ["A cat.", long], ["A cat.", "A dog."]]
    job.write([batch_line(str(at), "embeddings", input=one) for at, one in enumerate(inputs)])
    settings = {"input_column": "body", "output_format": "openai", "truncate_prompts": "right"}
    job.succeed(model=EMBEDDING_MODEL, task="embed", **settings)
    outcomes = [call.args[2] for call in records.call_args_list]
    assert sorted((one.result.prompt_tokens > 255, one.is_cut) for one in outcomes) == [
        *[(False, False)] * 2,
        *[(True, True)] * 3,
    ]


@pytest.mark.slow
@needs_vllm
def test_an_engine_that_dies_in_a_batch_is_replaced_and_no_row_is_lost(job, monkeypatch):
    from airflow_provider_rayllm.engines.encoder.network import Network

    forward, faults = Network.__call__, [RuntimeError("CUDA error")]

    def failing(network, texts):
        if faults and len(texts) > 1:
            raise faults.pop()
        return forward(network, texts)

    monkeypatch.setattr(Network, "__call__", failing)
    job.write(12)
    assert job.succeed(model=EMBEDDING_MODEL, task="embed").engine_restarts == 1
    assert [len(row["response"]) for row in job.rows()] == [384] * 12


@pytest.mark.slow
@needs_vllm
def test_a_head_gives_transformers_probabilities(job):
    texts = ["A wonderful film.", "Dull, and far too long.", "It is a film."]
    job.write([{"question": text} for text in texts])
    job.succeed(model=SENTIMENT_MODEL, task="classify")
    logits, _ = from_transformers(SENTIMENT_MODEL, "AutoModelForSequenceClassification", texts)
    assert [row["response"] for row in job.rows()[:2]] == ["POSITIVE", "NEGATIVE"]
    found = np.array([list(row["response_probabilities"].values()) for row in job.rows()])
    assert found == pytest.approx(logits.softmax(-1).numpy(), abs=1e-4)


@pytest.mark.slow
def test_the_preview_counts_a_pair_as_the_job_would(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    example_settings("score")
    assert main(["preview", "--config", "job.yaml", "--limit", "1"]) == 0
    assert "[CLS] how many people live in berlin? [SEP] berlin has" in capsys.readouterr().out


@pytest.mark.slow
@needs_vllm
@pytest.mark.engines
def test_both_engines_give_transformers_scores(tmp_path, monkeypatch, tmp_path_factory):
    monkeypatch.chdir(tmp_path)
    settings = example_settings("score")
    with Path("rows.jsonl").open("a") as file:
        file.write(json.dumps({"query": "Is [SEP] cut? " * 70, "passage": "It is long. " * 200}))
    with mock.patch(
        "airflow_provider_rayllm.engines.encoder.engine.EncoderEngine", wraps=EncoderEngine
    ) as used:
        assert run_job(**settings).state == "succeeded"
    assert used.call_count == 1
    rows = read_output("out")
    pairs = [[row[name] for row in rows] for name in ("query", "passage")]
    logits, _ = from_transformers(
        RERANKER, "AutoModelForSequenceClassification", *pairs, truncation="only_second"
    )
    expected = pytest.approx(logits[:, 0].tolist(), abs=1e-3 * ROUNDING)
    assert [row["relevance"] for row in rows] == expected
    assert rows[0]["relevance"] > rows[1]["relevance"] > rows[2]["relevance"]

    on_vllm = {
        "model": RERANKER,
        "task": "score",
        "query_column": "query",
        "vllm_kwargs": {"runner": "pooling"},
    }
    with shared_engine(tmp_path_factory, **on_vllm) as llm:
        rows = llm.output(settings | on_vllm | {"output_path": "vllm"})
    assert [row["relevance"] for row in rows] == expected
