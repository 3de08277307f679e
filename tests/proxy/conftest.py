"""A made-up world for whole jobs: a text such as "bill 17" has the label that it starts with."""

import zlib

import numpy as np
import pytest

from airflow_provider_rayllm.engines.protocol import Completion
from airflow_provider_rayllm.errors import RowError
from airflow_provider_rayllm.tasks.proxy import samples
from tests.support.fake_engine import FakeEngine, FakeModel

LABELS = ["bill", "ship", "spam"]


class World:
    """``noise`` blurs the vectors. ``asked`` and ``embedded`` have the texts that each model got."""

    def __init__(self, job):
        self.job, self.encoder = job, FakeModel(job.folder / "encoder", log=False, max_sequences=512)
        job.model.configure(log=False, max_sequences=128)
        self.asked, self.embedded, self.noise, self.fails_on = [], [], 0.4, None

    def settings(self, agreement=0.95, **more):
        proxy = agreement and {"model": self.encoder.path, "agreement": agreement}
        return {"task": "classify", "labels": LABELS, "template": "Topic?\n{input}", "proxy": proxy, **more}

    def rows(self, count, first=0):
        """Sorted by their labels."""
        return [{"question": f"{LABELS[at * 3 // count]} {first + at}"} for at in range(count)]

    def completion(self, request, prompt):
        text = prompt.splitlines()[-1]
        own = [float(label in text) for label in LABELS]
        if not request.options.labels:
            self.embedded.append(prompt)
            noise = np.random.default_rng(zlib.crc32(text.encode())).normal(0, self.noise, 6)
            return Completion(1, embedding=np.array([*own, 1, 1, 1]) + noise)
        if self.fails_on and text.endswith(self.fails_on):
            raise RowError("The prompt is too long.")
        self.asked.append(text)
        return Completion(5, scores=own)

    def run(self, agreement=0.95, **more):
        self.asked.clear()
        self.embedded.clear()
        return self.job.succeed(**self.settings(agreement, **more))


@pytest.fixture
def small_samples(monkeypatch):
    """300 rows to train and 400 to check, so that 1,500 are enough to gain."""
    monkeypatch.setattr(samples, "_FEWEST_TO_TRAIN", 300)
    monkeypatch.setattr(samples, "_FEWEST_TO_CHECK", 400)


@pytest.fixture
def world(job, monkeypatch):
    world, echo = World(job), FakeEngine._completion

    def completion(engine, request, prompt):
        is_ours = request.options.labels or engine.setup.needs.pooling
        return world.completion(request, prompt) if is_ours else echo(engine, request, prompt)

    monkeypatch.setattr(FakeEngine, "_completion", completion)
    return world
