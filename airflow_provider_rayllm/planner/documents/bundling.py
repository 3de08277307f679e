"""Puts bundles in the place of a partition's documents, before anything else is planned.

A stored bundle whose documents are all as they were stays. The others are packed anew on the cluster, which
parses only what no bundle has yet.
"""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Protocol, TypeVar

from airflow_provider_rayllm.engines.cores import usable_cores
from airflow_provider_rayllm.io.sources.contract import InputFile, InputPartition
from airflow_provider_rayllm.io.sources.documents.bundle import Member, prefix_for
from airflow_provider_rayllm.io.sources.documents.kinds import extension_of
from airflow_provider_rayllm.io.sources.documents.packing import BUNDLE_BYTES, Batch, Item, pack
from airflow_provider_rayllm.io.sources.documents.parsing.pool import require_libraries
from airflow_provider_rayllm.io.storage.router import in_batches, map_calls
from airflow_provider_rayllm.io.storage.store import Store, UnavailableNameError
from airflow_provider_rayllm.planner.decide import Decision
from airflow_provider_rayllm.planner.documents.gone import GoneDocuments
from airflow_provider_rayllm.planner.documents.shelf import Bundle, Shelf
from airflow_provider_rayllm.spec.job import Job
from airflow_provider_rayllm.spec.request import RetrySpec

log = logging.getLogger(__name__)

Given = TypeVar("Given")
Result = TypeVar("Result")

_BATCH_DOCUMENTS, _BATCH_BYTES = 5000, 2 * 2**30
# Each day's few new documents make a small bundle, and so a small output file.
_SMALL_BYTES, _MOST_SMALL_BUNDLES = 2**20, 8
# A large file is mostly pictures and fonts.
_GUESSED_ROW_BYTES, _MOST_GUESSED_ROWS = 1000, 30


class Spread(Protocol):
    """Calls a function for each item, on the cluster's machines. A call may use all cores of its machine."""

    def __call__(
        self, function: Callable[[Store, Given], Result], items: Sequence[Given]
    ) -> list[Result]: ...


def pack_here(storage: Store, batch: Batch) -> list[str]:
    return pack(storage, batch, usable_cores())


class Bundling:
    def __init__(self, storage: Store, job: Job, spread: Spread, retry: RetrySpec | None) -> None:
        """A retry without ``overwrite`` looks only at the documents that have an error, or no answer."""
        self._storage, self._job, self._spread = storage, job, spread
        self._follows = not retry or retry.overwrite
        starts_over = not job.sink.checkpoint_config.resume_from_checkpoint
        self._rereads_errors = starts_over or bool(retry and retry.retry_failed_rows)
        self._options, self._prefix = job.source.input_options, prefix_for(job.source.input_options)
        self._bundle_documents = min(_BATCH_DOCUMENTS, job.source.rows_per_shard)
        # An edit has all of its bundle cut into pieces again.
        self._bundle_bytes = BUNDLE_BYTES // 4 if job.source.chunk else BUNDLE_BYTES

    def bundled(
        self, listed: list[InputPartition], outputs: list[Decision], on_new_rows: Callable[[int], None]
    ) -> list[InputPartition]:
        """``outputs`` tell what each of the partitions has stored."""
        storage, job = self._storage, self._job
        shelves = map_calls(
            lambda pair: Shelf(storage, *pair, self._follows), zip(listed, outputs, strict=True)
        )
        self._match_with_stored_rows(shelves)
        gone = GoneDocuments(storage, job, shelves)
        if self._follows:
            gone.settle_by_content()
        batches = [(shelf, batch) for shelf in shelves for batch in self._batches(shelf)]
        if unread := [(shelf, one) for shelf, batch in batches for one in batch.items if not one.stored]:
            require_libraries(self._options)
            log.info("Reading %d new or changed file(s).", len(unread))
        new = [one.member for shelf, one in unread if one.member.name not in shelf.planned]
        if new and not (gone.unexplained or job.sink.reuse_from or job.source.leaves_out_rows):
            most = _MOST_GUESSED_ROWS if job.source.chunk or self._options.format == "pages" else 1
            on_new_rows(sum(min(one.size // _GUESSED_ROW_BYTES + 1, most) for one in new))
        written = self._spread(pack_here, [batch for _, batch in batches]) if batches else []
        for (shelf, _), paths in zip(batches, written, strict=True):
            shelf.add(paths)
        gone.settle_by_text()
        map_calls(Shelf.drop_leftovers, shelves)
        _warn_of_omissions(shelves)
        return [
            replace(
                one,
                files=[InputFile(bundle.info, bundle.name) for bundle in shelf.chosen],
                replaced=shelf.replaced,
            )
            for one, shelf in zip(listed, shelves, strict=True)
        ]

    def _match_with_stored_rows(self, shelves: list[Shelf]) -> None:
        """By version, or else by content, so that a touched, renamed or copied document is not parsed."""
        stored = [
            (bundle, one) for shelf in shelves for bundle in shelf.bundles[::-1] for one in bundle.members
        ]
        known, sizes = {(one.location, one.version): one.fingerprint for _, one in stored}, set[int]()
        rows: dict[Any, tuple[Bundle, Member]] = {}
        for bundle, one in stored:
            sizes.add(one.size)
            if bundle.name.startswith(self._prefix) and not (one.error and self._rereads_errors):
                rows[one.location, one.fingerprint or one.version] = bundle, one
                if not one.error:  # which names its file
                    rows[extension_of(one.name), one.fingerprint] = bundle, one

        def fingerprint(item: Item) -> str:
            assert item.file
            with suppress(UnavailableNameError):  # which is for its reader to report
                return self._storage.fingerprint(item.file)
            return ""

        listed = [item for shelf in shelves for item in shelf.items.values() if item.file]
        touched = {
            place: item
            for item in listed
            if (place := (item.member.location, item.member.version)) not in known
            and item.member.size in sizes
        }
        known.update(zip(touched, map_calls(fingerprint, touched.values()), strict=True))
        for item in listed:
            own = item.member._replace(fingerprint=known.get((item.member.location, item.member.version), ""))
            found = rows.get((own.location, own.fingerprint or own.version))
            if found := found or rows.get((extension_of(own.name), own.fingerprint)):
                bundle, one = found
                own, item.stored = (
                    own._replace(error=one.error, omissions=one.omissions),
                    (bundle.info.path, one.name),
                )
            item.member = own

    def _batches(self, shelf: Shelf) -> list[Batch]:
        whole = shelf.whole_bundles(self._prefix)
        few = self._bundle_documents / 10
        small = [one for one in whole if one.info.size < _SMALL_BYTES and len(one.members) < few]
        if len(small) >= _MOST_SMALL_BUNDLES and sum(len(one.members) for one in whole) < len(shelf.items):
            whole = [one for one in whole if one not in small]
        items = shelf.keep(whole)
        batches = in_batches(
            items, lambda one: max(one.member.size, _BATCH_BYTES // _BATCH_DOCUMENTS), _BATCH_BYTES
        )
        return [
            Batch(
                shelf.output.layout.bundles, self._options, some, self._bundle_documents, self._bundle_bytes
            )
            for some in batches
        ]


def _warn_of_omissions(shelves: list[Shelf]) -> None:
    members = (one for shelf in shelves for bundle in shelf.chosen for one in bundle.members)
    if found := [f"{one.location} ({one.omissions})" for one in members if one.omissions]:
        log.warning(
            "%d document(s) have parts that may hold text, and are not read. A vision model can read "
            'a PDF\'s pictures with input_options={"format": "pages"}. They are: %s.',
            len(found),
            ", ".join(found[:100]),
        )
