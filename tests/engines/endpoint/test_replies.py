"""Thinking, tool calls and OpenAI's batch lines, in whole jobs against a scripted server."""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from airflow_provider_rayllm.engines.endpoint.http_proxy import proxy_for
from airflow_provider_rayllm.errors import ConfigError
from airflow_provider_rayllm.spec.inference import InferenceSpec
from airflow_provider_rayllm.tasks import task_of
from tests.support.http_server import serve
from tests.support.jobs import read_output, retry_job, run_job, write_jsonl
from tests.support.replies import PARAMETERS, WEATHER, batch_line, results_in

openai = pytest.importorskip("openai.types")
pytest.importorskip("aiohttp")

CALL = {"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
WRITTEN_CALL = {"id": "call_1", **CALL["function"]}
CASES = Path(__file__).parents[2] / "tasks/prompts/cases"
HELLO = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def server():
    """Thinks, and calls a tool if it may. ``message`` replaces its reply; ``refuses(body)`` gives a 400."""

    def reply(request):
        body = request.body
        if body is None:
            return 200, {"data": [{"id": "served"}]}
        if refusal := running.refuses(body):
            return 400, {"error": {"message": refusal}}
        if "input" in body:
            texts = body["input"] if isinstance(body["input"], list) else [body["input"]]
            vectors = [[float(len(text))] * body.get("dimensions", 3) for text in texts]
            return 200, {"data": [{"index": at, "embedding": one} for at, one in enumerate(vectors)][::-1]}
        message = {"reasoning": "Hm.", "content": "\n\nBlue"}
        if body.get("tools") and body.get("tool_choice") != "none":
            message |= {"content": None, "tool_calls": [CALL]}
        choice = {"message": running.message or message, "finish_reason": running.finish_reason}
        return 200, {"choices": [choice], "usage": {"prompt_tokens": 3, "completion_tokens": 2}}

    with serve(reply) as running:
        running.refuses, running.message, running.finish_reason = lambda body: None, None, "stop"
        yield running


@pytest.fixture
def run(server, tmp_path):
    def run(rows, **settings):
        job = {
            "model": "served",
            "endpoint": f"http://127.0.0.1:{server.port}/v1",
            "input_path": write_jsonl(tmp_path / "in.jsonl", rows),
            "input_column": "q" if "q" in rows[0] else "body",
            "output_path": str(tmp_path / "out"),
            "max_failed_rows": 1.0,
        }
        summary = run_job(**job | settings)
        assert summary.state == "succeeded", summary.error
        return results_in(tmp_path / "out") or read_output(tmp_path / "out")

    return run


@pytest.mark.parametrize(
    "message",
    [
        {"reasoning": "Hm.", "content": '\n\n{"a": 1}'},
        {"reasoning_content": "Hm.", "content": '{"a": 1}'},
        {"content": '<think>\nHm.\n</think>\n\n{"a": 1}'},
        {"content": 'Hm.</think>{"a": 1}'},
    ],
)
def test_the_thinking_is_apart_and_only_the_answer_is_checked(server, run, message):
    server.message = message
    (row,) = run([{"q": "Hi"}], reasoning=True, sampling_params={"structured_outputs": {"json_object": True}})
    assert (row["response_reasoning"], row["response"], row["response_error"]) == ("Hm.", '{"a": 1}', None)


def test_without_the_settings_the_columns_stay_and_lost_thinking_is_told(run, caplog):
    (row,) = run([{"q": "Hi"}])
    assert len(row) == 6
    assert row["response"] == "\n\nBlue"
    assert "set reasoning=True" in caplog.text


def test_a_call_for_which_there_is_no_column_is_an_error_row(run):
    (row,) = run([{"q": "Hi", "own": json.dumps({"tools": [WEATHER]})}], sampling_column="own")
    assert "no column for tool calls" in row["response_error"]


def test_a_server_that_ignores_a_forced_call_gives_an_error_row(server, run):
    server.message = {"content": "No."}
    (row,) = run([{"q": "Hi"}], tools=[WEATHER], tool_choice="required")
    assert (row["response"], "holds none" in row["response_error"]) == ("No.", True)


@pytest.mark.slow
@pytest.mark.parametrize("output_format", ["parquet", "jsonl", "openai"])
@pytest.mark.parametrize("n", [1, 2])
def test_a_retry_of_failed_rows_keeps_the_others_calls_and_thinking(server, run, tmp_path, output_format, n):
    lines = [
        batch_line("chat", messages=HELLO),
        batch_line("text", messages=HELLO, tool_choice="none"),
        batch_line("response", "responses", input=HELLO),
        batch_line("text response", "responses", input=HELLO, tool_choice="none"),
        batch_line("fails", messages=[{"role": "user", "content": "bad"}]),
    ]
    server.refuses = lambda body: "bad" in str(body) and "Not now"
    settings = {"tools": [WEATHER], "reasoning": True, "sampling_params": {"n": n}}
    before = run(lines, output_format=output_format, **settings)
    server.refuses = lambda body: None
    summary = retry_job(tmp_path / "out", retry_failed_rows=True)
    assert (summary.rows_generated, summary.rows_failed) == (1, 0)
    after = results_in(tmp_path / "out") or read_output(tmp_path / "out")
    assert after[:4] == before[:4]
    assert [("call_1" in str(row), "Hm." in str(row)) for row in after] == [
        (is_called, True) for is_called in (True, False, True, False, True)
    ]
    if output_format != "openai":
        assert (after[0]["response_tool_calls"], after[0]["response_finish_reason"]) == (
            [WRITTEN_CALL],
            "tool_calls",
        )


def test_a_chat_line_is_sent_as_written_and_openais_type_reads_the_result(server, run):
    asked = {"tools": [WEATHER], "tool_choice": "required", "parallel_tool_calls": False}
    asked |= {"messages": HELLO, "reasoning_effort": "low", "verbosity": "low"}
    (result,) = run([batch_line("a", **asked, max_completion_tokens=9)], output_format="openai")
    assert server.requests[-1].body == {"model": "served", "max_tokens": 9, **asked}
    (choice,) = openai.chat.ChatCompletion.model_validate(result["response"]["body"]).choices
    assert (choice.message.tool_calls[0].model_dump(), choice.message.content) == (CALL, None)


@pytest.mark.parametrize("output_format", ["parquet", "openai"])
def test_a_batch_file_as_people_bring_it(server, run, caplog, output_format):
    lines = (CASES / "openai_batch.jsonl").read_text().splitlines()
    rows = run(list(map(json.loads, lines)), output_format=output_format)
    assert "'plain' (2 lines)" in caplog.text
    if output_format == "parquet":
        assert [row["response_error"] for row in rows] == [None] * 5
        assert [row["response_tool_calls"] for row in rows] == [None, [WRITTEN_CALL], None, None, None]
    else:
        kinds = [row["response"]["body"]["object"] for row in rows]
        assert kinds == [*["chat.completion"] * 3, "response", "chat.completion"]


def test_only_its_url_tells_a_plain_responses_line_from_an_embeddings(run):
    response, embedding = run([batch_line(path, path, input="Hi") for path in ("responses", "embeddings")])
    assert (response["response_error"], "task='embed'" in embedding["response_error"]) == (None, True)


def test_a_late_line_with_tools_gets_their_column_by_the_advice(server, run, tmp_path):
    write_jsonl(tmp_path / "in/a.jsonl", lines := [batch_line("a", messages=HELLO)])
    run(lines, input_path=tmp_path / "in")
    write_jsonl(tmp_path / "in/b.jsonl", [batch_line("b", messages=HELLO, tools=[WEATHER])])
    assert "this one as reuse_from" in run(lines, input_path=tmp_path / "in")[1]["response_error"]
    run(lines, input_path=tmp_path / "in", output_path=tmp_path / "new", reuse_from=tmp_path / "out")
    assert [row["response_tool_calls"] for row in read_output(tmp_path / "new")] == [None, [WRITTEN_CALL]]


def test_parquets_padding_is_not_sent(server, run):
    run([{"body": ""}], input_path=CASES / "tools_padded.parquet")
    sent = [request.body["tools"] for request in server.requests if "tools" in (request.body or ())]
    assert [len(tools[0]["function"]["parameters"]["properties"]) for tools in sent] == [1, 1]


def test_an_image_beside_a_conversation_needs_no_config_and_keeps_the_guards(server, run, tmp_path):
    from PIL import Image

    Image.new("RGB", (4, 4), "red").save(tmp_path / "red.png")
    sources = ["red.png", "../red.png", f"http://127.0.0.1:{server.port}/red.png"]
    parts = [[{"type": "image_url", "image_url": {"url": source}}] for source in sources]
    rows = run([{"q": [{"role": "user", "content": content}]} for content in parts])
    assert [row["response_error"] is None for row in rows] == [True, False, False]
    assert "data:image/png" in str(server.requests[-1].body)
    assert "/red.png" not in [request.path for request in server.requests]


def test_a_finish_reason_that_openai_lacks_is_kept_beside_one_that_it_has(server, run):
    server.finish_reason = "repetition"
    (result,) = run([batch_line("a", messages=HELLO)], output_format="openai")
    (choice,) = openai.chat.ChatCompletion.model_validate(result["response"]["body"]).choices
    assert (choice.finish_reason, choice.stop_reason) == ("stop", "repetition")


def test_a_responses_line_becomes_a_chat_and_its_result_a_response(server, run):
    from openai.types.responses import Response

    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "Weather?"}]},
        {"type": "reasoning", "summary": [], "encrypted_content": "x"},
        {"role": "assistant", "content": "One moment."},
        {"type": "function_call", "call_id": "call_1", **CALL["function"]},
        {"type": "function_call_output", "call_id": "call_1", "output": "Rain"},
    ]
    line = batch_line(
        "a",
        "responses",
        instructions="Be brief.",
        input=items,
        tools=[{"type": "function", **WEATHER["function"]}],
        tool_choice={"type": "function", "name": "weather"},
        text={"format": {"type": "json_schema", "name": "city", "schema": PARAMETERS}, "verbosity": "low"},
        reasoning={"effort": "high", "summary": "auto"},
        max_output_tokens=20,
        store=False,
    )
    (result,) = run([line], output_format="openai")
    assert server.requests[-1].body == {
        "model": "served",
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": [{"type": "text", "text": "Weather?"}]},
            {"role": "assistant", "content": "One moment.", "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "call_1", "content": "Rain"},
        ],
        "tools": [WEATHER],
        "tool_choice": {"type": "function", "function": {"name": "weather"}},
        "response_format": {
            "type": "json_schema",
            "json_schema": {"name": "answer", "schema": PARAMETERS, "strict": True},
        },
        "verbosity": "low",
        "reasoning_effort": "high",
        "max_tokens": 20,
    }
    response = Response.model_validate(result["response"]["body"])
    thinking, call = response.output
    assert (thinking.content[0].text, call.call_id, call.name) == ("Hm.", "call_1", "weather")
    assert (response.status, response.tools[0].name, response.usage.total_tokens) == (
        "completed",
        "weather",
        5,
    )


