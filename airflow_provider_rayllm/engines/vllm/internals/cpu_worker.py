"""vLLM's CPU worker, with three faults of its V1 model runner mended."""

from typing import Any

from vllm.distributed import get_pp_group
from vllm.v1.worker.cpu_worker import CPUWorker


class MendedCPUWorker(CPUWorker):
    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        # The CPU's own path ignores every seed unless all requests of the step have one.
        if sampler := getattr(getattr(self.model_runner, "sampler", None), "topk_topp_sampler", None):
            sampler.forward = sampler.forward_native
        # Only a dummy run makes a later pipeline stage's buffers, and eager mode has none in vLLM 0.32.
        runner = vars(self.model_runner)
        if "discard_request_mask" in runner and not get_pp_group().is_first_rank:
            runner["intermediate_tensors"] = self.model_runner.model.make_empty_intermediate_tensors(
                batch_size=runner["max_num_tokens"], dtype=self.model_config.dtype, device=runner["device"]
            )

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
