"""What runs side by side, so that no engine waits."""

import asyncio
import time

import pytest

from airflow_provider_rayllm.engines.protocol import EngineSetup, Request
from airflow_provider_rayllm.io.sources.files.source import FileSource
from airflow_provider_rayllm.planner.reuse import Reuse
from airflow_provider_rayllm.runtime import attempt
from airflow_provider_rayllm.runtime.inference.tokenizer_pool import open_pool
from airflow_provider_rayllm.spec.access import Access
from airflow_provider_rayllm.spec.inference import InferenceSpec

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("column", "starts"), [("question", 1), ("misspelt", 0)])
def test_the_engine_starts_during_a_slow_scan_unless_a_column_looks_wrong(job, mocker, column, starts):
    def scan_slowly(*arguments):
        time.sleep(0.8)
        starts_so_far.append(job.model.starts())
        return real_scan(*arguments)

    real_scan, starts_so_far = FileSource.scan, []
    mocker.patch.object(FileSource, "scan", scan_slowly)
    mocker.patch.object(attempt, "_QUICK_PLAN_SECONDS", 0.05)
    job.write(5)
    assert job.run(input_column=column).rows_generated == 5 * starts
    assert (starts_so_far, job.model.starts()) == ([1] * starts, starts)


@pytest.mark.parametrize("new", [1, 0])
def test_the_engine_starts_during_slow_reuse_once_a_row_has_found_no_answer(job, mocker, new):
    def carry_over_slowly(*arguments):
        real_carry_over(*arguments)
        time.sleep(0.8)
        starts_so_far.append(job.model.starts())

    job.write(5)
    job.succeed()
    real_carry_over, starts_so_far = Reuse.carry_over, []
    mocker.patch.object(Reuse, "carry_over", carry_over_slowly)
    mocker.patch.object(attempt, "_QUICK_PLAN_SECONDS", 0.05)
    job.write(4, first=1 + new)
    assert job.succeed().rows_generated == new
    assert (starts_so_far, job.model.starts()) == ([1 + new], 1 + new)


def test_the_pools_threads_give_the_ids_of_one_plain_tokenizer():
    from transformers import AutoTokenizer

    spec = InferenceSpec(
        model="HuggingFaceTB/SmolLM2-135M-Instruct", input_column="q", tokenizer_config={"size": 4}
    )
    texts = [f"Größe {number} <|im_end|> 🦆 " * number for number in range(1, 65)]
    pool = open_pool(EngineSetup(spec, Access()), spec)

    async def encode_all():
        requests = (Request(spec.sampling_params, text=text, chat_if_possible=True) for text in texts)
        return await asyncio.gather(*(pool.encode([request], None) for request in requests))

    plain = AutoTokenizer.from_pretrained(spec.model)
    conversations = [[{"role": "user", "content": text}] for text in texts]
    expected = plain.apply_chat_template(conversations, add_generation_prompt=True, return_dict=False)
    assert [ids for [ids] in asyncio.run(encode_all())] == expected
    pool.close()