def test_a_response_that_was_cut_off_is_incomplete(server, run):
    from openai.types.responses import Response

    server.finish_reason = "length"
    line = batch_line("a", "responses", input=HELLO, max_output_tokens=50)
    (result,) = run([line], output_format="openai", reasoning=True)
    response = Response.model_validate(result["response"]["body"])
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert response.output_text == "Blue"


def test_a_line_that_cannot_be_answered_says_why(run):
    file_part = [{"role": "user", "content": [{"type": "input_file", "file_id": "f"}]}]
    reasons = {
        "only OpenAI holds": batch_line("a", "responses", input=HELLO, previous_response_id="resp_1"),
        "built-in tools": batch_line("b", "responses", input=HELLO, tools=[{"type": "web_search"}]),
        "Files cannot be sent": batch_line("c", "responses", input=file_part),
        "there are no tools": batch_line("d", messages=HELLO, tool_choice="required"),
        "task='embed'": batch_line("e", "embeddings", input="Hi"),
        "verbosity must be text": batch_line("f", messages=HELLO, verbosity=3),
    }
    for reason, row in zip(reasons, run(list(reasons.values())), strict=True):
        assert reason in row["response_error"]


def test_embeddings_of_several_inputs_and_with_dimensions(server, run, tmp_path):
    lines = [
        batch_line("list", "embeddings", input=["a", "bb"]),
        batch_line("short", "embeddings", input="a", dimensions=2),
        batch_line("fails", "embeddings", input="bad"),
    ]
    server.refuses = lambda body: "bad" in str(body) and "Not now"
    run(lines, task="embed", output_format="openai")
    server.refuses = lambda body: None
    assert retry_job(tmp_path / "out", retry_failed_rows=True).rows_generated == 1
    bodies = [
        openai.CreateEmbeddingResponse.model_validate(one["response"]["body"])
        for one in results_in(tmp_path / "out")
    ]
    vectors = [[one.embedding for one in body.data] for body in bodies]
    assert vectors == [[[1.0] * 3, [2.0] * 3], [[1.0] * 2], [[3.0] * 3]]


