"""The Python API on a real Ray with two CPUs and made-up GPUs."""

import itertools
import json
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pyarrow as pa
import pytest

from airflow_provider_rayllm import CheckpointConfig, VLLMBatchInferencer, vLLMEngineConfig
from airflow_provider_rayllm.client.cluster.embedded import embedded_ray
from tests.support.engines import code_blocks, needs_vllm
from tests.support.fake_engine import FakeModel
from tests.support.jobs import questions, read_output
from tests.support.ray_cluster import connected_to

pytestmark = [pytest.mark.slow, pytest.mark.engines, pytest.mark.timeout(240)]


@pytest.fixture(scope="module")
def cluster():
    with embedded_ray(options=["--num-cpus=2", "--num-gpus=4"]) as running:
        yield running


@pytest.fixture(scope="module")
def ray(cluster):
    with connected_to(cluster) as ray:
        yield ray


@pytest.fixture
def model(tmp_path):
    return FakeModel(tmp_path / "model")


def table(ray, rows):
    return ray.data.from_arrow(pa.Table.from_pylist(rows))


def chunks(folder):
    return list(Path(folder).rglob("*.chunk"))


def living_actors(ray, name):
    actors = ray._private.state.actors().values()
    return [actor for actor in actors if actor["State"] != "DEAD" and name in actor["ActorClassName"]]


def worker_pids(ray):
    return {actor["Pid"] for actor in living_actors(ray, "MapBatches(VLLM_")}


def nothing_is_held(ray):
    states = {group["state"] for group in ray.util.placement_group_table().values()}
    gpus_are_free = ray.available_resources().get("GPU") == 4
    return gpus_are_free and states <= {"REMOVED"} and not living_actors(ray, "ReservationWarmPool")


def eventually(condition):
    give_up = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < give_up
        time.sleep(0.1)


def test_chained_transforms_are_lazy_run_on_two_cpus_and_clean_up_after_the_write(ray, model, tmp_path):
    processor = VLLMBatchInferencer(model.path, checkpoint_config=CheckpointConfig(str(tmp_path / "saved")))
    asked = [*questions(30), {"id": 30, "question": None}]
    source = table(ray, [{**row, "input": "to", "order": {"product": "lamp"}} for row in asked])
    template = "{question} {input} {order.product}"  # a column named input, and a field
    first = processor.transform(
        source, "question", "draft", template=template, sampling_params={"logprobs": 1}
    )
    second = processor.transform(first, "draft", "vector", task="embed")
    assert (model.starts(), source.context.custom_execution_callback_classes) == (0, [])
    second.write_parquet(str(tmp_path / "out"))
    *rows, bad = sorted(read_output(tmp_path / "out"), key=lambda row: row["id"])
    assert [row["draft"] for row in rows] == [f"echo: question {number} to lamp" for number in range(30)]
    assert rows[0]["vector"] == [24, 0.5, -1]
    assert rows[0]["draft_logprobs"][0][0]["token"] == "echo:"
    assert (bad["draft_error"], bad["vector"]) == ("The column 'question' is null.", None)
    assert pa.parquet.read_table(tmp_path / "out").schema.field("vector").type.list_size == 3
    assert not any(name.startswith("rayllm") for name in bad)
    assert not [file for file in (tmp_path / "saved").rglob("*") if file.is_file()]


def test_a_rerun_after_a_crash_generates_only_the_missing_rows(ray, model, tmp_path):
    rows = [{"id": number, "question": f"question {number % 20}"} for number in range(40)]
    settings = {
        "checkpoint_config": CheckpointConfig(str(tmp_path / "saved")),
        "sampling_params": {"seed": 1},
    }
    processor = VLLMBatchInferencer(model.path, max_engine_restarts=0, **settings)
    model.configure(die_after=25)
    with pytest.raises(Exception, match=r"more than max_engine_restarts allows.*illegal memory access"):
        processor.transform(table(ray, rows), "question").take_all()
    with pytest.raises(ValueError, match=r"sampling_params\.seed: was 1, is now 2"):
        processor.transform(table(ray, rows), "question", sampling_params={"seed": 2})

    answers = processor.transform(table(ray, rows[::-1]), "question")
    assert len(answers.take(40)) == 40
    assert len({event["seed"] for event in model.events("answers")}) == len(model.answered()) == 40
    assert chunks(tmp_path / "saved"), "a limit does not count as consuming the dataset"
    assert sorted((row["id"], row["response"]) for row in answers.take_all()) == [
        (row["id"], f"echo: {row['question']}") for row in rows
    ]
    assert (model.starts(), len(model.answered()), chunks(tmp_path / "saved")) == (2, 40, [])


