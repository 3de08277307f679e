"""Draft, critique and revise: as a row function, and as a bare script with three `LLM.chat` calls.

python -m tests.benchmarks.chain [--shape tiny --rows 8 --tokens 4]

The prompts are those of `rayllm bench chat`, the weights are random, and every answer has the same length.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from random import Random

FOLLOW_UPS = ("Name the faults of that answer.", "Now write it again without them.")


def user(text):
    return {"role": "user", "content": text}


async def chain(row, llm) -> str:
    messages = [user(row["prompt"])]
    for follow_up in FOLLOW_UPS:
        messages += [(await llm.generate(messages)).message, user(follow_up)]
    return (await llm.generate(messages)).text


def as_a_row_function(spec):
    from airflow_provider_rayllm.client.cluster.run import run_job
    from airflow_provider_rayllm.spec.request import JobRequest

    summary = run_job(JobRequest(run=spec), on_line=print).summary
    assert (summary.state, summary.rows_failed) == ("succeeded", 0), summary
    print(summary.model_dump_json())
    return summary.rows_per_second, summary.prompt_tokens, summary.cached_tokens, summary.generated_tokens


def as_a_bare_script(spec, prompts):
    from airflow_provider_rayllm.client.bench.systems.peers import engine_arguments

    arguments = engine_arguments(spec)
    from vllm import LLM, SamplingParams

    llm, sampling = (
        LLM(model=spec.model, **arguments),
        SamplingParams(**spec.sampling_params.changed_fields()),
    )
    conversations, outputs, began = [[user(prompt)] for prompt in prompts], [], time.monotonic()
    for follow_up in (*FOLLOW_UPS, None):
        outputs += (step := llm.chat(conversations, sampling, use_tqdm=False))
        for messages, output in zip(conversations, step, strict=True):
            messages += [{"role": "assistant", "content": output.outputs[0].text}, user(follow_up)]
    return (
        len(prompts) / (time.monotonic() - began),
        sum(len(output.prompt_token_ids) for output in outputs),
        sum(output.num_cached_tokens or 0 for output in outputs),
        sum(len(output.outputs[0].token_ids) for output in outputs),
    )


def main(options, folder):
    from airflow_provider_rayllm.client.bench.models import BenchTokenizer, model_folder
    from airflow_provider_rayllm.client.bench.workloads import WORKLOADS
    from airflow_provider_rayllm.io.storage.router import Storage
    from airflow_provider_rayllm.spec.access import Access
    from airflow_provider_rayllm.spec.job import JobSpec

    tokenizer = BenchTokenizer(options.tokenizer)
    made = WORKLOADS["chat"].make_prompts(Random(0), tokenizer.one_token_words(), options.rows)
    prompts = [" ".join(one.content.split()[:1000]) for one in made]  # leaves room for the later turns
    (folder / "in.jsonl").write_text("".join(json.dumps({"prompt": text}) + "\n" for text in prompts))
    spec = JobSpec(
        model=str(model_folder(options.shape, tokenizer, Storage(Access()))),
        input_path=str(folder / "in.jsonl"),
        output_path=str(folder / "out"),
        row_function=chain,
        sampling_params={"temperature": 1, "max_tokens": options.tokens, "ignore_eos": True},
        vllm_kwargs={"load_format": "dummy"},
    )
    results = {"row function": as_a_row_function(spec), "three LLM.chat": as_a_bare_script(spec, prompts)}
    for name, (rate, prompt, cached, generated) in results.items():
        print(
            f"chain: {name}: {rate:.1f} rows/s ({rate / results['three LLM.chat'][0]:.2f} x), "
            f"{prompt:,} prompt tokens ({cached / prompt:.0%} cached), {generated:,} generated"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--shape", default="opt-1.3b")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, default=2000)
    parser.add_argument("--tokens", type=int, default=100)
    with tempfile.TemporaryDirectory() as scratch:
        main(parser.parse_args(), Path(scratch))