@pytest.mark.parametrize("name", ["in.parquet", "in.jsonl"])
def test_bodies_get_the_columns_that_they_need(run, tmp_path, name):
    lines = [batch_line("a", "embeddings", input=["a", "bb"], dimensions=2)]
    pq.write_table(pa.Table.from_pylist(lines), tmp_path / "in.parquet")
    (row,) = run(lines, task="embed", input_path=tmp_path / name)
    assert (row["response"], row["response_embeddings"]) == ([1.0] * 2, [[1.0] * 2, [2.0] * 2])


def test_a_server_that_asks_for_max_completion_tokens_gets_it(server, run):
    def as_openai(body):
        if "max_tokens" in body:
            return "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."
        if body["max_completion_tokens"] == 1:
            return "Could not finish the message because max_tokens or model output limit was reached."
        return None

    server.refuses = as_openai
    assert [row["response_error"] for row in run([{"q": "a"}, {"q": "b"}])] == [None, None]
    assert sum("max_tokens" in (request.body or ()) for request in server.requests) == 1
    assert server.requests[-1].body["max_completion_tokens"] == 1024


@pytest.fixture
def proxy_variables(monkeypatch):
    for name in ("http_proxy", "https_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    return monkeypatch.setenv


@pytest.mark.parametrize(
    ("host", "is_proxied"),
    [("api.example.com", True), ("direct.example.com", False), ("localhost:8000", False), ("[::1]", False)]
    + [(host, False) for host in ("127.0.0.2", "10.1.2.3", "llm", "llm.ray.svc.cluster.local")],
)
def test_only_outside_addresses_get_the_proxy(proxy_variables, host, is_proxied):
    proxy_variables("HTTPS_PROXY", "proxy.example.com:3128")
    proxy_variables("NO_PROXY", "direct.example.com")
    assert proxy_for(f"https://{host}/v1") == ("http://proxy.example.com:3128" if is_proxied else None)
    assert proxy_for(f"http://{host}/v1") is None


def test_calls_go_through_the_proxy(server, run, proxy_variables):
    proxy_variables("HTTP_PROXY", f"http://127.0.0.1:{server.port}")
    assert run([{"q": "Hi"}], endpoint="http://llm.test/v1")[0]["response_error"] is None
    assert server.requests[-1].path == "http://llm.test/v1/chat/completions"


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"tools": [{"name": "weather"}]}, "tool 1 is not a function"),
        ({"tools": [WEATHER, WEATHER]}, "the same name"),
        ({"tools": [WEATHER], "tool_choice": "any"}, "expected auto, none, required"),
        (
            {"tools": [WEATHER], "tool_choice": {"type": "function", "name": "wether"}},
            "Did you mean 'weather'",
        ),
        ({"tools": [WEATHER], "prompt_config": {"type": "raw"}}, "Remove RawPromptConfig"),
        ({"reasoning": True, "task": "embed"}, "writes no reply"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, reason):
    with pytest.raises(ConfigError, match=reason):
        task_of(InferenceSpec.parse({"model": "m", "input_column": "q", **settings}))


@pytest.mark.slow
def test_a_row_function_gets_thinking_and_calls_and_sends_the_turn_back(run, server, tmp_path):
    (tmp_path / "turns.py").write_text(
        "async def f(row, llm) -> list[str]:\n"
        "    messages = [{'role': 'user', 'content': row['q']}]\n"
        "    (call,) = (first := await llm.generate(messages)).tool_calls\n"
        "    messages += [first.message, {'role': 'tool', 'tool_call_id': call.id, 'content': 'Rain'}]\n"
        "    last = await llm.generate(messages, tool_choice='none')\n"
        "    return [first.finish_reason, call.name, last.reasoning, last.text.strip()]\n"
    )
    (row,) = run([{"q": "Hi"}], row_function=f"{tmp_path}/turns.py:f", tools=[WEATHER], reasoning=True)
    assert (row["response"], row["response_prompt_tokens"]) == (["tool_calls", "weather", "Hm.", "Blue"], 6)
    assert server.requests[-1].body["messages"][1]["tool_calls"] == [CALL]
