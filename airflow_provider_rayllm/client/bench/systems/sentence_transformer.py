"""A bare script: sentence-transformers' ``encode`` on all texts at once, saving nothing."""

import time

from airflow_provider_rayllm.client.bench.legs import Leg, Measurement
from airflow_provider_rayllm.client.bench.systems.peers import read_requests

_DEFAULT_BATCH = 32
_TUNED_BATCH = 1024


def measure(leg: Leg) -> Measurement:
    from sentence_transformers import SentenceTransformer

    texts = [request["messages"][-1]["content"] for request in read_requests(leg.spec)]
    model, is_tuned = SentenceTransformer(leg.spec.model), leg.system.endswith("-tuned")
    if is_tuned and model.device.type == "cuda":
        model.half()

    first_request_at = time.time()
    vectors = model.encode(texts, batch_size=leg.batch_size or (_TUNED_BATCH if is_tuned else _DEFAULT_BATCH))
    last_result_at = time.time()
    token_ids = model.tokenizer(texts, truncation=True, max_length=model.max_seq_length)["input_ids"]
    return Measurement(
        rows=len(vectors),
        prompt_tokens=sum(map(len, token_ids)),
        generated_tokens=0,
        first_request_at=first_request_at,
        last_result_at=last_result_at,
    )
