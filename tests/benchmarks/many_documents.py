"""What many small documents cost a first run and each rerun, on the fake engine and without Ray.

python -m tests.benchmarks.many_documents [--documents 100000]
"""

import argparse
import logging
import os
import resource
import sys
import tempfile
import time
from pathlib import Path

from tests.support.documents import write_files
from tests.support.injection import inject
from tests.support.small_job import SmallJob


def measure(job, name):
    began, cpu = time.time(), sum(os.times()[:4])
    summary = job.succeed(input_column="text", input_options={"format": "documents"}, missing_input="drop")
    print(
        f"{name}: {time.time() - began:.1f} s, {sum(os.times()[:4]) - cpu:.1f} s of CPU, "
        f"{summary.rows_generated:,} rows paid for, {len(list(job.output.glob('part-*')))} output files, "
        f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10} MiB at most",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--documents", type=int, default=100_000)
    count = parser.parse_args().documents
    inject()
    (log := logging.getLogger("airflow_provider_rayllm.planner.documents.bundling")).setLevel(logging.INFO)
    log.addHandler(logging.StreamHandler(sys.stdout))
    with tempfile.TemporaryDirectory() as folder:
        job, names = SmallJob(Path(folder)), [f"{at // 1000}/{at}.md" for at in range(count)]
        write_files(job.input, {name: f"# Note {name}\n\nA few words." for name in names})
        measure(job, "first run")
        measure(job, "nothing changed")
        write_files(job.input, {name: f"Edited {name}" for name in (names[0], names[-1])})
        (job.input / names[count // 2]).unlink()
        measure(job, "two edited, one deleted")


if __name__ == "__main__":
    main()
