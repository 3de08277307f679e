"""What a worker reserves, and how engines share a GPU."""

import json
import threading
from dataclasses import replace

import pytest

from airflow_provider_rayllm.engines.protocol import EncoderModel, EngineSetup
from airflow_provider_rayllm.engines.vllm.arguments import engine_arguments
from airflow_provider_rayllm.engines.vllm.gpu_memory import GIB, start_lock
from airflow_provider_rayllm.errors import ConfigError
from airflow_provider_rayllm.planner.model import resolve_model
from airflow_provider_rayllm.runtime.pool.packing import GPU, engines_per_gpu
from airflow_provider_rayllm.runtime.pool.placement import plan_placement
from airflow_provider_rayllm.spec.access import Access
from airflow_provider_rayllm.spec.inference import InferenceSpec
from airflow_provider_rayllm.spec.job import JobSpec
from tests.support.jobs import LocalBackend

TWO_BY_TWO = [{"CPU": 8}, {"CPU": 8, "GPU": 2}, {"CPU": 8, "GPU": 2}]


def spec(tp=1, pp=1, vllm_kwargs=(), **settings):
    parallel = {"tensor_parallel_size": tp, "pipeline_parallel_size": pp, **dict(vllm_kwargs)}
    return InferenceSpec.parse({"model": "m", "input_column": "q", "vllm_kwargs": parallel, **settings})


@pytest.mark.parametrize(
    ("settings", "executor", "gpus_by_bundle", "actor_gpus"),
    [
        ({}, None, [1], 1),
        ({"gpus_per_worker": "0.5"}, None, [0.5], 0.5),
        ({"tp": 2}, "mp", [2], 2),
        ({"tp": 2, "pp": 2}, "ray", [1, 1, 1, 1], 0),
        ({"tp": 2, "distributed_executor_backend": "ray"}, "ray", [1, 1], 0),
        ({"pp": 2, "placement_group_config": {"strategy": "STRICT_SPREAD"}}, "ray", [1, 1], 0),
        (
            {"tp": 2, "placement_group_config": {"bundles": [{"CPU": 2}, {"GPU": 1}, {"GPU": 1}]}},
            "ray",
            [0, 1, 1],
            0,
        ),
        ({"endpoint": "http://127.0.0.1:1/v1"}, None, [0], 0),
    ],
)
def test_the_executor_fits_the_nodes_and_no_gpu_is_reserved_twice(
    settings, executor, gpus_by_bundle, actor_gpus
):
    placement = plan_placement(spec(**settings), TWO_BY_TWO, cpu_build=False)
    assert placement.executor == executor
    assert [bundle.get("GPU", 0) for bundle in placement.bundles] == gpus_by_bundle
    assert placement.actor_options()["num_gpus"] == actor_gpus
    assert gpus_by_bundle[placement.actor_bundle] == max(gpus_by_bundle)
    assert placement.could_fit(TWO_BY_TWO)


def test_a_cpu_build_needs_no_flag_and_one_core():
    assert plan_placement(spec(), [{"CPU": 2}], cpu_build=True).bundles == [{"CPU": 1}]
    with pytest.raises(ConfigError, match="needs GPUs"):
        plan_placement(spec(distributed_executor_backend="ray"), [{"CPU": 2}], cpu_build=True)


@pytest.mark.parametrize(
    ("weights", "cores", "rows", "engines", "reason"),
    [
        (2.6, 16, 10_000, 2, "cannot keep a GPU busy"),
        (6, 16, 10_000, 2, "cannot keep a GPU busy"),
        (16, 16, 10_000, 1, "20% of the GPU"),
        (2.6, 4, 10_000, 1, "only 4 cores"),
        (2.6, 16, 500, 1, "too few"),
    ],
)
def test_engines_share_a_gpu_only_where_that_is_faster(weights, cores, rows, engines, reason):
    setup = EngineSetup(spec(), Access(), weight_bytes=int(weights * GIB))
    chosen, why = engines_per_gpu(GPU(80 * GIB, cores), setup, rows)
    assert chosen == engines
    assert reason in why


