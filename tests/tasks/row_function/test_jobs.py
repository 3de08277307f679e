"""Whole jobs on the fake engine, with the function in its real process."""

import asyncio
import json
import re

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from airflow_provider_rayllm.client.cli.main import main
from airflow_provider_rayllm.spec.job import JobSpec
from airflow_provider_rayllm.spec.request import JobRequest
from tests.support.jobs import attempt_for, questions, read_output, write_jsonl

pytestmark = pytest.mark.slow

CHAIN = """
    import asyncio
    from pydantic import BaseModel
    from helper import PREFIX

    class Result(BaseModel):
        text: str
        parts: list[int]

    async def f(row, llm) -> Result:
        notes = await asyncio.gather(*(llm.generate(f"{PREFIX} {row['question']}") for _ in range(2)))
        whole = await llm.generate([{"role": "user", "content": notes[0].text}], max_tokens=4)
        return Result(text=whole.text, parts=[row["id"]])
"""


def settings(function, **more):
    return {"input_column": None, "row_function": function, **more}


@pytest.fixture
def chain(module):
    module("PREFIX = 'Note'", "helper.py")
    return module(CHAIN)


def test_a_record_that_cannot_be_read_gets_no_answer_to_a_row_of_nulls(job, module):
    function = module("async def f(row, llm) -> str:\n    return 'fine'")
    job.write([{"id": 1}, {"id": None}])
    job.succeed(**settings(function))
    (job.input / "a.jsonl").write_text('{"id": 1}\n{"id": 2, broken\n')
    summary = job.succeed(**settings(function, overwrite=True))
    assert (summary.rows_reused, summary.rows_failed) == (1, 1)


def test_rows_get_typed_results_and_summed_tokens_and_are_paid_for_once(job, chain, module, capsys):
    job.write(60)
    job.model.configure(delay=0.05)
    before = psutil.Process().children(recursive=True)
    assert job.succeed(**settings(chain, limit=10)).projection.rows == 60
    summary = job.succeed(**settings(chain))
    assert psutil.Process().children(recursive=True) == before
    assert (summary.rows_reused, summary.rows_generated, summary.rows_truncated) == (10, 50, 60)
    assert (summary.prompt_tokens, summary.generated_tokens) == (60 * (3 + 3 + 4), 60 * (4 + 4 + 4))
    assert len(job.model.answered()) == 180
    assert max(event["in_flight"] for event in job.model.events("answers")) >= 16
    assert [row["response"] for row in job.rows()] == [
        {"text": "echo: echo: Note question", "parts": [number]} for number in range(60)
    ]
    kind = pq.read_table(job.output).schema.field("response").type
    assert kind == pa.struct({"text": pa.string(), "parts": pa.list_(pa.int64())})
    assert not any(b"async def" in file.read_bytes() for file in job.output.rglob("*") if file.is_file())

    main(["report", str(job.output), "--html", str(page := job.folder / "report.html")])
    assert all(text in page.read_text() for text in ("mine:f", "question 0", "echo: echo: Note"))

    assert "give the retry the same row_function" in job.retry(truncated_rows=True, max_tokens=2000).error
    module("PREFIX = 'Other'", "helper.py")
    assert "the code of helper.py" in job.fail(**settings(chain)).error
    assert (
        "the code of helper.py" in job.retry(truncated_rows=True, max_tokens=2000, row_function=chain).error
    )
    module("PREFIX = 'Note'  # as before", "helper.py")
    assert job.retry(truncated_rows=True, max_tokens=2000, row_function=chain).rows_truncated == 0
    assert job.rows()[7]["response"]["text"] == "echo: echo: Note question 7"


