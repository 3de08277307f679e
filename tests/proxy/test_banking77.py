"""The proxy with a real embedding model, before a server that answers with Banking77's own labels."""

import json

import pyarrow.csv
import pytest

from tests.support.http_server import serve
from tests.support.jobs import read_output, run_job


@pytest.mark.slow
@pytest.mark.extended
@pytest.mark.timeout(1800)
def test_the_proxy_avoids_55_percent_of_the_calls_samples_included(shared_data, tmp_path):
    path = shared_data / "banking77" / "banking77.csv.gz"
    data = pyarrow.csv.read_csv(path, parse_options=pyarrow.csv.ParseOptions(newlines_in_values=True))
    label_of = {row["text"].strip(): row["label"] for row in data.to_pylist()}
    labels = sorted(set(label_of.values()))

    def reply(request):
        text = request.body["messages"][-1]["content"].strip() if request.body else ""
        content = json.dumps({"label": label_of.get(text, labels[0])})
        choice = {"message": {"content": content}, "finish_reason": "stop"}
        return 200, {"choices": [choice], "usage": {"prompt_tokens": 10, "completion_tokens": 2}, "data": []}

    with serve(reply) as server:
        summary = run_job(
            model="hosted",
            endpoint=f"http://127.0.0.1:{server.port}/v1",
            input_path=str(path),
            output_path=str(tmp_path / "out"),
            input_column="text",
            task="classify",
            labels=labels,
            system_prompt="Name the customer's intent.",
            proxy={"model": "sentence-transformers/all-MiniLM-L6-v2", "agreement": 0.95},
        )
    assert summary.state == "succeeded", summary.error
    rows = read_output(tmp_path / "out")
    avoided = 1 - len(server.requests) / len(rows)
    agreement = sum(row["response"] == label_of[row["text"].strip()] for row in rows) / len(rows)
    measured = summary.proxy["response"].agreement
    print(f"avoided {avoided:.1%}, agreed on {agreement:.1%}, measured {measured:.1%}", summary.warnings)
    sampled = len(rows) // 5 + 800  # a fifth of the check is in the training
    print(
        f"of the rows outside the samples, {1 - summary.rows_by_proxy / (len(rows) - sampled):.1%} were sent"
    )
    assert avoided >= 0.55
    assert agreement >= 0.95
