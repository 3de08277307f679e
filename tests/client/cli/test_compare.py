"""``rayllm compare`` on the outputs of whole jobs."""

import datetime
import json
import shutil
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from airflow_provider_rayllm.client.cli.main import main
from airflow_provider_rayllm.engines.protocol import Completion
from airflow_provider_rayllm.status.answers.changes import Digest, _of_vectors, changes_between
from airflow_provider_rayllm.status.compare.accuracy import accuracy_of, mcnemar
from tests.status.test_page import MARKUP, section, tags_of
from tests.support.fake_engine import FakeEngine
from tests.support.http_server import serve
from tests.support.replies import WEATHER

COUNTS = ("rows_compared", "rows_changed", "only_in_a", "only_in_b")
TICKET = {"type": "object", "properties": {"city": {"type": "string"}, "total": {"type": "number"}}}
with_an_endpoint = pytest.mark.skipif(not find_spec("aiohttp"), reason="Airflow's side has no aiohttp")


@pytest.fixture
def compare(capsys):
    def run(*arguments, status=0):
        capsys.readouterr()
        assert main(["compare", *map(str, arguments)]) == status
        printed = capsys.readouterr()
        return printed.err if status else json.loads(printed.out) if "--json" in arguments else printed.out

    return run


def counts(result):
    return tuple(result[name] for name in COUNTS)


def changed(result):
    return [(row["a"]["answer"], row["b"]["answer"]) for row in result["changed_rows"]]


def test_a_better_prompt_shows_in_the_labels_the_accuracy_and_the_settings(runs, compare, tmp_path):
    rows = [{"q": f"t{n}", "truth": "" if n >= 38 else ["ship", "bill"][n % 2]} for n in range(40)]

    def first(prompt):
        return "ship" if (n := int(prompt.split("t")[-1])) < 20 or n % 2 == 0 else "bill"

    def second(prompt):
        return None if prompt.endswith("t0") else ["ship", "bill"][int(prompt.split("t")[-1]) % 2]

    a = runs.run("a", rows, first, rows_per_shard=7)
    b = runs.run("b", rows[::-1], second, template="Label: {input}")

    result = compare(a, b, "--labels", "Truth", "--json")

    assert (*counts(result), result["agreement"]) == (40, 11, 0, 0, 29 / 40)
    assert result["label_changes"] == [
        {"a": "ship", "b": "bill", "rows": 10},
        {"a": "ship", "b": "(error)", "rows": 1},
    ]
    assert changed(result)[:3] == [("ship", "bill"), ("ship", None), ("ship", "bill")]
    assert result["changed_rows"][0]["input"] == {"q": "t19", "truth": "bill"}
    assert result["settings"] == {"template": {"a": None, "b": "Label: {input}"}}
    accuracy = result["accuracy"]
    assert (accuracy["rows"], accuracy["a"], accuracy["b"]) == (38, 28 / 38, 37 / 38)
    assert (accuracy["p_value"], accuracy["is_significant"]) == (pytest.approx(24 / 2048), True)
    assert [result[side]["prompt_tokens"] for side in "ab"] == [40, 78]
    text = " ".join(compare(a, b, "--labels", "truth").split())
    assert "A B ROWS ship bill 10 ship (error) 1" in text
    assert "11 of 40 rows changed, so 72.5% agree" in text
    assert "B is better, by more than chance: +23.7 points (p = 0.012;" in text
    compare(a, b, "--labels", "truth", "--html", file := tmp_path / "pages" / "c.html")
    assert "Accuracy against truth 73.7% 97.4%" in section(file.read_text(), "sides")
    assert "ship bill 10" in section(file.read_text(), "labels")


@pytest.mark.parametrize(
    ("lost", "won", "expected"),  # from scipy.stats.binomtest
    [(0, 0, 1), (5, 5, 1), (0, 5, 0.0625), (59, 80, 0.0894523), (100_000, 101_000, 0.0258624)],
)
def test_the_p_value_is_the_exact_one(lost, won, expected):
    assert mcnemar(lost, won) == mcnemar(won, lost) == pytest.approx(expected, rel=1e-5)