@pytest.mark.extended
def test_a_slow_row_does_not_drain_the_engine_and_leaving_early_keeps_the_checkpoint(ray, model, tmp_path):
    # Any faster, and two cores cannot move the blocks as fast as the engine answers them.
    model.configure(delay=0.5, slow_on="slow", slow_delay=60, max_sequences=32)
    rows = [{"question": f"{'slow' if number in (0, 70) else 'quick'} {number}"} for number in range(640)]
    saved = CheckpointConfig(str(tmp_path / "saved"))
    answers = VLLMBatchInferencer(model.path).transform(table(ray, rows), "question", checkpoint_config=saved)
    for count, _ in enumerate(answers.iter_rows()):
        if count == 580:
            break
    assert max(event["in_flight"] for event in model.events("answers")[400:]) >= 32
    (pid,) = {event["pid"] for event in model.events("starts")}
    eventually(lambda: not psutil.pid_exists(pid) or psutil.Process(pid).status() == "zombie")
    assert chunks(tmp_path / "saved")


def test_a_row_that_kills_the_process_becomes_an_error_row(ray, model):
    model.configure(crash_on="question 13")
    rows = VLLMBatchInferencer(model.path).transform(table(ray, questions(24)), "question").take_all()
    assert sorted(row["id"] for row in rows if row["response"] == f"echo: {row['question']}") == [
        *range(13),
        *range(14, 24),
    ]
    assert [row["id"] for row in rows if "kept killing" in (row["response_error"] or "")] == [13]
    assert model.starts() <= 8


@pytest.mark.extended
def test_each_worker_reserves_its_ranks_once_and_those_that_fit_share_the_work(ray, model):
    engine = vLLMEngineConfig(
        model.path, vllm_kwargs={"num_workers": 3, "tensor_parallel_size": 2, "max_num_seqs": 32}
    )
    model.configure(delay=0.05)
    answers = VLLMBatchInferencer(engine).transform(table(ray, questions(80)), "question", gpus_per_worker=2)
    assert len(answers.take_all()) == 80
    starts = model.events("starts")
    assert [(len(start["gpu_ids"]), start["executor"]) for start in starts] == [(2, "mp")] * 2
    assert len({start["group"]["placement_group_id"] for start in starts}) == 2
    eventually(lambda: nothing_is_held(ray))


def test_a_killed_worker_frees_its_gpus_for_its_successor(ray, model):
    model.configure(delay=0.5)
    processor = VLLMBatchInferencer(model.path, vllm_kwargs={"tensor_parallel_size": 4, "max_num_seqs": 16})
    answers = processor.transform(table(ray, questions(120)), "question", gpus_per_worker=4)
    # Ray Data keeps the actors of an earlier dataset for as long as its blocks are referred to.
    earlier = worker_pids(ray)
    with ThreadPoolExecutor() as threads:
        rows = threads.submit(answers.take_all)
        eventually(model.answered)
        (worker,) = worker_pids(ray) - earlier
        psutil.Process(worker).kill()
        assert sorted(row["id"] for row in rows.result()) == list(range(120))
    assert model.starts() == 2
    eventually(lambda: nothing_is_held(ray))


def test_documents_come_together_across_blocks_on_an_engine_that_stays_for_the_next(ray, model):
    texts = [f"{f'page {number % 10} ' * 40}? {number}" for number in range(60)]
    blocks = [pa.table({"question": texts[start : start + 10]}) for start in range(0, 60, 10)]
    processor = VLLMBatchInferencer(
        model.path, keep_warm=60, gpus_per_worker=4, vllm_kwargs={"tensor_parallel_size": 4}
    )
    rows = processor.transform(ray.data.from_arrow(blocks), "question").take_all()
    assert sorted((row["question"], row["response"]) for row in rows) == [
        (one, f"echo: {one}") for one in sorted(texts)
    ]
    assert len(list(itertools.groupby(prompt[:6] for prompt in model.answered()))) < 25

    in_order = ray.data.from_arrow(blocks)
    in_order.context.execution_options.preserve_order = True
    rows = processor.transform(in_order, "question", keep_warm=0).take_all()
    assert ([row["question"] for row in rows], model.starts()) == (texts, 1)
    eventually(lambda: nothing_is_held(ray))


