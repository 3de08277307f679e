"""vLLM's CPU worker, with two faults of its V1 model runner mended. Both concern seeded requests."""

from typing import Any

from vllm.v1.worker.cpu_worker import CPUWorker


class SeededCPUWorker(CPUWorker):
    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        # The CPU's own path ignores every seed unless all requests of the step have one.
        if sampler := getattr(getattr(self.model_runner, "sampler", None), "topk_topp_sampler", None):
            sampler.forward = sampler.forward_native

    def sample_tokens(self, *args: Any, **kwargs: Any) -> Any:
        # While a prompt is read in chunks, vLLM samples a token, drops it and rewinds the request's
        # generator. A CPU generator cannot be rewound, which kills the engine, so here it is not used.
        runner = vars(self.model_runner)
        if "discard_request_mask" not in runner:
            return super().sample_tokens(*args, **kwargs)
        generators, is_dropped = runner["input_batch"].generators, runner["discard_request_mask"].np
        aside = {row: generators.pop(row) for row in list(generators) if is_dropped[row]}
        try:
            return super().sample_tokens(*args, **kwargs)
        finally:
            generators.update(aside)
