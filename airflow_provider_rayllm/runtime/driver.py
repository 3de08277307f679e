"""The entry point of the Ray job. Until the cluster is known to fit, it imports only the standard library."""

from __future__ import annotations

import json
import os
import sys

from airflow_provider_rayllm.runtime.compatibility import problems


def main() -> int:
    unfit = problems()
    if unfit:
        summary = {"state": "failed", "output_path": "", "error": "\n".join(unfit)}
        print("RAYLLM_STATUS " + json.dumps({"summary": summary, "retryable": False}))
        return 1
    from airflow_provider_rayllm.runtime.process import run_request_in

    return run_request_in(os.getcwd())


if __name__ == "__main__":
    exit_code = main()
    sys.stdout.flush()
    # A thread that is still scanning a large input would keep a stopped job alive.
    os._exit(exit_code)
