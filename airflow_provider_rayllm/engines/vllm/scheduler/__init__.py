"""A scheduler for large batches of structured answers, in vLLM 0.26 with a dense text model on one card."""

from typing import Any

SCHEDULER = f"{__package__}.batch.BatchScheduler"


def install(config: Any, vllm_kwargs: dict[str, Any]) -> None:
    """Name it in a ``VllmConfig``. Whoever chooses a scheduler or the size of a step gets exactly that."""
    import vllm

    is_chosen = {"scheduler_cls", "max_num_batched_tokens", "max_num_scheduled_tokens"} & vllm_kwargs.keys()
    if is_chosen or not vllm.__version__.startswith("0.26."):
        return
    model, steps = config.model_config, config.scheduler_config
    # Experts and image encoders want large steps, and the others count a step's tokens in their own way.
    is_plain = not any(
        (
            model.is_moe,
            model.is_multimodal_model,
            model.is_hybrid,
            model.is_diffusion,
            config.speculative_config,
        )
    )
    if (
        is_plain
        and steps.async_scheduling
        and steps.enable_chunked_prefill
        and config.parallel_config.world_size == 1
    ):
        steps.scheduler_cls = SCHEDULER
