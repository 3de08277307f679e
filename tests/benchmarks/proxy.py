"""What `proxy` gains on a GPU. The models must be in the Hugging Face cache, and nothing else is fetched.

    python -m tests.benchmarks.proxy real banking77.csv.gz
    python -m tests.benchmarks.proxy speed --sent 0.15

`real` gives the share of calls avoided with real weights. It then asks the model for the proxy's rows too,
which gives the true agreement. `speed` times the 8B shape beside the plain job. Its weights are random and
cannot be imitated, so the driver is patched to send `--sent` of the rows outside the samples to the model.
With `--rehearse`, the tests' fake engine stands in for both models.
"""

import argparse
import os
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow.csv
import pyarrow.parquet as pq

ROOT = Path(__file__).parents[2]
PROXY = {"model": "sentence-transformers/all-MiniLM-L6-v2", "agreement": 0.95}
AT_EVERY_START = """
import sys
if {rehearses}:
    import tests.support.injected.sitecustomize
if {sent} is not None and any(word.endswith("runtime.driver") for word in sys.orig_argv):
    from tests.benchmarks.proxy import hold_the_share
    hold_the_share({sent})
"""


def hold_the_share(sent):
    """Samples, training and scoring take their usual time. Only the labels and the threshold are made up."""
    from airflow_provider_rayllm.runtime.proxy import cohort
    from airflow_provider_rayllm.tasks.proxy.classifier import Classifier
    from airflow_provider_rayllm.tasks.proxy.rule import Calibrated, Rule

    def calibrate(training, check, label_count, agreement, earlier):
        labels = np.arange(len(training.keys)) % label_count
        classifier = Classifier.fit(training.vectors, labels, label_count)[0]
        classifier = replace(classifier, least_likeness=np.asarray(-1.0))
        guesses = classifier.guess(check.vectors)
        threshold = np.asarray(np.quantile(guesses.confidence, sent))
        rule = Rule(classifier, classifier.vetoes, threshold, np.union1d(training.keys, check.keys))
        return Calibrated(rule, rule.takes(guesses), guesses.labels == check.labels, classifier.counts)

    cohort.calibrate = calibrate


def run(ray, settings):
    from airflow_provider_rayllm.client.cluster.run import run_job
    from airflow_provider_rayllm.spec.job import JobSpec
    from airflow_provider_rayllm.spec.request import JobRequest

    # The cluster has a new home folder each time, and that path is in the key of vLLM's compile cache.
    spec = JobSpec.parse(settings | {"runtime_env": {"env_vars": {"HOME": os.environ["HOME"]}}})
    began = time.monotonic()
    done = run_job(JobRequest(run=spec), None, ray.cluster, on_line=lambda line: print(line, file=sys.stderr))
    if (done := done.summary).state != "succeeded":
        sys.exit(f"== failed: {done.error}")
    print(
        f"== {'proxy' if spec.proxy else 'plain'}: {done.rows_done} rows, {done.rows_by_proxy} by the proxy, "
        f"{done.rows_failed} errors, {done.rows_per_second} rows/s, {time.monotonic() - began:.0f} s in all, "
        f"{done.seconds_by_phase} {done.warnings}",
        flush=True,
    )
    return done


def real(ray, options, scratch, changes):
    data = pyarrow.csv.read_csv(options.data, parse_options=pyarrow.csv.ParseOptions(newlines_in_values=True))
    labels, outputs = (
        sorted(set(data["label"].to_pylist())),
        [str(scratch / one) for one in ("proxy", "plain")],
    )
    settings = {
        "model": options.model,
        "input_path": os.path.abspath(options.data),
        "input_column": "text",
        "limit": options.rows,
        "task": "classify",
        "labels": labels,
        "system_prompt": "Name the intent of a bank's customer. The intents are:\n" + "\n".join(labels),
        "template": "Message: {input}\nAnswer with one of the intents, and nothing else.",
        "max_failed_rows": 1.0,
    } | changes
    done = run(ray, settings | {"output_path": outputs[0], "proxy": PROXY})
    run(ray, settings | {"output_path": outputs[1], "reuse_from": outputs[0]})
    ours, own = (pq.read_table(one).to_pylist() for one in outputs)
    pairs = [(one, other) for one, other in zip(ours, own, strict=True) if not one["response_error"]]
    agreement = np.mean([one["response"] == other["response"] for one, other in pairs])
    measured = done.proxy["response"].agreement if done.proxy else None
    accuracy = np.mean([row["response"] == row["label"] for row in own])
    print(
        f"== avoided {done.rows_by_proxy / done.rows_done:.1%} of the calls, and agreed on {agreement:.1%} "
        f"(measured: {measured}). The model's accuracy is {accuracy:.1%}."
    )


def speed(ray, options, scratch, changes):
    from airflow_provider_rayllm.client.bench.plan import BenchOptions, make_plan
    from airflow_provider_rayllm.io.storage.router import Storage

    def settings(name, rows):
        (folder := scratch / name).mkdir()
        (leg,) = make_plan(
            BenchOptions(options.workload, prompts=rows, legs=["rayllm"]), folder, Storage()
        ).legs
        return leg.spec.model_dump(mode="json", exclude_none=True) | changes

    plain = run(ray, settings("plain", options.plain_rows))
    ours = run(ray, settings("proxy", options.rows) | {"proxy": PROXY})
    plain_seconds = plain.total_seconds + (options.rows - options.plain_rows) / plain.rows_per_second
    print(
        f"== {options.sent:.0%} held, so {1 - ours.rows_by_proxy / ours.rows_done:.1%} sent with the "
        f"samples: {ours.rows_per_second / plain.rows_per_second:.2f} x the plain rate, and "
        f"{plain_seconds / ours.total_seconds:.2f} x with planning and starts, for a plain job scaled up "
        f"from {options.plain_rows} rows."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rehearse", action="store_true")
    parts = parser.add_subparsers(required=True)
    (one := parts.add_parser("real")).set_defaults(measure=real, sent=None)
    one.add_argument("data")
    one.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    one.add_argument("--rows", type=int)
    (one := parts.add_parser("speed")).set_defaults(measure=speed)
    one.add_argument("--sent", type=float, required=True)
    one.add_argument("--workload", default="classify-77")
    one.add_argument("--rows", type=int, default=200_000)
    one.add_argument("--plain-rows", type=int, default=20_000)
    options = parser.parse_args()

    from airflow_provider_rayllm.client.cluster.embedded import embedded_ray
    from tests.support.fake_engine import FakeModel

    with tempfile.TemporaryDirectory() as folder:
        (start := (scratch := Path(folder)) / "start").mkdir()
        (start / "sitecustomize.py").write_text(
            AT_EVERY_START.format(rehearses=options.rehearse, sent=options.sent)
        )
        os.environ["PYTHONPATH"] = os.pathsep.join(
            filter(None, [str(start), str(ROOT), os.getenv("PYTHONPATH")])
        )
        fake = {"model": FakeModel(scratch / "fake", log=False, max_sequences=256).path, "vllm_kwargs": {}}
        PROXY["model"] = fake["model"] if options.rehearse else PROXY["model"]
        with embedded_ray() as ray:
            options.measure(ray, options, scratch, fake if options.rehearse else {})


if __name__ == "__main__":
    main()
