"""Whole jobs with several columns, on the fake engine."""

import time

import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable

from airflow_provider_rayllm.client.cli.main import main
from airflow_provider_rayllm.engines.endpoint.client import EndpointClient
from airflow_provider_rayllm.io.storage.router import Storage
from airflow_provider_rayllm.runtime.fleet import _Shift
from airflow_provider_rayllm.spec.access import Access, Secrets
from airflow_provider_rayllm.spec.request import RetrySpec
from airflow_provider_rayllm.status.partitions import read_origin
from tests.support.http_server import serve
from tests.support.jobs import LocalBackend


def paid(summary):
    return {name: column.rows_generated for name, column in summary.columns.items()}


def assert_is_right(rows):
    for row in rows:
        topic = row["question"].split()[0]
        summary = None if topic == "spam" else f"echo: {row['question']}, a {topic}"
        vector = summary and [len(summary), 0.5, -1]
        assert (row["topic"], row["summary"], row["vector"]) == (topic, summary, vector)
        assert (row["topic_error"], row["summary_error"], row["vector_error"]) == (None, None, None)
    assert [row["id"] for row in rows] == list(range(6))


@pytest.mark.slow
@pytest.mark.parametrize(("room", "most_at_once"), [(1, 1), (2, 2)])
def test_models_run_side_by_side_or_in_turn_and_each_starts_once(
    job, columns, encoder, tickets, room, most_at_once, mocker
):
    job.write(tickets)
    job.model.configure(slow_on="bill 4, a", slow_delay=0.5)
    settings = {"output_columns": columns, "rows_per_shard": 1}
    may_wait = mocker.spy(_Shift, "is_served_elsewhere")
    summary = job.succeed(backend=LocalBackend(room), **settings)
    assert True in may_wait.spy_return_list
    assert_is_right(job.rows())
    assert (summary.engines, job.model.starts(), encoder.starts()) == (most_at_once, 1, 1)
    assert paid(summary) == {"topic": 6, "summary": 4, "vector": 4}
    assert (summary.rows_done, summary.rows_generated, summary.columns["vector"].rows_skipped) == (6, 6, 2)
    # Also in the files whose one row is left out.
    assert {pq.read_schema(file).field("vector").type.list_size for file in job.output.glob("part-*")} == {3}
    assert not list(job.output.rglob("*.chunk"))
    assert paid(job.succeed(**settings)) == dict.fromkeys(columns, 0)


@pytest.mark.slow
def test_a_model_that_waits_for_another_gives_it_the_only_gpu(job, encoder, tickets):
    job.write(tickets)
    columns = {"a": {}, "b": {"model": encoder.path, "input_column": "a"}, "c": {"input_column": "b"}}
    job.succeed(backend=LocalBackend(room=1), output_columns=columns)
    assert (job.rows()[0]["c"], job.model.starts()) == ("echo: echo: echo: bill 0", 2)


@pytest.mark.slow
@pytest.mark.parametrize("output_format", ["parquet", "jsonl"])
def test_each_column_is_paid_for_on_its_own(job, columns, encoder, tickets, output_format):
    def run(columns, **more):
        return paid(job.succeed(output_columns=columns, output_format=output_format, **more))

    job.write(tickets)
    job.succeed(**columns["topic"], output_column="label", output_format=output_format)
    assert run(columns) == {"topic": 0, "summary": 4, "vector": 4}
    assert run(columns | {"more": {"template": "More {input}"}})["more"] == 6
    # One row gets another topic, and with it another summary.
    changed = columns | {
        "topic": columns["topic"] | {"template": "Topic? {input} {id}", "labels": ["bill", "spam", "3"]}
    }
    assert "topic: labels: was" in job.fail(output_columns=changed, output_format=output_format).error
    assert run(changed, overwrite=True) == {"topic": 6, "summary": 1, "vector": 1}
    starts = job.model.starts() + encoder.starts()
    assert run(columns, overwrite=True) == dict.fromkeys(columns, 0)
    assert run({"topic": columns["topic"]}) == {"topic": 0}
    assert job.succeed(output_columns=columns).columns["summary"].rows_reused == 4
    assert job.model.starts() + encoder.starts() == starts
    assert_is_right(job.rows())


def test_a_later_day_reuses_each_column_and_a_table_gets_them_all(job, columns, tickets):
    job.write(tickets)
    job.succeed(output_columns=columns | {"topic": columns["topic"] | {"template": "Which? {input}"}})
    first, job.output = job.output, job.folder / "next"
    output_table = {"format": "delta", "path": str(job.folder / "table")}
    summary = job.succeed(output_columns=columns, reuse_from=str(first), output_table=output_table)
    assert paid(summary) == {"topic": 6, "summary": 0, "vector": 0}
    assert_is_right(pq.read_table(DeltaTable(output_table["path"]).file_uris()).sort_by("id").to_pylist())