@pytest.mark.extended
def test_a_worker_that_cannot_fit_fails_with_what_was_asked(ray, model):
    answers = VLLMBatchInferencer(model.path, timeouts={"resources": 1}).transform(
        table(ray, questions(2)), "question", accelerator_type="L40S"
    )
    with pytest.raises(Exception, match=r"no room for a worker.*L40S"):
        answers.take_all()
    eventually(lambda: nothing_is_held(ray))


def test_classify_takes_the_labels_of_the_models_head(ray, model):
    head = {"architectures": ["XForSequenceClassification"], "id2label": {0: "lamp", 1: "sofa"}}
    (model.folder / "config.json").write_text(json.dumps(head))
    rows = table(ray, [{"q": "a sofa"}, {"q": None}])
    found = VLLMBatchInferencer(model.path, task="classify").transform(rows, "q").take_all()
    assert {row["response"]: row["response_probabilities"] for row in found} == {
        "sofa": {"lamp": 0.1, "sofa": 0.9},
        None: None,
    }


def test_a_wrong_column_is_named_before_any_engine_starts(ray, model):
    with pytest.raises(Exception, match="Did you mean 'question'"):
        VLLMBatchInferencer(model.path).transform(table(ray, questions(2)), "qestion").take_all()
    assert model.starts() == 0


@needs_vllm
def test_the_python_api_example_on_real_vllm(ray, cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(code_blocks("python-api", "python")[0], names := {})
    france, japan = sorted(names["rows"], key=lambda row: row["question"])
    assert "Paris" in france["answer"]
    assert "Tokyo" in japan["answer"]
    assert not chunks("checkpoint")
    eventually(
        lambda: not [one for one in psutil.process_iter(["name", "status"]) if is_our_engine(one, cluster)]
    )


def is_our_engine(process, cluster):
    try:
        return process.info["name"].startswith("VLLM::") and process.cwd() == str(cluster.folder)
    except psutil.Error:
        return False


def test_a_row_function_runs_with_its_runtime_env(ray, model, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import os\nTONE = os.environ['TONE']\n"
        "async def f(row, llm) -> list[str]:\n    return [*row, (await llm.generate(TONE)).text]\n"
    )
    inferencer = VLLMBatchInferencer(
        model.path,
        row_function=f"{tmp_path}/mine.py:f",
        runtime_env={"env_vars": {"TONE": "dry"}},
    )
    rows = inferencer.transform(table(ray, questions(10))).take_all()
    assert [list(row["response"]) for row in rows] == [["id", "question", "echo: dry"]] * 10


@pytest.mark.parametrize(
    "gpus_per_worker", [1, pytest.param(4, marks=pytest.mark.extended)], ids=["side by side", "in turn"]
)
def test_columns_of_two_models_are_each_saved_on_their_own(ray, model, tmp_path, gpus_per_worker):
    encoder, saved = (
        FakeModel(tmp_path / "encoder"),
        {"path": tmp_path / "saved", "cleanup_checkpoint": False},
    )
    size = {"tensor_parallel_size": gpus_per_worker}
    columns = {
        "topic": {"task": "classify", "labels": ["bill", "spam"]},
        "summary": {"template": "{input}, a {topic}", "when": [("topic", "!=", "spam")]},
        "vector": {"task": "embed", "model": encoder.path, "input_column": "summary", "vllm_kwargs": size},
        "plain": {},
    }
    source = table(ray, [{"id": at, "q": f"{'spam' if at > 2 else 'bill'} {at}"} for at in range(20)])
    processor = VLLMBatchInferencer(
        model.path, vllm_kwargs=size, gpus_per_worker=gpus_per_worker, checkpoint_config=saved
    )
    for _ in range(1 + (gpus_per_worker == 1)):
        rows = sorted(
            processor.transform(source, "q", output_columns=columns).take_all(), key=lambda row: row["id"]
        )
        assert [name for name in rows[0] if name in columns] == list(columns)
        assert [row["summary"] for row in rows] == [f"echo: bill {at}, a bill" for at in range(3)] + [
            None
        ] * 17
        assert [row["vector"] is not None and row["vector"][0] for row in rows] == [20] * 3 + [False] * 17
        assert not any(row["vector_error"] for row in rows)
        assert (len(model.answered()), len(encoder.answered()), model.starts()) == (43, 3, 1)
    eventually(lambda: nothing_is_held(ray))
