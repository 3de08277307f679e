"""Runs dags/rayllm_demo.py in Airflow, on a private Ray with vLLM, and prints what came of it."""

import json
import os
import shutil
import subprocess
import sys
import textwrap
import time
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parent.parent
HOME = Path(os.environ.get("RAYLLM_DEMO_HOME", REPOSITORY / ".demo")).resolve()
REPLIES = HOME / "replies"


def set_up_airflow() -> None:
    # The demo must not reach the database or the buckets of an Airflow that this shell is set up for.
    for name in [name for name in os.environ if name.startswith(("AIRFLOW_", "RAYLLM_"))]:
        if name != "RAYLLM_MODEL":
            del os.environ[name]
    os.environ.update(
        AIRFLOW_HOME=str(HOME),
        AIRFLOW__CORE__DAGS_FOLDER=str(REPOSITORY / "dags"),
        AIRFLOW__CORE__LOAD_EXAMPLES="false",
        AIRFLOW__LOGGING__LOGGING_LEVEL="WARNING",
        AIRFLOW__LOGGING__NAMESPACE_LEVELS="airflow.task.operators=INFO",
        AIRFLOW__LOGGING__LOG_FORMAT="%(message)s",
        AIRFLOW__WORKERS__EXECUTION_API_TIMEOUT="60",
    )
    print(f"Setting up Airflow in {HOME}", flush=True)
    command = [sys.executable, "-m", "airflow", "db", "migrate"]
    migration = subprocess.run(command, capture_output=True, text=True)
    if migration.returncode:
        sys.exit(f"Airflow's database could not be set up:\n{migration.stdout}{migration.stderr}")


def run_the_dag() -> dict:
    """Returns the task's XCom."""
    sys.path.insert(0, str(REPOSITORY / "dags"))
    from rayllm_demo import dag

    run = dag.test()
    if run.state != "success":
        sys.exit("The DAG run failed. The lines above say why.")
    return run.get_task_instance("answer").xcom_pull(task_ids="answer")


def print_some_answers() -> None:
    import pyarrow.parquet as pq

    for folder in sorted(REPLIES.glob("dt=*")):
        print(f"\n{folder.name}")
        for row in pq.read_table(folder).to_pylist()[:2]:
            for label, text in (("Q", row["question"]), ("A", row["reply"])):
                print(textwrap.fill(text, 100, initial_indent=f"  {label}: ", subsequent_indent="     "))


def main() -> None:
    started_at = time.monotonic()
    shutil.rmtree(REPLIES, ignore_errors=True)  # or the task would find its work already done
    set_up_airflow()
    summary = run_the_dag()
    print_some_answers()
    print(f"\nThe task's XCom:\n{json.dumps(summary, indent=2)}")
    print(f"\nDone in {time.monotonic() - started_at:.0f} s. Try: .venv/bin/rayllm status {REPLIES}")


if __name__ == "__main__":
    main()