def test_the_interval_holds_the_true_gain_as_often_as_it_says():
    draws = np.random.default_rng(0).choice(4, (2000, 60), p=[0.2, 0.05, 0.15, 0.6])
    intervals = [accuracy_of("", one % 2 == 1, one >= 2).interval for one in draws]
    assert 0.94 <= np.mean([low <= 0.1 <= high for low, high in intervals]) <= 0.98


def test_equal_inputs_pair_up_in_order_and_a_repeated_key_is_refused(runs, compare):
    a = runs.run("a", {"dt=1": ["x", "x", "y"], "dt=2": ["x", "z"]})
    b = runs.run("b", {"dt=2": ["x", "z", "z"]}, lambda prompt: "echo: x")

    assert counts(compare(a, b, "--json")) == (2, 1, 3, 1)
    assert "2 rows of" in (error := compare(a, b, "--key", "id", status=1))
    assert "such as id='0'" in error
    assert counts(compare(a, b, "--key", "id", "--key", "dt", "--json")) == (2, 1, 3, 1)
    assert counts(compare(f"{a}/dt=2", b, "--key", "id", "--json")) == (2, 1, 0, 1)
    assert "Did you mean 'id'?" in compare(a, b, "--key", "idd", status=1)


def test_keys_match_across_types_and_a_null_matches_nothing(runs, compare, tmp_path):
    days, large = [datetime.datetime(2026, 12, day) for day in (1, 2, 3)], 12_345_678_901
    for name, ids in {"a": [5.0, float(large), None], "b": [str(large), "5", None]}.items():
        table = pa.table(
            {"id": ids, "at": days, "q": [f"{name}{one}" for one in ids], "tags": [{"k": 1}] * 3}
        )
        pq.write_table(table, tmp_path / f"{name}.parquet")
    a = runs.run("a", answer_of=lambda _: "same", input_path=str(tmp_path / "a.parquet"))
    b = runs.run("b", None, lambda _: "same", input_path=str(tmp_path / "b.parquet"), output_format="jsonl")

    result = compare(a, b, "--key", "id", "--json")

    assert counts(result) == (2, 0, 1, 1)
    assert "have a null in id" in result["warnings"][0]
    assert counts(compare(a, b, "--key", "at", "--key", "tags", "--json")) == (3, 0, 0, 0)
    assert "with --key" in compare(a, b, "--json")["warnings"][0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "matched_by"),
    [
        ({"output_format": "jsonl", "output_column": "reply"}, ["q"]),
        ({"output_format": "openai"}, []),
        ({"keep_columns": ["id"]}, []),
        ({"input_column": "text"}, ["text"]),
        ({"template": "{input}{id}"}, ["q", "id"]),
    ],
)
def test_the_layout_of_an_output_makes_no_difference(runs, compare, settings, matched_by):
    def answer(word):
        return lambda prompt: {"b": None, "c": word, "d": ""}.get(prompt[0], "same")

    a = runs.run("a", list("abcd"), answer("old"))
    rows = [{"id": at, settings.get("input_column", "q"): text} for at, text in enumerate("abcde")]
    b = runs.run("b", rows[::-1], answer("new"), **settings)

    for key in ([], ["--key", "id"]):
        result = compare(a, b, *key, "--json")
        assert (counts(result), changed(result)) == ((4, 1, 0, 1), [("old", "new")])
        assert result["matched_by"] == (key[1:] or matched_by)
        assert result["changed_rows"][0]["input"]["q"] == "c"