@pytest.mark.parametrize(
    ("weights", "cores", "rows", "engines"),
    [
        (0.1, 16, 300_000, 8),
        (0.1, 8, 300_000, 4),
        (0.1, 16, 60_000, 3),
        (0.1, 16, 5000, 2),
        (4, 16, 10**6, 3),
    ],
)
def test_small_encoders_get_as_many_engines_as_cores_rows_and_memory_allow(weights, cores, rows, engines):
    encoder = EncoderModel("mean", "normalize", 256, lowers_case=False)
    setup = EngineSetup(spec(), Access(), weight_bytes=int(weights * GIB), encoder=encoder)
    assert engines_per_gpu(GPU(80 * GIB, cores), setup, rows)[0] == engines


@pytest.mark.parametrize(
    ("layers", "tokens", "engines"), [(32, 40_960, 2), (32, 262_144, 1), (None, 8192, 1)]
)
def test_structured_answers_share_a_gpu_if_each_engine_holds_the_whole_context(job, layers, tokens, engines):
    shape = {"num_attention_heads": 32, "num_key_value_heads": 8, "hidden_size": 4096}
    config = shape | {"num_hidden_layers": layers, "max_position_embeddings": tokens}
    (job.model.folder / "config.json").write_text(json.dumps(config))
    settings = job.settings(sampling_params={"structured_outputs": {"json_object": True}})
    spec = JobSpec.parse(settings)
    setup = resolve_model(spec, Access()).engine_setup(spec, 1, None)
    assert engines_per_gpu(GPU(80 * GIB, 16), replace(setup, weight_bytes=15 * GIB), 10_000)[0] == engines


def test_an_engine_leaves_some_of_a_whole_gpu_free():
    assert (
        engine_arguments(EngineSetup(spec(), Access(), gpus=1), "m", None)["gpu_memory_utilization"] == 0.92
    )


@pytest.mark.slow
def test_a_small_model_gets_several_engines_on_its_gpu_and_the_log_says_why(job, caplog):
    caplog.set_level("INFO")
    job.write(4000)
    job.model.configure(max_sequences=256, delay=0.05)
    (job.model.folder / "model.safetensors").write_bytes(bytes(100))
    summary = job.succeed(accelerator_type="H100", backend=LocalBackend(gpu=GPU(80 * GIB, 16)))
    assert [start["gpus"] for start in job.model.events("starts")] == [0.5, 0.5]
    assert "Running 2 engine(s) on each GPU" in caplog.text
    assert summary.accelerations == {"several_engines": "on"}
    assert 0 < summary.gpu_seconds <= summary.total_seconds


@pytest.mark.parametrize(("weights", "cache_is_given"), [(2 * GIB, True), (30 * GIB, False), (None, False)])
def test_an_engines_memory_follows_its_fraction(weights, cache_is_given):
    setup = EngineSetup(
        spec(vllm_kwargs={"gpu_memory_utilization": 0.8}), Access(), gpus=0.5, weight_bytes=weights
    )
    arguments = engine_arguments(setup, "m", 80 * GIB)
    assert arguments["gpu_memory_utilization"] == 0.4
    assert arguments["max_num_seqs"] == 512
    assert arguments.get("kv_cache_memory_bytes") == (26 * GIB if cache_is_given else None)


def test_an_engine_that_measures_the_gpu_starts_alone_on_it():
    order = []

    def start_a_measuring_engine():
        with start_lock(measures_memory=True):
            order.append("measuring")

    with start_lock(measures_memory=False), start_lock(measures_memory=False):
        other = threading.Thread(target=start_a_measuring_engine)
        other.start()
        other.join(0.1)
        order.append("sized")
    other.join()
    assert order == ["sized", "measuring"]
