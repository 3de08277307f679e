"""An engine that echoes, for quick tests and fault injection. Its "model" is a folder with its behaviour."""

import asyncio
import json
import os
import signal
import time
from pathlib import Path

from airflow_provider_rayllm.engines.protocol import (
    Candidate,
    Choice,
    Completion,
    EngineDiedError,
    EngineLimits,
    EngineLoad,
    Heard,
)
from airflow_provider_rayllm.errors import RowError, StorageError
from airflow_provider_rayllm.tasks.prompt import preview_text

BEHAVIOUR = "behaviour.fake"  # injected/sitecustomize.py knows a fake model by this file
CUDA_ERROR = "RuntimeError: CUDA error: an illegal memory access was encountered"
WHISPER_CONFIG = {"architectures": ["WhisperForConditionalGeneration"]}
ERRORS = {"storage error": StorageError("Cannot read the adapter."), "bug": KeyError("choices")}


class FakeModel:
    """Behaviour, all optional:

    delay, slow_on, slow_delay, start_delay: seconds; `slow_delay` is for prompts that contain `slow_on`
    max_sequences, max_prompt_words, tokenizes_itself
    die_after: the first engine dies after that many answers; with die_always, every engine does
    last_words: the error that it dies with
    die_on, crash_on, stall_on: a prompt that contains it kills the engine, its process, or is never answered
    stall_once_on: such a prompt is not answered the first time that an engine gets it
    hold_on: such a prompt takes until `release`; garble_on: its answer has half a surrogate pair
    start_error, start_failures: that many starts fail (by default, all); start_hangs
    answer: a fixed text; logprob: the value of every candidate; log: False keeps no record of answers
    """

    def __init__(self, folder, **behaviour):
        self.folder, self.path = Path(folder), str(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        if not (self.folder / "config.json").exists():
            (self.folder / "config.json").write_text("{}")
        self.configure(**behaviour)

    def configure(self, **behaviour):
        """Changes the given behaviour for engines that start later. None removes one."""
        file = self.folder / BEHAVIOUR
        merged = {**(json.loads(file.read_text()) if file.exists() else {}), **behaviour}
        file.write_text(json.dumps({name: value for name, value in merged.items() if value is not None}))

    def events(self, kind):
        file = self.folder / f"{kind}.log"
        lines = file.read_text().split("\n")[:-1] if file.exists() else []
        return [json.loads(line) for line in lines]

    def answered(self):
        return [event["prompt"] for event in self.events("answers")]

    def starts(self):
        return len(self.events("starts"))

    def kill_the_engine(self):
        """The next request of a running engine finds it dead, while its process lives on."""
        (self.folder / "die.fake").touch()

    def raise_once(self, error):
        """The next request of a running engine raises one of `ERRORS`."""
        (self.folder / f"{error}.fake").touch()

    def release(self):
        (self.folder / "release.fake").touch()


def fake_whisper(folder, **behaviour):
    """It writes down how long each piece is."""
    model = FakeModel(folder, **behaviour)
    (model.folder / "config.json").write_text(json.dumps(WHISPER_CONFIG))
    (model.folder / "generation_config.json").write_text('{"lang_to_id": {"<|en|>": 1, "<|de|>": 2}}')
    return model


class FakeEngine:
    def __init__(self, setup):
        self.setup, self.folder = setup, Path(setup.settings.model)
        self.behaviour = json.loads((self.folder / BEHAVIOUR).read_text())
        self.limits = EngineLimits(
            max_sequences=self.behaviour.get("max_sequences", 16),
            max_model_len=self.behaviour.get("max_model_len", 8192),
            embedding_size=3 if setup.needs.pooling else None,
            tokenizes_itself=self.behaviour.get("tokenizes_itself", True),
        )
        self.load = EngineLoad()
        self.answers = self.in_flight = 0
        self.dead, self.stalled = False, set()

    def _log(self, kind, **event):
        with open(self.folder / f"{kind}.log", "a") as file:
            file.write(json.dumps({"pid": os.getpid(), "time": time.time(), **event}) + "\n")

    async def start(self, trial):
        if hasattr(self, "number"):
            return
        self._log("starts", gpus=self.setup.gpus, executor=self.setup.executor, **_place_on_ray())
        self.number = len((self.folder / "starts.log").read_text().splitlines())
        await asyncio.sleep(
            1e9 if self.behaviour.get("start_hangs") else self.behaviour.get("start_delay", 0)
        )
        if "start_error" in self.behaviour and self.number <= self.behaviour.get("start_failures", 1e9):
            raise RuntimeError(self.behaviour["start_error"])

    async def answer(self, request):
        prompt, behaviour = preview_text(request), self.behaviour

        def triggers(name):
            return name in behaviour and behaviour[name] in prompt

        if len(prompt.split()) > behaviour.get("max_prompt_words", 1e9):
            raise RowError(f"The prompt is too long: {len(prompt.split())} tokens.")
        self.in_flight += 1
        try:
            delay = behaviour["slow_delay"] if triggers("slow_on") else behaviour.get("delay", 0)
            if triggers("stall_on") or (triggers("stall_once_on") and prompt not in self.stalled):
                self.stalled.add(prompt)
                self._log("stalls", prompt=prompt)
                delay = 1e9
            if triggers("hold_on"):
                await self._hold(prompt)
            await asyncio.sleep(delay)
        except asyncio.CancelledError:
            if triggers("hold_on"):
                self._log("cancellations", prompt=prompt)
            raise
        finally:
            self.in_flight -= 1
        if triggers("crash_on"):
            os.kill(os.getpid(), signal.SIGKILL)
        worn_out = self.answers >= behaviour.get("die_after", 1e18)
        self.dead |= triggers("die_on") or (worn_out and (self.number == 1 or "die_always" in behaviour))
        if behaviour.get("log", True):
            self.dead = self.dead or self._is_told("die")
            for name, error in ERRORS.items():
                if self._is_told(name):
                    raise error
        if triggers("die_on"):
            self._log("deaths", prompt=prompt)
        if self.dead:
            raise EngineDiedError(behaviour.get("last_words", CUDA_ERROR))
        self.answers += 1
        if behaviour.get("log", True):
            self._log("answers", prompt=prompt, in_flight=self.in_flight + 1, seed=request.seed)
        return self._completion(request, prompt)

    async def _hold(self, prompt):
        self._log("holds", prompt=prompt)
        while not (self.folder / "release.fake").exists():
            await asyncio.sleep(0.1)

    def tokens_so_far(self, request):
        return 0

    def _is_told(self, order):
        try:
            (self.folder / f"{order}.fake").unlink()
        except FileNotFoundError:
            return False
        return True

    def _completion(self, request, prompt):
        tokens, sampling = len(request.token_ids or prompt.split()), request.sampling
        if request.sound is not None:
            text = self.behaviour.get("answer", f"{len(request.sound) / 16000:.0f} s")
            return Completion(4, [Choice(text, "stop", 2)], scores=[-0.1], heard=Heard("en"))
        if labels := request.options.labels:  # those that the prompt's last line names are likelier
            weights = [1 + 8 * prompt.splitlines()[-1].count(label) for label in labels]
            return Completion(tokens, scores=[weight / sum(weights) for weight in weights])
        if self.setup.needs.pooling == "classify":
            return Completion(tokens, scores=[len(set(prompt.split()) & set((request.query or "").split()))])
        if self.setup.needs.pooling:
            return Completion(tokens, embedding=[float(len(prompt)), 0.5, -1.0])
        text = self.behaviour.get("answer", f"echo: {prompt}")
        if "garble_on" in self.behaviour and self.behaviour["garble_on"] in prompt:
            text += "\ud83d"
        words, limit = text.split(" "), sampling.max_tokens or 10**9
        logprobs = None
        if sampling.logprobs is not None:
            logprob = float(self.behaviour.get("logprob", -0.5))
            logprobs = [[Candidate(7, word, logprob, 1, True)] for word in words[:limit]]
        reason = "length" if len(words) > limit else "stop"
        choice = Choice(" ".join(words[:limit]), reason, len(words[:limit]), logprobs)
        return Completion(tokens, [choice] * sampling.n)

    async def reset(self):
        while self.in_flight:
            await asyncio.sleep(0.01)
        if self.dead or self._is_told("die"):
            raise EngineDiedError("Its process ended.")

    async def close(self):
        pass


def _place_on_ray():
    if "RAY_JOB_ID" not in os.environ and "RAY_RAYLET_PID" not in os.environ:
        return {}
    import ray

    group = ray.util.get_current_placement_group()
    return {
        "node": ray.get_runtime_context().get_node_id(),
        "gpu_ids": ray.get_gpu_ids(),
        "group": group and ray.util.placement_group_table(group),
    }
