"""Whole jobs with chunk, on the fake engine with real tokenizers."""

import importlib.util
import json
from itertools import groupby

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from airflow_provider_rayllm import VLLMBatchInferencer
from airflow_provider_rayllm.client.cli.main import main
from airflow_provider_rayllm.errors import ConfigError
from airflow_provider_rayllm.io.storage.router import Storage
from airflow_provider_rayllm.planner.pieces.cutter import Cutter
from airflow_provider_rayllm.spec.job import JobSpec
from airflow_provider_rayllm.status.compare.comparison import compare
from airflow_provider_rayllm.status.overview import read_overview
from airflow_provider_rayllm.status.report.failed_rows import read_failed_rows
from tests.support.documents import pdf, write_files
from tests.support.engines import EMBEDDING_MODEL, TEXT_MODEL
from tests.support.fake_engine import FakeEngine
from tests.support.http_server import serve
from tests.support.jobs import read_output, retry_job
from tests.support.pieces import assert_cover, prose, tokenizer_of, with_a_tokenizer
from tests.support.tables import Delta, Iceberg

pytestmark = pytest.mark.slow  # the first loads transformers

CHUNK = {"tokens": 60, "overlap": 10}
TEXTS = [prose(seed, 12) for seed in range(4)]


@pytest.fixture
def job(job):
    job.model = with_a_tokenizer(job.model.folder, EMBEDDING_MODEL, 512)
    job.write([{"id": at, "question": text} for at, text in enumerate(TEXTS)])
    return job


def assert_whole(rows, texts):
    by_id = {key: list(group) for key, group in groupby(rows, lambda row: row["id"])}
    assert list(by_id) == list(range(len(texts)))
    for text, own in zip(texts, by_id.values(), strict=True):
        assert [row["chunk_index"] for row in own] == list(range(len(own)))
        assert [row["question"] for row in own] == [
            text[row["chunk_start"] : row["chunk_end"]] for row in own
        ]
        assert_cover(text, [(row["chunk_start"], row["chunk_end"]) for row in own])


def test_each_piece_is_a_row_and_a_rerun_cuts_nothing(job, mocker):
    summary = job.succeed(chunk=CHUNK, rows_per_shard=25)
    assert_whole(rows := job.rows(), TEXTS)
    assert list(rows[0])[:6] == ["id", "question", "chunk_index", "chunk_start", "chunk_end", "response"]
    assert all(row["response"] == f"echo: {row['question']}" for row in rows)
    assert summary.rows_total == summary.rows_generated == len(rows) > 50
    assert max(pq.read_metadata(file).num_rows for file in job.output.glob("*.parquet")) <= 25
    loads = mocker.spy(Cutter, "prepare")
    assert (job.succeed(chunk=CHUNK).rows_resumed, loads.call_count) == (len(rows), 0)


def test_an_edit_and_a_renamed_file_pay_only_for_new_pieces(job):
    paid = job.succeed(chunk=CHUNK).rows_generated
    texts = ["A new first sentence. " + TEXTS[0], *TEXTS[1:]]
    (job.input / "a.jsonl").unlink()
    job.write([{"id": at, "question": text} for at, text in enumerate(texts)], "b.jsonl")
    summary = job.succeed(chunk=CHUNK)
    assert_whole(job.rows(), texts)
    assert 1 <= summary.rows_generated == len(job.model.answered()) - paid <= 3


def test_a_row_function_pays_only_for_new_pieces_and_its_lists_are_exploded(job):
    (file := job.folder / "words.py").write_text(
        "async def f(row, llm) -> list[str]:\n"
        "    return (await llm.generate(row['question'])).text.split()[:2]\n"
    )
    asked = {"row_function": f"{file}:f", "chunk": CHUNK, "explode": True}
    first = job.succeed(**asked)
    assert [row["response"] for row in job.rows()[:2]] == ["echo:", TEXTS[0].split()[0]]
    assert first.rows_exploded == 2 * first.rows_total
    job.write([{"id": at, "question": "New. " * (not at) + text} for at, text in enumerate(TEXTS)])
    assert 1 <= job.succeed(**asked).rows_generated <= 3