def test_a_struct_equals_its_json_in_any_order_and_a_field_can_be_compared_alone(runs, compare):
    def answer(**others):
        return lambda prompt: others.get(prompt, '{"city": "Oslo", "total": 5}')

    rows = [{"q": one, "paid": "5.00"} for one in "abc"]
    a = runs.run("a", rows, answer(), output_schema=TICKET)
    others = answer(a='{"total":5.0,  "city":"Oslo"}', b='{"city": "Rome", "total": 5}')
    b = runs.run("b", rows, others, output_schema=TICKET, output_format="jsonl")
    text = runs.run("c", rows, others, sampling_params={"structured_outputs": {"json": TICKET}})

    assert counts(compare(a, b, "--json")) == counts(compare(a, text, "--json")) == (3, 1, 0, 0)
    totals = compare(a, b, "--column", "response.total", "--labels", "paid", "--json")
    assert (totals["rows_changed"], totals["accuracy"]["b"]) == (0, 1)
    assert changed(compare(a, b, "--column", "response.city", "--json")) == [("Oslo", "Rome")]
    assert "Name a field" in compare(a, b, "--labels", "paid", status=1)
    assert "Did you mean 'city'?" in compare(a, b, "--column", "response.cty", status=1)


@pytest.mark.parametrize("task", ["embed", "score"])
def test_a_models_noise_is_no_change_unless_the_tolerance_says_so(runs, compare, monkeypatch, task):
    def run(name, factors, **settings):
        def complete(engine, request, prompt):
            value = factors[prompt.strip()]
            return Completion(1, scores=[value], embedding=[value, 0.0, 0.0])

        monkeypatch.setattr(FakeEngine, "_completion", complete)
        return runs.run(name, [*"ab", {"q": None}], task=task, template="{input} ", **settings)

    head = {"architectures": ["BertForSequenceClassification"], "id2label": {"0": "LABEL_0"}}
    (runs.model.folder / "config.json").write_text(json.dumps(head if task == "score" else {}))
    a, b = run("a", {"a": 0.5, "b": 0.5}), run("b", {"a": 0.501, "b": 0.6}, output_format="jsonl")

    assert counts(compare(a, b, "--json")) == (3, 1, 0, 0)
    assert counts(compare(a, b, "--tolerance", "0", "--json")) == (3, 2, 0, 0)


def test_long_vectors_are_told_apart_by_their_sketches():
    random = np.random.default_rng(0)
    old, noise = random.normal(size=(2, 400, 384)).astype(np.float32)
    new = old + noise * np.repeat([0.003, 0.03], 200)[:, None].astype(np.float32)
    digests = [
        Digest(np.arange(1, 401), *_of_vectors(pa.array(list(one), pa.list_(pa.float32()))))
        for one in (old, new, old[:, :256])
    ]
    assert changes_between(*digests[:2], 0.01).is_changed.tolist() == [False] * 200 + [True] * 200
    assert changes_between(*digests[::2], 0.01).is_changed.all()


@with_an_endpoint
def test_a_trial_is_held_against_the_same_rows_of_a_full_run_with_their_price(runs, compare):
    def reply(request):
        if request.body is None:
            return 200, {"data": [{"id": "large"}, {"id": "small"}]}
        choice = {"message": {"content": request.body["model"]}, "finish_reason": "stop"}
        return 200, {"choices": [choice], "usage": {"prompt_tokens": 10, "completion_tokens": 2}}

    def endpoint(price):
        return {"url": f"http://127.0.0.1:{server.port}/v1", "token_prices": {"input": price, "output": 0}}

    with serve(reply) as server:
        a = runs.run("a", list("abcde"), model="large", endpoint=endpoint(1e5))
        b = runs.run("b", list("abcde"), model="small", endpoint=endpoint(1e4), limit=2)

    result = compare(a, b, "--json")

    assert counts(result) == (2, 2, 3, 0)
    figures = ("prompt_tokens", "compared_prompt_tokens", "compared_cost", "cost")
    assert [result["a"][name] for name in figures] == pytest.approx([50, 20, 2, 5])
    assert [result["b"][name] for name in figures] == pytest.approx([20, 20, 0.2, 0.2])
    assert result["settings"] == {"limit": {"a": None, "b": 2}, "model": {"a": "large", "b": "small"}}


