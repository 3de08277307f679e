"""Real vLLM for many jobs: each model starts once, and every job in the test borrows its engine."""

import asyncio
import re
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

from airflow_provider_rayllm.client.cli.options import read_yaml
from airflow_provider_rayllm.engines.vllm.engine import VLLMEngine
from airflow_provider_rayllm.engines.vllm.gpu_memory import gpu_bytes
from airflow_provider_rayllm.engines.vllm.install import is_cpu_build
from airflow_provider_rayllm.engines.vllm.speech import SpeechEngine
from airflow_provider_rayllm.planner.model import resolve_model
from airflow_provider_rayllm.runtime.inference import pipeline
from airflow_provider_rayllm.spec.access import Access
from airflow_provider_rayllm.spec.inference import InferenceSpec
from airflow_provider_rayllm.spec.job import JobSpec
from airflow_provider_rayllm.spec.request import JobRequest
from airflow_provider_rayllm.tasks.prompt import PromptBuilder
from tests.support.jobs import attempt_for, read_output, write_jsonl

TEXT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
SPEECH_MODEL = "openai/whisper-tiny"
EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
# As sentence-transformers 6.0.1 saves that model.
POOLING_OF_VERSION_6 = {
    "modules.json": [
        {"path": "", "type": "sentence_transformers.base.modules.transformer.Transformer"},
        {"path": "1_Pooling", "type": "sentence_transformers.sentence_transformer.modules.pooling.Pooling"},
        {"path": "2_Normalize", "type": "sentence_transformers.base.modules.normalize.Normalize"},
    ],
    "1_Pooling/config.json": {"embedding_dimension": 384, "pooling_mode": "mean", "include_prompt": True},
}
# A start fills the cache with zeros, and tries a step of the largest size.
SMALL_ENGINE = {"max_model_len": 256, "max_num_batched_tokens": 256, "kv_cache_memory_bytes": 2**27}
WORKLOAD_DOCS = Path(__file__).parents[2] / "docs" / "workloads"

ON_A_GPU = not is_cpu_build() and gpu_bytes() is not None
# A GPU computes in 16 bits, and the references in 32.
ROUNDING = 50 if ON_A_GPU else 1

needs_vllm = pytest.mark.skipif(not (is_cpu_build() or ON_A_GPU), reason="needs vLLM's CPU build, or a GPU")
needs_a_gpu = pytest.mark.skipif(not ON_A_GPU, reason="make test-gpu runs this")


def code_blocks(page, language):
    """``page`` may name a section, as in ``sampling#DRY``."""
    name, _, section = page.partition("#")
    text = (WORKLOAD_DOCS / f"{name}.md").read_text()
    text = text.split(f"\n## {section}\n")[1] if section else text
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.M | re.S)


def example_settings(page):
    """Writes the page's files into the current folder, and reads the job as `rayllm run --config` does."""
    Path("rows.jsonl").write_text(code_blocks(page, "jsonl")[0])
    Path("job.yaml").write_text(code_blocks(page, "yaml")[0])
    return read_yaml("job.yaml")


def write_recipes(folder):
    """The modules on the page about row functions, each of which starts with its name."""
    for block in code_blocks("row-functions", "python"):
        if name := re.match(r"# (\w+\.py)\n", block):
            (folder / name[1]).write_text(block)


class SharedEngine:
    def __init__(self, runner, engine, model, folders):
        self._runner, self._engine, self.model, self._folders = runner, engine, model, folders
        self.token_ids = []
        """What the latest job sent to the engine, in the order sent."""
        self.stop_after = None

    def run(self, **settings):
        """The summary of a whole job. With ``stop_after``, it stops as on SIGTERM after that many rows."""
        attempt = attempt_for(JobRequest(run=JobSpec.parse({"model": self.model, **settings})))
        self.token_ids, limit, self.stop_after = [], self.stop_after, None

        async def answer(request):
            self.token_ids.append(request.token_ids)
            if limit is not None and len(self.token_ids) > limit:
                await asyncio.Event().wait()
            completion = await self._engine.answer(request)
            answered.append(completion)
            if len(answered) == limit:
                asyncio.get_running_loop().call_soon(attempt.stop)
            return completion

        answered = []
        engine = self._engine
        borrowed = mock.AsyncMock(
            limits=engine.limits, load=engine.load, answer=answer, tokens_so_far=engine.tokens_so_far
        )
        with mock.patch.object(pipeline, "create_engine", return_value=borrowed):
            return self._runner.run(attempt.run()).summary

    def files(self, rows):
        folder = self._folders.mktemp("job")
        source = write_jsonl(
            folder / "in" / "rows.jsonl", [{"q": row} if isinstance(row, str) else row for row in rows]
        )
        return {"input_path": source, "output_path": str(folder / "out"), "input_column": "q"}

    def answer(self, rows, **settings):
        """The output rows. A row that is text goes into the input column, ``q``."""
        return self.output({**self.files(rows), "max_failed_rows": 1.0, **settings})

    def output(self, settings):
        self.summary = self.run(**settings)
        assert self.summary.state == "succeeded", self.summary.error
        return read_output(settings["output_path"])

    def directly(self, use):
        """Awaits ``use(engine)`` on the engine's loop."""
        return self._runner.run(use(self._engine))

    def chat_token_ids(self, messages, **options):
        """From the code behind ``LLM.chat``, on this engine's renderer."""
        from vllm import LLM

        llm = self._engine._llm
        as_an_llm = SimpleNamespace(renderer=llm.renderer, model_config=llm.model_config, chat_template=None)
        (prompt,) = LLM._preprocess_chat(as_an_llm, [messages], **options)
        return list(prompt["prompt_token_ids"])


@contextmanager
def shared_engine(folders, enable_dry=False, **settings):
    if ON_A_GPU:  # with a cache of a given size, engines can start side by side
        small = {"dtype": "float16", "kv_cache_memory_bytes": 2**31}
        settings["vllm_kwargs"] = small | settings.get("vllm_kwargs", {})
    spec = InferenceSpec.parse({"input_column": "q", **settings})
    setup = resolve_model(spec, Access()).engine_setup(spec, gpus=0.05 if ON_A_GPU else 0, executor=None)
    with asyncio.Runner() as runner, mock.patch.dict("os.environ"):
        kind = SpeechEngine if setup.needs.speech else VLLMEngine
        engine = kind(replace(setup, needs=replace(setup.needs, dry=enable_dry)))
        runner.run(engine.start(PromptBuilder(spec).warm_up()))
        try:
            yield SharedEngine(runner, engine, spec.model, folders)
        finally:
            runner.run(engine.close())