def test_an_engine_may_not_shrink_a_context_that_pieces_fill(job, mocker):
    made = mocker.spy(FakeEngine, "__init__")
    for chunk in (CHUNK, {}):
        job.succeed(chunk=chunk, overwrite=True)
    assert [call.args[1].needs.context_may_shrink for call in made.call_args_list] == [True, False]


def test_the_operator_takes_both_settings(job):
    from airflow_provider_rayllm.operators import VLLMBatchInferenceOperator

    spec, _ = VLLMBatchInferenceOperator(task_id="cut", **job.settings(chunk={}, explode=True))._resolve()
    assert JobSpec.model_validate_json(spec.model_dump_json()).selection == {"chunk": {}, "explode": True}


def test_a_folder_of_documents_is_cut_and_followed(job):
    (job.input / "a.jsonl").unlink()
    write_files(job.input, {"a.txt": TEXTS[0], "b.md": TEXTS[1], "c.pdf": b"%PDF-broken"})
    asked = {"input_column": "text", "input_options": {"format": "documents"}, "chunk": CHUNK}
    assert job.succeed(**asked).rows_failed == 1
    write_files(job.input, {"b.md": (edited := TEXTS[1].replace(".", ", as was said.", 1))})
    assert 1 <= job.succeed(**asked).rows_generated <= 3
    rows = {name: list(own) for name, own in groupby(job.rows(), lambda row: row["path"])}
    assert all(row["text"] == edited[row["chunk_start"] : row["chunk_end"]] for row in rows["b.md"])
    assert rows["b.md"][-1]["chunk_end"] == len(edited)
    assert ["c.pdf" in row["response_error"] for row in rows["c.pdf"]] == [True]


def test_other_settings_need_overwrite_and_undoing_them_is_free(job):
    job.succeed(chunk=CHUNK)
    assert (
        "chunk: was {'tokens': 60, 'overlap': 10}, is now {'tokens': 90}"
        in job.fail(chunk={"tokens": 90}).error
    )
    assert job.fail().error_code == "settings_changed"
    job.succeed(chunk={"tokens": 90}, overwrite=True)
    assert job.succeed(chunk=CHUNK, overwrite=True).rows_generated == 0
    assert job.succeed(chunk=CHUNK, vllm_kwargs={"max_model_len": 400}).rows_generated == 0
    job.succeed(chunk={}, overwrite=True)
    assert "the contexts that chunk cuts for" in job.fail(chunk={}, vllm_kwargs={"max_model_len": 400}).error


def test_a_row_without_text_stays_one_error_row(job):
    job.write([{"id": 0, "question": text} for text in (None, "", " \n", "short")])
    with (job.input / "a.jsonl").open("a") as file:
        file.write("{broken\n")
    assert job.succeed(chunk=CHUNK, max_failed_rows=4).rows_failed == 4
    cells = [
        (row["question"], row["chunk_index"], row["chunk_start"], row["chunk_end"]) for row in job.rows()
    ]
    assert cells == [(None, 0, 0, 0), ("", 0, 0, 0), (" \n", 0, 0, 2), ("short", 0, 0, 5), (None, 0, 0, 0)]
    failed = read_failed_rows(Storage(), read_overview(Storage(), str(job.output)))
    assert [one.line for one in failed] == [1, 2, 3, 5]


def test_a_killed_job_resumes_and_a_redo_asks_only_the_failed_pieces(job):
    job.model.configure(die_after=20, die_always=True, max_prompt_words=40)
    job.fail(chunk=CHUNK, rows_per_shard=25, max_engine_restarts=0, max_failed_rows=1.0)
    job.model.configure(die_after=None, die_always=None)
    summary = job.retry()
    assert (summary.state, summary.rows_resumed >= 20, summary.rows_failed > 0) == ("succeeded", True, True)
    job.model.configure(max_prompt_words=None)
    assert job.retry(retry_failed_rows=True).rows_generated == summary.rows_failed
    assert_whole(rows := job.rows(), TEXTS)
    assert sorted(job.model.answered()) == sorted(row["question"] for row in rows)
    job.write([{"id": 0, "question": TEXTS[0] + " More."}])
    assert job.retry(overwrite=True).rows_generated == 1
    assert_whole(job.rows(), [TEXTS[0] + " More."])