@pytest.mark.slow
@pytest.mark.parametrize(
    "fault", [{"max_prompt_words": 5}, {"die_on": "Second long"}], ids=["refused", "poison"]
)
def test_a_column_that_fails_leaves_the_others_and_a_retry_pays_for_it_alone(job, fault):
    job.write([{"question": "short"}, {"question": "long a b c d"}])
    job.model.configure(**fault)
    columns = {
        "a": {},
        "b": {"template": "Second {input}"},
        "c": {"template": "Third {a_finish_reason}", "when": [("b", "!=", "x")]},
        "rescue": {"template": "Again {a_finish_reason}", "when": [("b_error", "not in", [None])]},
    }
    summary = job.succeed(output_columns=columns)
    good, bad = job.rows()
    assert (good["c"], good["rescue"], bad["rescue"]) == ("echo: Third stop", None, "echo: Again stop")
    assert (bad["a"], bad["b"], bad["c_error"]) == (
        "echo: long a b c d",
        None,
        "It needs b, which has failed for this row.",
    )
    assert (summary.rows_failed, [one.rows_failed for one in summary.columns.values()]) == (1, [0, 1, 1, 0])
    assert "1 x b: " in job.fail(output_columns=columns, max_failed_rows=0).error
    job.model.configure(**dict.fromkeys(fault))
    assert paid(job.retry(retry_failed_rows=True)) == {"a": 0, "b": 1, "c": 1, "rescue": 0}
    assert (job.rows()[1]["c"], job.rows()[1]["rescue"]) == ("echo: Third stop", None)


def test_a_redo_of_cut_off_answers_also_renews_what_was_made_from_them(job, encoder):
    job.write([{"question": "short"}, {"question": "long a b c d"}])
    vector = {"task": "embed", "model": encoder.path, "input_column": "a"}
    job.succeed(output_columns={"a": {"sampling_params": {"max_tokens": 3}}, "vector": vector})
    assert paid(job.retry(truncated_rows=True, max_tokens=9)) == {"a": 1, "vector": 1}
    assert [(row["a"], row["vector"][0]) for row in job.rows()] == [
        ("echo: short", 11),
        ("echo: long a b c d", 18),
    ]


def test_an_answer_is_not_kept_beside_another_earlier_one_than_it_was_made_from(job, encoder):
    job.write(3)
    encoder.configure(die_after=1, die_always=True)
    columns = {"a": {}, "b": {"model": encoder.path, "template": "{input} {a}"}}
    job.fail(output_columns=columns, max_engine_restarts=0)
    of_a, of_b = sorted((job.output / "_rayllm" / "chunks").iterdir())
    assert list(of_b.iterdir())
    for chunk in of_a.iterdir():
        chunk.write_bytes(b"damaged")
    job.model.configure(answer="another sample")
    encoder.configure(die_after=None)
    job.succeed(output_columns=columns)
    assert [row["b"] for row in job.rows()] == [f"echo: question {at} another sample" for at in range(3)]


def test_replaced_columns_are_kept_from_the_day_when_a_held_result_is_published(job, monkeypatch):
    old, new = ({"a": {}, "b": {"template": f"{word} {{input}}"}} for word in ("Old", "New"))
    job.write(2)
    job.succeed(output_columns=old)
    job.succeed(output_columns=new, overwrite=True, publish=False)
    monkeypatch.setattr(time, "time", lambda now=time.time: now() + 8 * 86_400)
    assert main(["publish", str(job.output)]) == 0
    assert paid(job.succeed(output_columns=old, overwrite=True)) == {"a": 0, "b": 0}


@pytest.mark.slow
@pytest.mark.parametrize("is_late", [False, True], ids=["together", "in a later run"])
def test_a_stored_sample_that_is_made_from_another_column_goes_to_one_row(job, columns, is_late):
    columns = {"topic": columns["topic"], "reply": {"template": "{input} {topic}"}}
    settings = {"output_columns": columns, "sampling_params": {"temperature": 1}}
    job.write([{"question": "bill"}], "dt=a/0.jsonl")
    job.succeed(**settings)
    job.model.configure(answer="another sample")
    settings["reuse_from"], job.output = str(job.output), job.folder / "next"
    if is_late:
        job.succeed(**settings)
    job.write([{"question": "bill"}], "dt=b/0.jsonl")
    job.succeed(**settings)
    assert sorted(row["reply"] for row in job.rows()) == ["another sample", "echo: bill bill"]


@pytest.mark.parametrize(("temperature", "requests"), [(0, 3), (1, 5)])
def test_two_columns_that_ask_the_same_share_an_answer_unless_it_is_a_sample(job, temperature, requests):
    job.write(3)
    columns = {"a": {}, "b": {"when": [("id", ">", 0)]}}
    job.succeed(output_columns=columns, sampling_params={"temperature": temperature})
    assert len(job.model.answered()) == requests
    assert [row["b"] for row in job.rows()] == [None, "echo: question 1", "echo: question 2"]


