"""How far a request has got. vLLM's own way to tell, a stream, costs work for every token."""

from vllm.v1.engine.async_llm import AsyncLLM


def generated_tokens(llm: AsyncLLM, name: str) -> dict[str, int]:
    """For each of the request's answers that is still under way."""
    outputs = llm.output_processor
    stats = {part: outputs.request_states[part].stats for part in outputs.external_req_ids.get(name, ())}
    return {part: one.num_generation_tokens for part, one in stats.items() if one}