def test_a_retry_may_not_change_the_context_that_pieces_fill(job):
    job.model.configure(start_error="CUDA out of memory")
    job.fail(chunk={}, max_engine_restarts=0)
    job.model.configure(start_error=None)
    smaller = {"vllm_kwargs": {"max_model_len": 200}}
    for overwrite in (False, True):
        assert (
            "run the job itself with the new one" in job.retry(overrides=smaller, overwrite=overwrite).error
        )
    assert not job.model.answered()
    job.succeed(chunk={}, **smaller)
    assert_whole(job.rows(), TEXTS)


@pytest.mark.parametrize("library", ["transformers", "jinja2"])
def test_a_head_node_without_a_library_is_told_before_any_engine(job, monkeypatch, library):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == library else find(name))
    assert "on the head node. Run: pip install transformers jinja2" in job.fail(chunk={}).error
    assert (job.model.starts(), job.output.exists()) == (0, False)


def test_pages_are_cut_and_a_failed_one_is_named(job):
    (job.input / "a.jsonl").unlink()
    write_files(job.input, {"a.pdf": pdf(text := "The parcel is late. " * 3 + "Refund it.", "")})
    job.succeed(input_column="text", input_options={"format": "pages"}, chunk={"tokens": 8})
    *pieces, empty = job.rows()
    assert (len(pieces) > 2, "".join(row["text"] for row in pieces), empty["page"]) == (True, text, 2)
    (failed,) = read_failed_rows(Storage(), read_overview(Storage(), str(job.output)))
    assert (failed.file, failed.row) == ("a.pdf", 2)


@pytest.mark.extended
def test_a_job_in_a_bucket_resumes_and_follows_a_split_file(job, moto_s3):
    def put(name, ids):
        lines = "".join(json.dumps({"id": at, "question": TEXTS[at]}) + "\n" for at in ids)
        moto_s3.client.put_object(Bucket=moto_s3.name, Key=f"in/{name}", Body=lines)

    output, access = f"{moto_s3.url}/out", moto_s3.access
    asked = {"access": access, "input_path": f"{moto_s3.url}/in", "chunk": CHUNK, "explode": True}
    asked["sampling_params"] = {"n": 2, "temperature": 1}
    put("a.jsonl", range(4))
    job.model.configure(die_after=20, die_always=True)
    job.fail(**asked, output_path=output, max_engine_restarts=0)
    job.model.configure(die_after=None, die_always=None)
    assert retry_job(output, access).rows_resumed >= 20
    put("a.jsonl", [0, 1])
    put("b.jsonl", [2, 3])
    assert job.succeed(**asked, output_path=output).rows_generated == 0
    assert job.succeed(**asked, reuse_from=output).rows_generated == 0
    assert_whole(rows := job.rows()[1::2], TEXTS)
    assert sorted(job.model.answered()) == sorted(row["question"] for row in rows)


def test_a_row_that_leaves_a_table_takes_its_pieces_along(job):
    (table := Iceberg(job.folder)).append(pa.table({"id": range(4), "question": TEXTS}))
    job.succeed(**table.as_input, chunk=CHUNK, rows_per_shard=20)
    table.delete("id = 3")
    assert job.succeed(**table.as_input, chunk=CHUNK).rows_generated == 0
    assert_whole(job.rows(), TEXTS[:3])


def test_filters_take_whole_rows_and_a_trial_counts_pieces(job):
    taken = {"chunk": CHUNK, "filters": [("id", "<", 3)], "keep_columns": ["id", "question", "chunk_index"]}
    trial = job.succeed(**taken, limit=5, rows_per_shard=3)
    sampled = job.succeed(**taken, sample=0.3)
    full = job.succeed(**taken)
    assert_whole(rows := job.rows(), TEXTS[:3])
    assert (trial.rows_total, trial.projection.rows, sampled.projection.rows) == (5, len(rows), len(rows))
    assert 0 < sampled.rows_total < len(rows) == len(job.model.answered())
    assert full.rows_skipped == 1


