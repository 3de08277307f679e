"""How fast planning cuts documents for chunk, beside the model's tokenizer alone on one core.

python -m tests.benchmarks.cutting --documents 10000 [--model M] [--texts FOLDER_OF_TEXT_FILES]
"""

import argparse
import resource
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path


def cpu_seconds():
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return [one.ru_utime + one.ru_stime for one in usages]


def main():
    # Here, since each process that cuts imports this module again.
    import pyarrow as pa
    import pyarrow.parquet as pq

    from airflow_provider_rayllm.io.storage.router import Storage
    from airflow_provider_rayllm.planner.pieces.cutter import Cutter
    from airflow_provider_rayllm.planner.planner import Planner
    from airflow_provider_rayllm.planner.preflight import check_run
    from airflow_provider_rayllm.planner.wanted import Wanted
    from airflow_provider_rayllm.spec.access import Access
    from airflow_provider_rayllm.spec.job import JobSpec
    from tests.support.pieces import prose, tokenizer_of

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--documents", type=int, default=10_000)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--task", default="embed")
    parser.add_argument("--texts", type=Path)
    options = parser.parse_args()
    files = sorted(one for one in options.texts.rglob("*") if one.is_file()) if options.texts else []
    kinds = [one.read_text(errors="replace") for one in files] or [prose(seed, 40) for seed in range(200)]
    texts = list(islice(cycle(kinds), options.documents))
    megabytes = sum(map(len, texts)) / 1e6

    def timed(name, work):
        began, before = time.monotonic(), cpu_seconds()
        result = work()
        own, children = (now - then for now, then in zip(cpu_seconds(), before, strict=True))
        print(
            f"{name}: {time.monotonic() - began:.1f} s; CPU {own:.1f} s here, {children:.1f} s in processes"
        )
        return result

    with tempfile.TemporaryDirectory() as folder:
        pq.write_table(pa.table({"text": texts}), source := f"{folder}/in.parquet")
        paths = {"input_path": source, "output_path": f"{folder}/out", "input_column": "text"}
        asked = {"model": options.model, "task": options.task, "chunk": {"tokens": 240, "overlap": 40}}
        job = JobSpec.parse(paths | asked).as_job()
        checked = check_run(storage := Storage(), job, Access())
        cutter = Cutter(job, lambda: checked.models)
        timed("Loading the tokenizer", lambda: cutter.prepare().result())
        planner = Planner(storage, job, Wanted.of(job, checked.models), {}, cutter=cutter)
        (work,) = timed(f"Planning {megabytes:.0f} MB", lambda: planner.plan(checked.partitions))
        print(f"{work.plan.rows:,} pieces, in a plan of {len(work.plan.sealed()):,} bytes")
    count = tokenizer_of(options.model).count_tokens
    timed("The tokenizer alone, on a twentieth", lambda: sum(map(count, texts[::20])))


if __name__ == "__main__":
    main()
