"""From the arguments in a DAG to the request that the job gets."""

import copy
import inspect
import json
import subprocess
import sys
from pathlib import Path

import pytest
from airflow.sdk import DAG, BaseOperator
from airflow.serialization import serialized_objects

from airflow_provider_rayllm import ChatConfig, CheckpointConfig, LoRAConfig, SamplingParams, vLLMEngineConfig
from airflow_provider_rayllm.operators import RetryFailedShardsOperator, VLLMBatchInferenceOperator
from airflow_provider_rayllm.spec.job import JobSpec
from tests.support.airflow_tasks import TaskRun

REQUIRED = {
    "task_id": "answer",
    "model": "org/model",
    "input_path": "/in",
    "output_path": "/out",
    "input_column": "q",
}
# Airflow 3.1 has it under another name.
DagSerialization = getattr(serialized_objects, "DagSerialization", None) or serialized_objects.SerializedDAG


@pytest.fixture
def spec_of(dashboard, ray_connection):
    def run(params=None, **arguments):
        operator = VLLMBatchInferenceOperator(**{**REQUIRED, "ray_conn_id": "ray", **arguments})
        TaskRun(copy.deepcopy(operator), ds="2026-12-01", params=params).finish()
        return JobSpec.parse(dashboard.job.request["run"])

    return run


def test_every_job_setting_is_an_argument_with_the_specs_default(spec_of):
    assert JobSpec.model_fields.keys() <= inspect.signature(VLLMBatchInferenceOperator).parameters.keys()
    assert spec_of().changed_fields().keys() == REQUIRED.keys() - {"task_id"}


def test_no_setting_has_the_name_of_something_of_airflows():
    taken = {*inspect.signature(BaseOperator).parameters, *dir(BaseOperator(task_id="plain"))}
    assert not taken & JobSpec.model_fields.keys()


def test_a_setting_can_come_from_default_args_be_mapped_and_be_serialized():
    with DAG("mapped", default_args={"rows_per_shard": 7, "num_workers": 3}) as dag:
        plain = VLLMBatchInferenceOperator(**REQUIRED | {"task_id": "plain"})
        retry = RetryFailedShardsOperator.partial(task_id="retry", output_path="/out").expand(timeouts=[{}])
        mapped = VLLMBatchInferenceOperator.partial(**REQUIRED, overwrite=True).expand(template=["A {input}"])
    spec, _ = mapped.unmap({"template": "A {input}"})._resolve()
    assert (spec.template, spec.overwrite, spec.rows_per_shard, spec.num_workers) == ("A {input}", True, 7, 3)
    assert (plain.rows_per_shard, retry.unmap({"timeouts": {}}).num_workers) == (7, 3)
    assert DagSerialization.from_dict(DagSerialization.to_dict(dag)).get_task("plain").num_workers == 3
    with pytest.raises(TypeError, match="num_worker"):
        VLLMBatchInferenceOperator.partial(**REQUIRED, num_worker=2)


@pytest.mark.parametrize(
    "parse", [JobSpec.parse, lambda given: VLLMBatchInferenceOperator(task_id="t", **given)._resolve()[0]]
)
def test_the_operator_and_the_spec_have_one_rule_for_an_engine_config(parse):
    given = {name: value for name, value in REQUIRED.items() if name != "task_id"}
    given["model"] = vLLMEngineConfig("m", vllm_kwargs={"seed": 1})
    spec = parse(given | {"lora_config": {"path": "a"}})
    assert (spec.model, spec.vllm_kwargs, spec.lora_config.path) == ("m", {"seed": 1}, "a")
    with pytest.raises(ValueError, match="vllm_kwargs inside vLLMEngineConfig or beside it, not both"):
        parse(given | {"vllm_kwargs": {"seed": 2}})


@pytest.mark.parametrize(("given", "version"), [(7, 7), ("", None)])
def test_a_tables_version_and_path_are_rendered_and_a_tab_stays(spec_of, given, version):
    spec = spec_of(
        params={"version": given},
        input_options={"version": "{{ params.version }}", "delimiter": "\t"},
        output_table={"format": "delta", "path": "/lake/{{ ds }}"},
    )
    assert (spec.input_options.version, spec.input_options.delimiter) == (version, "\t")
    assert spec.output_table.path == "/lake/2026-12-01"