def test_a_table_is_cut_into_a_table_and_into_json_lines(job):
    table, target = Delta(job.folder), Delta(job.folder, "target")
    table.append(pa.table({"id": range(4), "question": TEXTS}))
    job.succeed(input_path=table.path, chunk=CHUNK, task="embed", output_table=target.as_output)
    order = [("id", "ascending"), ("chunk_index", "ascending")]
    assert_whole(target.read().sort_by(order).to_pylist(), TEXTS)
    assert (
        job.succeed(input_path=table.path, chunk=CHUNK, task="embed", output_format="jsonl").rows_generated
        == 0
    )
    assert_whole(list(map(json.loads, next(job.output.glob("*.jsonl")).read_text().splitlines())), TEXTS)


def test_the_text_may_be_a_dictionary_spelled_otherwise_or_left_out(job):
    (job.input / "a.jsonl").unlink()
    texts = pa.DictionaryArray.from_arrays(pa.array(range(4), pa.int8()), TEXTS)
    pq.write_table(pa.table({"id": range(4), "question": texts}), job.input / "a.parquet")
    asked = {"chunk": {"tokens": 12}, "input_column": "Question", "template": "{chunk_index}: {input}"}
    job.succeed(**asked)
    assert_whole(rows := job.rows(), TEXTS)
    assert all(row["response"] == f"echo: {row['chunk_index']}: {row['question']}" for row in rows)
    assert job.succeed(**asked, keep_columns=[]).rows_generated == 0
    assert [row["chunk_end"] for row in job.rows()] == [row["chunk_end"] for row in rows]


def chat_tokens(system, text):
    chat = (
        f"<|im_start|>system\n{system}<|im_end|>\n<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"
    )
    return tokenizer_of(TEXT_MODEL).count_tokens(chat)


PARTS = st.sampled_from(["word ", "unbelievably", ". ", "\n\n", "日本語", "🙂", "7", " ", "<|im_end|>"])
CELLS = st.lists(st.tuples(PARTS, st.integers(1, 40)), min_size=1, max_size=12).map(
    lambda parts: "x" + "".join(part * times for part, times in parts)
)


