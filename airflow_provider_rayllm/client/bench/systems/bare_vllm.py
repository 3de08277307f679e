"""A bare script: vLLM's ``LLM.chat`` or ``LLM.embed`` on all prompts at once, saving nothing."""

import time
from typing import Any

from airflow_provider_rayllm.client.bench.legs import Leg, Measurement
from airflow_provider_rayllm.client.bench.systems.peers import engine_arguments, read_requests

# Kept, so that the engine is killed with the leg as the others' are, and its slow shutdown is not timed.
_ENGINES: list[object] = []


def measure(leg: Leg) -> Measurement:
    arguments = engine_arguments(leg.spec)
    from vllm import LLM

    _ENGINES.append(LLM(model=leg.spec.model, **arguments))
    return measure_on(_ENGINES[-1], leg)


def measure_on(llm: Any, leg: Leg) -> Measurement:
    requests = read_requests(leg.spec)
    if leg.system != "vllm":
        requests.sort(key=lambda request: [message["content"] for message in request["messages"]])
    if leg.system == "vllm-tuned":  # so that no long answer starts late
        requests.sort(key=lambda request: -(request["sampling_params"]["max_tokens"] or 0))
    conversations = [request["messages"] for request in requests]
    if leg.spec.task == "embed":
        first_request_at = time.time()
        outputs = llm.embed([messages[-1]["content"] for messages in conversations], use_tqdm=False)
        answers = []
    else:
        all_labels = {request["labels"] for request in requests if "labels" in request}
        for_labels = {
            labels: _label_sampling(leg, list(labels), llm.get_tokenizer()) for labels in all_labels
        }
        fields = [for_labels.get(request.get("labels")) or request["sampling_params"] for request in requests]
        sampling = list(map(_sampling, fields))
        # This product's clock starts after its warm-up request too.
        warm_up = _sampling(fields[0] | {"max_tokens": 1})
        llm.chat([{"role": "user", "content": "Hello"}], warm_up, use_tqdm=False)
        first_request_at = time.time()
        outputs = answers = llm.chat(conversations, sampling, use_tqdm=False)
    last_result_at = time.time()
    return Measurement(
        rows=len(outputs) // len(leg.spec.steps),
        prompt_tokens=sum(len(output.prompt_token_ids) for output in outputs),
        generated_tokens=sum(len(output.outputs[0].token_ids) for output in answers),
        cached_tokens=sum(output.num_cached_tokens or 0 for output in outputs),
        first_request_at=first_request_at,
        last_result_at=last_result_at,
    )


def _label_sampling(leg: Leg, labels: list[str], tokenizer: Any) -> dict[str, Any]:
    """A grammar of the labels is the usual way. A tuned script asks for one token, if that will do."""
    first_tokens = [tokenizer.encode(label, add_special_tokens=False)[0] for label in labels]
    if leg.system != "vllm-tuned" or len(set(first_tokens)) < len(labels):
        return {"temperature": 0, "max_tokens": 32, "structured_outputs": {"choice": labels}}
    return {"temperature": 0, "max_tokens": 1, "allowed_token_ids": first_tokens}


def _sampling(fields: dict[str, Any]) -> Any:
    from vllm.sampling_params import SamplingParams, StructuredOutputsParams

    if structured := fields.get("structured_outputs"):
        named = {"json" if name == "json_schema" else name: value for name, value in structured.items()}
        fields = fields | {"structured_outputs": StructuredOutputsParams(**named)}
    return SamplingParams(**fields)