def test_paths_are_rendered_as_text_and_prompts_are_left_alone(spec_of):
    prompt = ChatConfig(system_prompt='Reply as {"a": {{ question }}}', template="{{ ds }} {input} in a.json")
    engine = vLLMEngineConfig(
        "/models/{{ ds }}", LoRAConfig("/adapters/{{ ds }}"), {"chat_template": "{{ messages }}"}
    )
    spec = spec_of(
        model=engine,
        input_path="/in/{{ ds }}.json",
        output_path=Path("/out/{{ ds }}"),
        checkpoint_config=CheckpointConfig("/saved/{{ ds }}", 50),
        prompt_config=prompt,
        sampling_params={"stop": ["{{ end }}"]},
    )
    assert (spec.input_path, spec.output_path) == ("/in/2026-12-01.json", "/out/2026-12-01")
    assert (spec.model, spec.lora_config.path) == ("/models/2026-12-01", "/adapters/2026-12-01")
    assert spec.checkpoint_config == CheckpointConfig("/saved/2026-12-01", 50)
    assert (spec.prompt_config, spec.sampling_params.stop) == (prompt, ["{{ end }}"])
    assert spec.vllm_kwargs == {"chat_template": "{{ messages }}"}


@pytest.mark.parametrize("native", [False, True])
def test_variables_and_the_numbers_of_the_sampling_are_rendered(spec_of, native):
    as_written = {"stop": "\n", "bad_words": ["12", "{{"], "structured_outputs": {"regex": "a{#"}}
    numbers = {"temperature": "{{ params.heat }}", "n": "{{ params.n }}", "top_k": "{{ params.empty }}"}
    spec = spec_of(
        {"tone": "dry", "heat": 0.5, "n": 2, "empty": ""},
        dag=DAG("numbers", render_template_as_native_obj=native),
        template="{tone} {day} {input}",
        template_vars={"tone": "{{ params.tone }}", "day": "{{ ds }}"},
        sampling_params={**numbers, **as_written, "max_tokens": None},
    )
    assert spec.template_vars == {"tone": "dry", "day": "2026-12-01"}
    assert spec.sampling_params == SamplingParams(temperature=0.5, n=2, max_tokens=None, **as_written)


def test_a_variable_or_a_number_from_an_xcom_makes_its_task_upstream():
    with DAG("xcoms") as dag:
        tone, length = BaseOperator(task_id="tone"), BaseOperator(task_id="length")
        sampling = {"max_tokens": length.output, "stop": ["."]}
        task = VLLMBatchInferenceOperator(
            **REQUIRED, template_vars={"a": tone.output}, sampling_params=sampling
        )
    assert task.upstream_task_ids == {"tone", "length"}
    assert " at 0x" not in json.dumps(DagSerialization.to_dict(dag))


def test_the_engine_config_has_the_names_of_ray_datas_proposal():
    from airflow_provider_rayllm import LLMConfig, vLLMConfig

    assert LLMConfig is vLLMConfig is vLLMEngineConfig


@pytest.mark.parametrize("native", [False, True])
@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("num_workers", 3, 3),
        ("num_workers", [1, 4], [1, 4]),
        ("num_workers", None, 1),
        ("gpus_per_worker", 0.5, 0.5),
        ("gpus_per_worker", 0, 0),
        ("partitions", ["dt=1", "dt=2"], ["dt=1", "dt=2"]),
        (
            "partitions",
            {"start": "2026-12-01", "end": None},
            {"start": "2026-12-01", "end": None, "key": None},
        ),
        ("partitions", "", None),
        ("input_path", ["/a", "/b"], ["/a", "/b"]),
        ("overwrite", False, False),
    ],
)
def test_a_rendered_parameter_keeps_its_meaning(spec_of, native, name, value, expected):
    with DAG("templated", render_template_as_native_obj=native):
        spec = spec_of({"value": value}, **{name: "{{ params.value }}"})
    assert spec.model_dump(mode="json")[name] == expected