@settings(max_examples=2, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(
    cells=st.lists(st.tuples(CELLS, CELLS), min_size=15, max_size=15),
    template=st.sampled_from(["{title}{input}ly?", "{input}\n{title}\nAgain:{input}"]),
)
def test_no_prompt_overflows_the_context(job, tmp_path_factory, cells, template):
    job.model = with_a_tokenizer(job.model.folder, TEXT_MODEL, 300, answer="ok")
    job.write([{"id": at, "question": text, "title": title[:20]} for at, (text, title) in enumerate(cells)])
    job.output, system = tmp_path_factory.mktemp("out"), "Answer in brief, and be kind."
    job.succeed(
        chunk={"overlap": 5}, template=template, system_prompt=system, sampling_params={"max_tokens": 100}
    )
    assert_whole(rows := job.rows(), [text for text, _ in cells])
    prompts = (template.format(input=row["question"], title=row["title"]) for row in rows)
    assert max(chat_tokens(system, prompt) for prompt in prompts) + 100 <= 300


def test_blank_pieces_are_not_asked_and_a_row_without_room_says_so(job):
    job.model = with_a_tokenizer(job.model.folder, TEXT_MODEL, 300)
    text = "Start." + " \n\t" * 400 + "End."
    job.write([{"question": text, "title": "a"}, {"question": TEXTS[0], "title": "long " * 300}])
    check = {"type": "share", "where": [("response", "!=", "")], "at_least": 0.6}
    summary = job.succeed(chunk=CHUNK, template="{title}: {input}", max_failed_rows=1, checks=[check])
    first, *blank, last, crowded = job.rows()
    assert (summary.rows_generated, summary.rows_failed, last["chunk_end"]) == (2, 1, len(text))
    assert first["response"].startswith("echo: a: Start.")
    assert {(row["response"], row["response_error"]) for row in blank} == {(None, None)}
    assert "leave no room" in crowded["response_error"]


def test_the_pieces_fit_the_model_of_every_column_that_reads_them(job):
    small = with_a_tokenizer(job.folder / "small", TEXT_MODEL, 64)
    columns = {
        "summary": {"sampling_params": {"max_tokens": 100}},
        "vector": {"task": "embed", "model": small.path, "when": [("chunk_index", ">", 0)]},
    }
    job.succeed(chunk={}, output_columns=columns)
    assert_whole(rows := job.rows(), TEXTS)
    assert 40 < max(tokenizer_of(TEXT_MODEL).count_tokens(row["question"]) for row in rows) <= 64
    assert all((row["vector"] is None) == (row["chunk_index"] == 0) for row in rows)


def test_an_endpoint_counts_three_bytes_as_a_token(job):
    def reply(request):
        texts = request.body["input"] if request.body else []
        data = [
            {"index": at, "embedding": [1.0]} for at in range(1 if isinstance(texts, str) else len(texts))
        ]
        return 200, {"data": data if request.body else [{"id": "remote"}], "usage": {"prompt_tokens": 1}}

    with serve(reply) as server:
        job.succeed(model="remote", endpoint=f"http://127.0.0.1:{server.port}/v1", task="embed", chunk=CHUNK)
    assert_whole(rows := job.rows(), TEXTS)
    assert 150 < max(len(row["question"].encode()) for row in rows) <= 180


def test_a_key_matches_the_pieces_of_two_outputs(job):
    job.succeed(chunk=CHUNK)
    job.succeed(chunk=CHUNK, output_path=str(other := job.folder / "other"), template="Say {input}")
    found = compare(Storage(), str(job.output), str(other), keys=["id"])
    assert found.rows_changed == len(read_output(other))
    assert found.matched_by == ["id", "chunk_index"]


@pytest.mark.parametrize(
    ("row", "given", "message"),
    [
        ({"Chunk_Index": 1}, {}, "already has 'Chunk_Index', which chunk would add"),
        ({"question": 5}, {}, "chunk cuts text, and the column 'question' holds int64"),
        ({}, {"output_column": "chunk_end"}, "Set output_column to another name"),
        (
            {},
            {"chunk": {"tokens": 500}},
            "leave 246 for a piece. Lower chunk's tokens or overlap, or lower max_",
        ),
        ({}, {"chunk": {}, "sampling_params": {"max_tokens": 510}}, "leave 0 for a piece"),
        ({}, {"filters": [("chunk_index", "=", 0)]}, "no column 'chunk_index'"),
    ],
)
def test_what_cannot_be_cut_is_refused_before_anything_is_written(job, row, given, message):
    job.write([{"question": "text"} | row])
    assert message in job.fail(**{"chunk": CHUNK} | given).error
    assert not job.output.exists()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"chunk": {"tokens": 9, "overlap": 9}}, "must be below tokens"),
        ({"chunk": {}, "endpoint": "http://127.0.0.1:1/v1"}, "chunk needs tokens, since an endpoint"),
        ({"chunk": CHUNK, "output_format": "openai"}, "one line for each id"),
        ({"chunk": CHUNK, "input_options": {"format": "files"}}, "gives only paths"),
        ({"chunk": CHUNK, "input_is_json": True}, "plain text"),
        ({"chunk": CHUNK, "output_columns": {"a": {"input_column": "title"}}}, "put first in output_columns"),
    ],
)
def test_wrong_settings_are_refused(given, message):
    with pytest.raises(ConfigError, match=message):
        JobSpec.parse({"model": "m", "input_path": "a", "output_path": "b", "input_column": "q"} | given)


@pytest.mark.parametrize("given", [{"chunk": {}}, {"explode": True}])
def test_a_transform_names_the_way_out(given):
    with pytest.raises(ConfigError, match="flat_map"):
        VLLMBatchInferencer("m").transform(None, "q", **given)


def test_the_preview_shows_the_jobs_pieces(job, capsys, mocker):
    mocker.patch("airflow_provider_rayllm.client.cli.preview_tokens.load_counter", return_value=None)
    (config := job.folder / "job.yaml").write_text(
        json.dumps(job.settings(chunk=CHUNK, filters=[["id", "<", 3]]))
    )
    assert main(["preview", "--config", str(config), "--json"]) == 0
    shown = [json.loads(line)["row"] for line in capsys.readouterr().out.splitlines()]
    job.succeed(chunk=CHUNK, filters=[("id", "<", 3)])
    assert shown == [{name: row[name] for name in shown[0]} for row in job.rows()]
    assert main(["preview", "--config", str(config)]) == 0
    text = capsys.readouterr().out
    assert f"leave out: 1\nRows that chunk makes: {len(shown)}\n" in text
    assert "row 1, chunk 1 (characters" in text