@pytest.mark.parametrize(("cell", "reused"), [("row['question']", 4), ("row['dt']", 0)])
def test_yesterdays_results_count_unless_a_cell_that_the_function_gets_differs(job, module, cell, reused):
    function = module(f"async def f(row, llm) -> str:\n    return {cell}  # not dt")
    for day, rows in (("1", questions(5)), ("2", [*questions(4), {"id": 99, "question": "question 4"}])):
        write_jsonl(job.input / f"dt={day}" / "a.jsonl", rows)
        paths = {"input_path": str(job.input / f"dt={day}"), "output_path": str(job.output / f"dt={day}")}
        summary = job.succeed(**settings(function, reuse_from=str(job.output / "dt=1"), **paths))
    assert summary.rows_reused == reused
    assert read_output(job.output / "dt=2")[0]["response"] == ("question 0" if reused else "2")


def test_each_call_has_its_own_seed_whatever_the_order(job, module):
    function = module("""
        import asyncio, random
        async def f(row, llm) -> str:
            async def ask(prompt):
                await asyncio.sleep(random.random() / 50)
                await llm.generate(prompt)
            await asyncio.gather(*map(ask, "aabc"))
            return ""
    """)
    job.write([{"question": "same"}] * 5)
    for output in "12":
        job.succeed(**settings(function, sampling_params={"seed": 7}, output_path=str(job.folder / output)))
    calls = [(event["prompt"], event["seed"]) for event in job.model.events("answers")]
    assert sorted(calls[:20]) == sorted(calls[20:])
    assert len({seed for _, seed in calls}) == 20


FAULTS = """
    import asyncio, ctypes, os, re, sys, time
    async def leave():
        sys.exit(3)
    async def f(row, llm) -> int:
        await llm.generate(f"hello {row['id']}")
        match row["question"]:
            case "raise": row["missing"]
            case "return": return "many"
            case "call": await llm.generate("word " * 50)
            case "override": await llm.generate("hi", temperature=-1)
            case "exit": await asyncio.gather(leave())
            case "wait": await asyncio.sleep(1000)
            case "block": time.sleep(1000)
            case "crash": ctypes.string_at(0)
            case "native": sum(range(10**12))
            case "leak": raise OSError(os.environ["CRM_KEY"])
            case "loop":
                while True: await llm.generate("again")
        return row["id"]
"""
ERRORS = {
    "raise": "mine.py, line 7, in f: KeyError: 'missing'",
    "return": "mine.py, line 8, in f: the returned str does not fit",
    "call": "mine.py, line 9, in f: The prompt is too long",
    "override": "mine.py, line 10, in f: The row's sampling settings are wrong. temperature",
    "exit": "mine.py, line 3, in leave: SystemExit: 3",
    "wait": "mine.py, line 12, in f: the row was still here after 1 s",
    "block": "mine.py, line 13, in f: the row was still here after 1 s",
    "crash": "mine.py, line 14, in f: the function's process ended (Segmentation fault)",
    "native": "mine.py, line 15, in f: the row outlasted timeouts.row",
    "leak": "mine.py, line 16, in f: OSError: ***",
    "loop": "mine.py, line 18, in f: the row was still here after 1 s",
}


def test_whatever_goes_wrong_is_that_rows_error_and_the_engine_lives(job, module, monkeypatch):
    monkeypatch.setenv("CRM_KEY", "hunter2hunter2")
    kinds = [kind for fault in ERRORS for kind in (fault, "fine")]
    job.write([{"id": number, "question": kind} for number, kind in enumerate(kinds)])
    job.model.configure(max_prompt_words=20, delay=0.01)
    summary = job.succeed(**settings(module(FAULTS), timeouts={"row": 1, "stall": 2}, max_failed_rows=1.0))
    for row in job.rows():
        expected = ERRORS.get(row["question"])
        assert row["response"] == (None if expected else row["id"]), row
        assert (row["response_error"] or "").startswith(expected or ""), row
    assert job.rows()[0]["response_prompt_tokens"] == 2
    assert (job.model.starts(), summary.engine_restarts) == (1, 0)
    assert any("blocks the event loop at mine.py, line 13, in f" in text for text in summary.warnings)


def test_a_call_that_kills_the_engine_costs_only_its_row(job, module):
    job.write(6)
    job.model.configure(die_on="then question 3")
    function = module("""
        async def f(row, llm) -> str:
            await llm.generate("first")
            return (await llm.generate("then " + row["question"])).text
    """)
    job.succeed(**settings(function))
    assert [row["id"] for row in job.rows() if row["response"] != f"echo: then {row['question']}"] == [3]