@pytest.mark.parametrize("first", "ab")
def test_a_trials_lost_requests_are_not_worked_out_from_the_sample_of_another_column(job, first):
    job.write([{"question": f"q{at}", "title": f"t{at}"} for at in range(12)])
    columns = {"a": {}, "b": {"input_column": "title"}}
    columns = {first: columns[first]} | columns
    job.succeed(output_columns=columns, sample=0.5)
    for file in job.output.rglob("*.requests"):
        file.unlink()
    job.succeed(output_columns=dict(reversed(columns.items())))
    assert [(row["a"], row["b"]) for row in job.rows()] == [
        (f"echo: q{at}", f"echo: t{at}") for at in range(12)
    ]


def test_a_rows_questions_go_together_to_one_engine(job):
    job.write(60)
    job.model.configure(delay=0.01)
    job.succeed(
        output_columns={name: {"template": f"{{input}} {name}"} for name in "abcde"}, rows_per_shard=25
    )
    texts = [prompt[:-2] for prompt in job.model.answered()]
    assert all(len(set(texts[at : at + 5])) == 1 for at in range(0, 300, 5))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("status", "words"),
    [(404, "output_columns.second: "), (401, "output_columns.second: "), (503, "No request gets through")],
)
def test_a_wrong_endpoint_of_a_later_column_shows_before_any_row_is_paid_for(job, status, words):
    answer = {"choices": [{"message": {"content": "fine"}, "finish_reason": "stop"}]}
    replies = [(status, {"error": {"message": "Not here"}})]
    job.write(4)
    with serve(lambda request: replies[-1]) as server:
        endpoint = {"url": f"http://127.0.0.1:{server.port}/v1", "max_retries": 0}
        columns = {"first": {}, "second": {"model": "hosted", "endpoint": endpoint, "input_column": "first"}}
        assert words in job.fail(output_columns=columns).error
        assert job.model.answered() == []
        replies.append((200, answer))
        assert paid(job.succeed(output_columns=columns)) == {"first": 4, "second": 4}
    job.succeed(output_columns=columns)  # with nothing left to ask, the server need not be there


def test_a_trial_projects_each_column_and_only_the_jobs_endpoint_gets_its_key(job, monkeypatch):
    opened, begin = [], EndpointClient.__init__
    monkeypatch.setattr(
        EndpointClient, "__init__", lambda one, *given: opened.append(one) or begin(one, *given)
    )

    def reply(request):
        choice = {"message": {"content": "fine"}, "finish_reason": "stop"}
        return 200, {"choices": [choice], "usage": {"prompt_tokens": 10, "completion_tokens": 2}, "data": []}

    job.write(20)
    with serve(reply) as own, serve(reply) as other:
        url, prices = "http://127.0.0.1:{}/v1".format, {"input": 1000, "output": 0}
        columns = {
            "a": {"model": "hosted"},
            "b": {
                "model": "other",
                "endpoint": {"url": url(other.port), "token_prices": prices},
                "when": [("id", "<", 2)],
            },
            "c": {"endpoint": None, "template": "{a} {input}"},
        }
        settings = {
            "access": Access(secrets=Secrets(endpoint_api_key="key")),
            "output_columns": columns,
            "limit": 4,
        }
        summary = job.succeed(**settings, endpoint={"url": url(own.port), "token_prices": prices})
        columns["a"] |= {"endpoint": url(own.port)}
        assert "several servers" in job.fail(**settings).error
    keys = [{one.headers.get("Authorization") for one in server.requests} for server in (own, other)]
    assert keys == [{"Bearer key"}, {None}]
    assert {one._session.closed for one in opened} == {True}
    projections = {
        name: (one.projection.prompt_tokens, one.projection.cost) for name, one in summary.columns.items()
    }
    assert projections == {"a": (200, 0.2), "b": (100, 0.1), "c": (60, None)}
    assert (summary.projection.prompt_tokens, summary.projection.cost, summary.cost) == (360, 0.3, 0.06)


@pytest.mark.slow
def test_a_row_function_gets_the_answers_that_it_names_and_can_classify_and_extract(
    job, columns, tickets, monkeypatch
):
    monkeypatch.chdir(job.folder)
    (job.folder / "mine.py").write_text(
        "from pydantic import BaseModel\n"
        "class Total(BaseModel):\n    total: int\n"
        "async def f(row, llm) -> str:\n"
        "    label = await llm.classify(row['question'], ['spam', 'bill'])\n"
        "    answer = await llm.generate(row['question'], output_schema=Total)\n"
        "    facts = sorted(row), row['topic'] == label, label.probabilities[label], answer.parsed.total\n"
        "    return ' '.join(map(str, facts))\n"
    )
    job.write(tickets)
    job.model.configure(answer='{"total": "none"}')
    columns = {"topic": columns["topic"], "unnamed": {}, "reply": {"row_function": "mine:f"}}
    assert "breaks the JSON schema" in job.fail(output_columns=columns).error
    job.model.configure(answer='{"total": 7}')
    retry = RetrySpec(output_path=str(job.output))
    retry.find_the_function(read_origin(Storage(), retry.output_path))
    summary = job.retry(retry_failed_rows=True, column_functions=retry.column_functions)
    assert paid(summary) == {"topic": 0, "unnamed": 0, "reply": 6}, summary.error
    assert {row["reply"] for row in job.rows()} == {"['id', 'question', 'topic'] True 0.9 7"}
