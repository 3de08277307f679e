"""Transcribes one long recording on real vLLM, and gives the time and the peak memory.

python -m tests.benchmarks.long_recording [MINUTES]
"""

import itertools
import re
import resource
import sys
import tempfile
import threading
import time
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import psutil

from tests.support.engines import ON_A_GPU, SPEECH_MODEL
from tests.support.jobs import read_output, run_job, write_jsonl
from tests.support.sound import RATE, speech

# Each call with a word that only it has.
CALLS = {"refund.opus": "charged", "parcel.opus": "package", "password.opus": "password"}


def record(path, minutes):
    """48 kHz in stereo, with pauses of any length so that no two pieces are equal. Returns the calls said."""
    random, sounds, said, at = np.random.default_rng(0), {name: speech(name) for name in CALLS}, 0, 0
    with av.open(str(path), "w") as file:
        stream = file.add_stream("pcm_s16le", 48_000, layout="stereo")
        for sound in itertools.cycle(sounds.values()):
            if at >= minutes * 60 * RATE:
                return said
            pause = random.normal(scale=0.002, size=random.integers(RATE // 2, 2 * RATE)).astype(np.float32)
            frame = av.AudioFrame.from_ndarray(np.concatenate([sound, pause])[None], "flt", "mono")
            frame.rate, frame.pts, frame.time_base = RATE, at, Fraction(1, RATE)
            file.mux(stream.encode(frame))
            said, at = said + 1, at + frame.samples


def watch_memory(peaks):
    worker = psutil.Process()
    while True:
        try:
            engine = sum(child.memory_full_info().pss for child in worker.children(recursive=True))
        except psutil.Error:
            continue
        peaks["engine"] = max(peaks["engine"], engine)
        time.sleep(2)


def main(minutes):
    with tempfile.TemporaryDirectory() as temporary:
        folder, peaks = Path(temporary), {"engine": 0}
        rows = write_jsonl(folder / "in" / "rows.jsonl", [{"call": "long.wav"}])
        said = record(file := folder / "in" / "long.wav", minutes)
        threading.Thread(target=watch_memory, args=(peaks,), daemon=True).start()
        started = time.monotonic()
        summary = run_job(
            model=SPEECH_MODEL,
            task="transcribe",
            input_path=rows,
            input_column="call",
            output_path=str(folder / "out"),
            gpus_per_worker=int(ON_A_GPU),
        )
        assert summary.state == "succeeded", summary.error
        (row,) = read_output(folder / "out")
        heard = len(re.findall("|".join(CALLS.values()), row["response"], re.I))
        print(
            f"{minutes:g} minutes in {file.stat().st_size / 1e6:.0f} MB: {heard} of {said} calls were heard"
        )
    print(f"{time.monotonic() - started:.0f} s, with the engine's start")
    worker = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"Peak memory: {worker:.2f} GiB for the worker, and {peaks['engine'] / 2**30:.2f} for vLLM's core")


if __name__ == "__main__":
    main(float(sys.argv[1]) if len(sys.argv) > 1 else 60)
