"""Real vLLM with several ranks, on the CPU."""

import pytest

from airflow_provider_rayllm.client.cluster.run import run_job
from airflow_provider_rayllm.spec.job import JobSpec
from airflow_provider_rayllm.spec.request import JobRequest
from tests.support.engines import SMALL_ENGINE, needs_vllm
from tests.support.jobs import read_output, write_jsonl

pytestmark = [pytest.mark.slow, needs_vllm]
PROMPTS = ["The capital of France is", "One, two, three,"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """SmolLM2 has nine attention heads, which two ranks cannot share, so this is a small random model."""
    import torch
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    folder = tmp_path_factory.mktemp("model")
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    torch.manual_seed(0)
    shape = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
    llama = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), initializer_range=0.2, **shape))
    llama.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    inputs = [tokenizer(prompt, return_tensors="pt").input_ids for prompt in PROMPTS]
    outputs = [llama.generate(ids, max_new_tokens=8, do_sample=False)[0, ids.shape[1] :] for ids in inputs]
    return str(folder), [tokenizer.decode(ids) for ids in outputs]


def test_two_stages_of_two_ranks_give_the_answers_of_transformers(model, ray_cluster, tmp_path):
    spec = JobSpec(
        model=model[0],
        input_path=write_jsonl(tmp_path / "in.jsonl", [{"text": prompt} for prompt in PROMPTS]),
        output_path=str(tmp_path / "out"),
        input_column="text",
        prompt_config={"type": "raw"},
        sampling_params={"temperature": 0, "max_tokens": 8},
        vllm_kwargs={"tensor_parallel_size": 2, "pipeline_parallel_size": 2, **SMALL_ENGINE},
        tokenizer_config={"pool": "actors"},
    )
    summary = run_job(JobRequest(run=spec), cluster=ray_cluster, on_line=print).summary
    assert summary.state == "succeeded", summary.error
    assert [row["response"] for row in read_output(tmp_path / "out")] == model[1]
