"""Shards that are calibrated together: their samples, and what is learnt from them. It runs on a thread."""

import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from typing import TypeVar

import numpy as np

from airflow_provider_rayllm.checkpoint.calibrations import Calibration
from airflow_provider_rayllm.checkpoint.documents import ProxyCheck
from airflow_provider_rayllm.checkpoint.envelope import digest
from airflow_provider_rayllm.errors import InputError
from airflow_provider_rayllm.io.storage.router import map_calls
from airflow_provider_rayllm.planner.file_shard import FileShard, a_few_at_a_time
from airflow_provider_rayllm.runtime.proxy.earlier import earlier_training
from airflow_provider_rayllm.runtime.proxy.rows import ProxyRows
from airflow_provider_rayllm.spec.sink import SinkSettings
from airflow_provider_rayllm.tasks.proxy.classifier import NO_LABEL, Classifier
from airflow_provider_rayllm.tasks.proxy.rule import FEWEST_TO_PROTECT, Calibrated, Labelled, Rule, calibrate
from airflow_provider_rayllm.tasks.proxy.samples import Samples

log = logging.getLogger(__name__)

Result = TypeVar("Result")
_ENOUGH_OF_A_TRAINING = 0.8


class Cohort:
    def __init__(self, rows: ProxyRows, shards: Sequence[FileShard]) -> None:
        self._rows, self._shards, step = rows, shards, rows.steps[rows.number]
        assert step.proxy
        self._name, self._labels, self._agreement = (
            step.output_column,
            step.labels or [],
            step.proxy.agreement,
        )
        self._index = {shard.key: at for at, shard in enumerate(shards)}
        self._earlier: Classifier | None = None

    def draw(self, sink: SinkSettings, partition: str) -> bool:
        """Whether enough rows lie outside the samples to gain from. ``partition`` names the first shard's."""
        samples = Samples(self._agreement)

        def read(shard: FileShard) -> list[np.ndarray]:
            with suppress(InputError):  # which is for its worker to report
                return [self._rows.candidates(shard, self._index[shard.key])]
            return []

        for batch in a_few_at_a_time(self._shards):
            for found in (one for some in map_calls(read, batch) for one in some):
                samples.add(found)
        training, enough = samples.to_train, _ENOUGH_OF_A_TRAINING * len(samples.to_train)
        if sink.checkpoint_config.resume_from_checkpoint and np.count_nonzero(~training["is_open"]) < enough:
            self._take_an_earlier_training(partition, sink.reuse_paths, enough)
        self._sampled = np.concatenate([training[:0] if self._earlier else training, samples.to_check])
        self._is_checked = np.arange(len(self._sampled)) >= len(self._sampled) - len(samples.to_check)
        self._population, gain = samples.rows, samples.rows_to_gain(self._sampled)
        gains = samples.rows >= 2 * len(self._sampled) and gain > len(samples.to_check) / 2
        if not gains and samples.open_rows:
            self._warn(
                f"the job is too small to gain, so the model answers its {samples.open_rows:,} new row(s)."
            )
        return gains

    def _take_an_earlier_training(
        self, partition: str, reuse_from: Sequence[str], fewest_rows: float
    ) -> None:
        rows, layout = self._rows, self._shards[0].layout
        found = earlier_training(rows.storage, partition, layout, reuse_from, rows.made_with)
        classifier = Rule.from_bytes(found.rule).classifier if found and found.rule else None
        if found and classifier and classifier.counts.sum() >= fewest_rows:
            self._earlier, self._first_share = classifier, found.first_share

    def read_the_vectors(self) -> bool:
        """Whether any sampled row has one. It goes through all vectors, so no engine should wait for it."""
        found = [(places, own) for places, own in self._each(self._rows.vectors_of) if own is not None]
        self._vectors = np.zeros((len(self._sampled), found[0][1].shape[1] if found else 0), np.float32)
        for places, own in found:
            self._vectors[places] = own
        if not found:
            self._warn("its model cannot embed these rows as text, so the job's model answers them all.")
        return bool(found)

    def rows_to_ask(self) -> dict[int, tuple[int, ...]]:
        """By the index of their shard."""
        found: dict[int, set[int]] = {}
        for shard, row in self._sampled[self._sampled["is_open"]][["shard", "row"]].tolist():
            found.setdefault(shard, set()).add(row)
        return {shard: tuple(sorted(found[shard])) for shard in sorted(found)}

    def calibrate(self, left: Collection[int], marks: list[str]) -> Calibration:
        """For the shards that have not failed meanwhile. Their part of a uniform sample is uniform too."""
        stays = np.isin(self._sampled["shard"], list(left))
        self._sampled, vectors, is_checked = (
            self._sampled[stays],
            self._vectors[stays],
            self._is_checked[stays],
        )
        keys, labels = self._sampled["key"], np.empty(len(self._sampled), np.int64)
        for places, own in self._each(self._rows.labels_of):
            labels[places] = own
        training, check = (Labelled(keys[at], vectors[at], labels[at]) for at in (~is_checked, is_checked))
        found = calibrate(training, check, len(self._labels), self._agreement, self._earlier)
        measured = self._measured(found, check.labels)
        self._tell(found, measured.share)
        return Calibration(
            id=digest(self._name, self._rows.made_with, sorted(marks)),
            made_with=self._rows.made_with,
            shards=marks,
            check=measured,
            rule=found.rule.to_bytes() if found.rule else None,
            first_share=self._first_share if self._earlier else measured.share,
        )

    def _each(self, read: Callable[[FileShard, np.ndarray], Result]) -> Iterator[tuple[np.ndarray, Result]]:
        """For each shard with sampled rows: their places in the samples, and what ``read`` makes of them."""

        def with_places(shard: FileShard) -> tuple[np.ndarray, Result]:
            places = np.flatnonzero(self._sampled["shard"] == self._index[shard.key])
            return places, read(shard, self._sampled["row"][places])

        for batch in a_few_at_a_time(self._shards[at] for at in np.unique(self._sampled["shard"])):
            yield from map_calls(with_places, batch)

    def _measured(self, found: Calibrated, labels: np.ndarray) -> ProxyCheck:
        has_a_label = labels != NO_LABEL
        return ProxyCheck(
            column=self._name,
            rows=self._population,
            share=float(found.is_taken.sum() / max(len(labels), 1)),
            checked=Counter(self._labels[at] for at in labels[has_a_label]),
            agreed=Counter(self._labels[at] for at in labels[has_a_label & found.agrees]),
            unanswerable=int(np.count_nonzero(~has_a_label & found.is_taken)),
        )

    def _tell(self, found: Calibrated, share: float) -> None:
        if not found.rule:
            how = " with an earlier run's training" if self._earlier else ""
            return self._warn(
                f"it cannot imitate the model on these rows{how}, so the model answers them all."
            )
        training = "an earlier run" if self._earlier else "this run"
        log.info("The proxy of %s, trained in %s, answers about %.0f%%.", self._name, training, 100 * share)
        counts = np.maximum(found.counts, found.rule.classifier.counts)
        if scarce := [repr(self._labels[at]) for at in np.flatnonzero(counts < FEWEST_TO_PROTECT)]:
            self._warn(
                f"{len(scarce)} label(s) have under {FEWEST_TO_PROTECT} rows in its samples, so it may miss "
                f"them: {', '.join(scarce):.300}. If you must find those, remove proxy."
            )

    def _warn(self, text: str) -> None:
        log.warning("The proxy of %s: %s", self._name, text)