def test_an_unknown_argument_is_refused_with_the_nearest_name():
    with pytest.raises(TypeError, match="Did you mean 'num_workers'"):
        VLLMBatchInferenceOperator(**REQUIRED, num_worker=2)


def test_default_args_and_default_deferrable_apply(monkeypatch):
    monkeypatch.setenv("AIRFLOW__OPERATORS__DEFAULT_DEFERRABLE", "true")
    with DAG("defaults", default_args={**REQUIRED, "ray_conn_id": "gpu", "poll_interval": 3}):
        answer = VLLMBatchInferenceOperator(task_id="answer")
        retry = RetryFailedShardsOperator(task_id="retry", deferrable=False)
    assert (answer.deferrable, answer.ray_conn_id, answer.poll_interval) == (True, "gpu", 3)
    assert (retry.deferrable, retry.ray_conn_id, retry.output_path) == (False, "gpu", "/out")


@pytest.mark.usefixtures("ray_connection")
def test_a_retry_takes_dag_parameters_and_falls_back_on_the_stored_connections(dashboard, monkeypatch):
    TaskRun(VLLMBatchInferenceOperator(**REQUIRED, ray_conn_id="ray")).finish()
    origin = dashboard.job.request["origin"]
    monkeypatch.setattr(
        "airflow_provider_rayllm.operators.retry.read_origin", lambda storage, path: {"/out": origin}[path]
    )
    params = {
        "shards": "dt=1/0, dt=2/0",
        "retry_failed_rows": True,
        "truncated_rows": False,
        "max_tokens": None,
        "num_workers": None,
        "vllm_kwargs": {"enforce_eager": True},
        "ray_conn_id": None,
    }
    templates = {name: f"{{{{ params.{name} }}}}" for name in params}
    TaskRun(
        RetryFailedShardsOperator(task_id="retry", output_path="/out/", **templates), params=params
    ).finish()
    assert dashboard.job.request["retry"] == {
        "output_path": "/out",
        "shards": ["dt=1/0", "dt=2/0"],
        "overwrite": False,
        "retry_failed_rows": True,
        "truncated_rows": False,
        "max_tokens": None,
        "row_function": None,
        "column_functions": {},
        "runtime_env": {},
        "overrides": {"vllm_kwargs": {"enforce_eager": True}},
    }


@pytest.mark.slow
def test_openlineage_gets_the_inputs_and_the_output():
    extractors = pytest.importorskip("airflow.providers.openlineage.extractors.base")
    operator = VLLMBatchInferenceOperator(
        **{**REQUIRED, "input_path": ["s3://support/tickets/", "/more.csv"]}
    )
    lineage = extractors.DefaultExtractor(operator).extract_on_complete(None)
    named = [(dataset.namespace, dataset.name) for dataset in (*lineage.inputs, *lineage.outputs)]
    assert named == [("s3://support", "tickets"), ("file", "/more.csv"), ("file", "/out")]


PARSE_A_DAG = f"""
import json, sys, time
from airflow.sdk import DAG, BaseOperator
with DAG("plain"):
    BaseOperator(task_id="plain")
started_at = time.process_time()
from airflow_provider_rayllm import ChatConfig
from airflow_provider_rayllm.operators import VLLMBatchInferenceOperator
with DAG("ours"):
    VLLMBatchInferenceOperator(**{REQUIRED!r}, prompt_config=ChatConfig(system_prompt="Be brief."))
print(json.dumps([started_at, time.process_time() - started_at, list(sys.modules)]))
"""


@pytest.mark.slow
def test_the_operator_adds_little_to_parsing_a_dag():
    printed = subprocess.run([sys.executable, "-c", PARSE_A_DAG], capture_output=True, text=True, check=True)
    plain, seconds, modules = json.loads(printed.stdout.splitlines()[-1])
    print(f"{seconds:.3f} s of CPU time, and {plain:.3f} for a plain DAG")
    assert not {"ray", "torch", "vllm", "pyarrow", "boto3"} & set(modules)
    assert seconds < plain / 4
