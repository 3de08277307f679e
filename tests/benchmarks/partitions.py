"""Many small partitions on a store in memory whose every call is slow. These are figures, not tests.

python -m tests.benchmarks.partitions [PARTITIONS [SECONDS_A_CALL]]
"""

import statistics
import sys
import tempfile
import time
from collections import Counter

from tests.support.fake_engine import FakeModel
from tests.support.injection import inject
from tests.support.jobs import run_job
from tests.support.memory_store import Intercepted, MemoryStore, registered, write_partitions


class TimedStore(MemoryStore):
    def __init__(self):
        super().__init__()
        self.last_shard, self.delays = {}, []

    def write(self, path, data, expect=None):
        version = super().write(path, data, expect)
        if path.endswith(".done"):
            self.last_shard[path.partition("/_rayllm/")[0]] = time.monotonic()
        elif path.endswith("/_SUCCESS"):
            self.delays.append(time.monotonic() - self.last_shard[path.removesuffix("/_SUCCESS")])
        return version


def measure(partitions=1000, latency=0.02):
    inject()
    files = TimedStore()
    paths = write_partitions(files, "mem://bucket", partitions, rows=10)
    store = Intercepted(files, lambda _: time.sleep(latency))
    with tempfile.TemporaryDirectory() as folder, registered(store):
        model = FakeModel(folder, log=False, max_sequences=256)
        wall, cpu = time.monotonic(), time.process_time()
        summary = run_job(model=model.path, input_column="question", **paths)
        wall, cpu = time.monotonic() - wall, time.process_time() - cpu
    assert summary.state == "succeeded", summary.error
    kinds = Counter(name for name, _ in store.log).most_common()
    print(f"{partitions} partitions at {latency * 1000:g} ms a call: {wall:.1f} s, with {cpu:.1f} s of CPU")
    print(f"calls for each partition: {store.calls / partitions:.1f}")
    print("  " + ", ".join(f"{name} {count / partitions:.1f}" for name, count in kinds))
    print(f"seconds_by_phase: {summary.seconds_by_phase}")
    median, longest = statistics.median(files.delays), max(files.delays)
    print(f"from the last shard to _SUCCESS: median {median:.2f} s, longest {longest:.2f} s")


if __name__ == "__main__":
    measure(*(kind(text) for kind, text in zip((int, float), sys.argv[1:], strict=False)))