@with_an_endpoint
def test_tool_calls_count_as_the_answer_and_their_ids_do_not(runs, compare):
    def reply(request):
        if request.body is None:
            return 200, {"data": [{"id": "a"}, {"id": "b"}]}
        asked = request.body["model"] + request.body["messages"][-1]["content"]
        arguments = {"bx": '{"city":"Oslo"}', "by": '{"city": "Rome"}'}.get(asked, '{"city": "Oslo"}')
        call = {"id": asked, "type": "function", "function": {"name": "weather", "arguments": arguments}}
        return 200, {
            "choices": [{"message": {"content": None, "tool_calls": [call]}, "finish_reason": "tool_calls"}]
        }

    with serve(reply) as server:
        endpoint = {"url": f"http://127.0.0.1:{server.port}/v1"}
        a, b = (runs.run(name, list("xy"), model=name, endpoint=endpoint, tools=[WEATHER]) for name in "ab")

    ((before, after),) = changed(compare(a, b, "--json"))
    assert ("Oslo" in before, "Rome" in after) == (True, True)


def test_one_output_is_compared_with_the_run_that_it_replaces_held_or_published(runs, compare):
    out = runs.run("out", list("abc"), lambda prompt: "old")
    assert "keeps no answers of a run with other settings" in compare(out, status=1)
    new = {"template": "Now {input}", "overwrite": True, "output_column": "reply"}

    runs.run("out", None, lambda prompt: "new" if prompt == "Now b" else "old", publish=False, **new)
    held = compare(out, "--json")
    runs.run("out", **new)
    published = compare(out, "--json")

    for result in (held, published):
        assert (counts(result), changed(result)) == ((3, 1, 0, 0), [("old", "new")])
        assert result["settings"]["template"] == {"a": None, "b": "Now {input}"}
    assert ("not published yet" in held["warnings"][0], published["warnings"]) == (True, [])
    assert "Remove --key" in compare(out, "--key", "id", status=1)


def test_users_text_stays_text_and_a_late_difference_is_in_sight(runs, compare, tmp_path):
    text = f"{MARKUP}\x1b[2J"
    a = runs.run(
        "a", [text, "long"], lambda prompt: "word " * 1000 + "before" if prompt == "long" else "plain"
    )
    b = runs.run(
        "b",
        [text, "long"],
        lambda prompt: "word " * 1000 + "after" if "long" in prompt else text,
        template="<img src=y>{input}",
    )

    printed = compare(a, b, "--html", file := tmp_path / "c.html") + compare(a, b)

    assert ("\x1b" in printed, "\\x1b[2J" in printed, "after" in printed) == (False, True, True)
    assert [tag for tag, _ in tags_of(file.read_text()) if tag in ("script", "img")] == ["script"]
    assert "<del>before</del>" in file.read_text()


def test_a_damaged_file_or_a_wrong_path_is_named_and_gives_no_figures(runs, compare, tmp_path):
    a = runs.run("a", list("ab"))
    shutil.copytree(a, b := tmp_path / "b")
    assert counts(compare(a, b, "--json")) == (2, 0, 0, 0)
    (file := next(Path(b).glob("*.parquet"))).write_text("cut off")
    assert f"{file} cannot be read" in compare(a, b, status=1)
    assert "No job has written to" in compare(a, tmp_path / "c", status=1)


@pytest.mark.slow
def test_an_output_on_s3_is_compared_with_one_on_a_disk(runs, compare, moto_s3, monkeypatch):
    for name, value in moto_s3.environment.items():
        monkeypatch.setenv(name, value)
    a = runs.run("a", list("ab"))
    b = runs.run("b", list("ab"), lambda _: "echo: a", access=moto_s3.access, output_path=f"{moto_s3.url}/b")
    assert changed(compare(a, b, "--json")) == [("echo: b", "echo: a")]