def test_rows_that_fan_out_take_turns_so_that_memory_is_bounded(job, module):
    function = module("""
        import asyncio
        async def f(row, llm) -> int:
            await llm.generate("plan")
            calls = [asyncio.create_task(llm.generate(f"part {n}")) for n in range(1000)]
            tasks = len(asyncio.all_tasks())
            await asyncio.gather(*calls)
            return tasks
    """)
    job.write(24)
    job.model.configure(log=False, max_sequences=64)
    assert job.succeed(**settings(function)).prompt_tokens == 24 * (1 + 2 * 1000)
    assert max(row["response"] for row in job.rows()) < 14_000


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (
            "import absent\nasync def f(row, llm) -> str: ...",
            "line 1, in <module>: ModuleNotFoundError.*runtime_env",
        ),
        ("class A: ...\nasync def f(row, llm) -> A: ...", "line 2, in f: the return annotation"),
        ("async def f(row) -> str: ...", "too many positional arguments"),
    ],
)
def test_a_function_that_cannot_serve_is_refused_before_any_work(job, module, source, message):
    job.write(1)
    assert re.search(message, job.fail(**settings(module(source))).error)
    assert (job.model.starts(), job.output.exists()) == (0, False)


def test_the_preview_shows_each_rows_first_request(job, module, capfd):
    job.write([{"q": "one"}, {"q": None}, {"q": "skip"}])
    function = module("""
        async def f(row, llm) -> str:
            print("noise")
            return "" if row["q"] == "skip" else (await llm.generate("Say " + row["q"])).text
    """)
    assert main(["preview", "--input", str(job.input), "--row-function", function, "--json"]) == 0
    first, second, third = map(json.loads, capfd.readouterr().out.splitlines())
    assert (first["prompt"], third["prompt"], third["error"]) == ("Say one", None, None)
    assert second["error"].startswith("mine.py, line 3, in f: TypeError")


def test_json_lines_hold_the_result_and_give_it_back_for_reuse(job, module):
    function = module("""
        import datetime
        from pydantic import BaseModel
        class Result(BaseModel):
            day: datetime.date
            extra: dict
        async def f(row, llm) -> list[Result]:
            return [{"day": "2026-12-01", "extra": {"id": row["id"]}}]
    """)
    job.write(2)
    job.succeed(**settings(function, output_format="jsonl", limit=1))
    assert job.succeed(**settings(function, output_format="jsonl")).rows_reused == 1
    (file,) = job.output.glob("*.jsonl")
    assert [json.loads(line)["response"] for line in file.read_text().splitlines()] == [
        [{"day": "2026-12-01", "extra": f'{{"id": {number}}}'}] for number in range(2)
    ]


def test_a_stopped_job_leaves_no_process_and_resumes(job, module):
    function = module("""
        import subprocess
        helper = subprocess.Popen(["sleep", "1000"])
        async def f(row, llm) -> int:
            await llm.generate(row["question"])
            return helper.pid
    """)
    job.write(5)
    job.model.configure(hold_on="question 4")

    async def stop_at_the_last_row():
        attempt = attempt_for(JobRequest(run=JobSpec.parse(job.settings(**settings(function, **saving)))))
        running = asyncio.create_task(attempt.run())
        while not (running.done() or (job.model.events("holds") and list(job.output.rglob("*.chunk")))):
            await asyncio.sleep(0.05)
        attempt.stop()
        return (await running).summary

    saving = {"checkpoint_config": {"checkpoint_interval": 0.2}}
    assert asyncio.run(stop_at_the_last_row()).state == "stopped"
    job.model.release()
    assert job.succeed(**settings(function)).rows_resumed == 4
    assert sorted(job.model.answered()) == [f"question {number}" for number in range(5)]
    helpers = {row["response"] for row in job.rows()}
    assert len(helpers) == 2
    assert all(psutil.Process(pid).status() == "zombie" for pid in filter(psutil.pid_exists, helpers))
