import json

import pytest

from airflow_provider_rayllm.client.cli.main import main


@pytest.mark.slow
def test_the_product_and_its_peers_do_the_same_work(tmp_path, capsys):
    work = ["long-tail", "--shape=tiny", "--prompts=70", "--max-tokens=20"]
    legs = ["--leg=rayllm", "--leg=vllm", "--leg=ray-data"]
    exit_code = main(["bench", *work, *legs, "--json", f"--results={tmp_path}"])

    results = json.loads(capsys.readouterr().out)
    assert (exit_code, results["problems"]) == (0, [])
    for leg in results["legs"]:
        assert 0 < leg["startup_seconds"] + leg["rows"] / leg["rows_per_second"] < leg["total_seconds"] + 0.2
