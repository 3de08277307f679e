import json

import pytest

from airflow_provider_rayllm.client.cli.main import main
from tests.support.http_server import serve


def reply(request):
    if request.path == "/v1/models":
        return 200, {"data": [{"id": "served"}]}
    if request.body is None:
        return 404, {}
    kinds = {"ignore_eos": bool, "top_k": int, "min_p": float, "repetition_penalty": float}
    for field, kind in kinds.items():  # a server shows that it knows a field by refusing a wrong value
        if not isinstance(request.body.get(field, kind()), kind):
            return 400, {"error": {"message": f"{field} is not valid"}}
    usage = {"prompt_tokens": 7, "completion_tokens": request.body["max_tokens"]}
    return 200, {"choices": [{"message": {"content": "ba"}, "finish_reason": "length"}], "usage": usage}


@pytest.mark.slow
@pytest.mark.engines
@pytest.mark.extended
def test_the_product_is_measured_on_its_private_ray_with_its_whole_summary(word_tokenizer, tmp_path, capsys):
    with serve(reply) as server:
        work = ["long-tail", "--prompts=40", f"--tokenizer={word_tokenizer}", f"--results={tmp_path}"]
        exit_code = main(["bench", *work, "--model=served", f"--endpoint=http://127.0.0.1:{server.port}/v1"])

    assert exit_code == 0, (tmp_path / "endpoint.log").read_text()
    assert "Every leg did the same work: 280 prompt tokens" in capsys.readouterr().out
    (leg,) = json.loads((tmp_path / "results.json").read_text())["legs"]
    assert leg["rows_per_second"] == pytest.approx(leg["summary"]["rows_per_second"], rel=0.01)
    assert 0 < leg["startup_seconds"] < leg["total_seconds"]
