"""`missing_input` for documents, which a plan does not know one by one."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from airflow_provider_rayllm.errors import StaleOutputError
from airflow_provider_rayllm.io.sources.documents.bundle import Member, contents_of, format_of
from airflow_provider_rayllm.io.storage.store import Store
from airflow_provider_rayllm.planner.decide import refuse_to_replace
from airflow_provider_rayllm.planner.documents.shelf import Bundle, Shelf, as_stored
from airflow_provider_rayllm.planner.refusals import refusing_together
from airflow_provider_rayllm.spec.job import Job


class _Gone(NamedTuple):
    shelf: Shelf
    bundle: Bundle
    member: Member


class GoneDocuments:
    def __init__(self, storage: Store, job: Job, shelves: list[Shelf]) -> None:
        self._storage, self._job, self._shelves = storage, job, shelves
        self.unexplained = list[_Gone]()
        """Those for which the run is refused, unless their text turns up."""

    def settle_by_content(self) -> None:
        """Before anything is parsed. A document that could not be read has no answer to lose."""
        source, keeps = self._job.source, self._job.source.missing_input == "keep"
        gone = [
            _Gone(shelf, bundle, member)
            for shelf in self._shelves
            if (plan := shelf.output.survey.found.plan) and not plan.selection.is_a_trial
            for name, (bundle, member) in (
                shelf.published | shelf.planned if keeps else shelf.planned
            ).items()
            if name not in shelf.items and not member.error
        ]
        if not gone:
            return
        arrived = Counter(
            shelf.items[name].member.fingerprint for shelf in self._shelves for name in _arrivals(shelf)
        )
        for one in gone:
            if arrived[one.member.fingerprint]:
                arrived[one.member.fingerprint] -= 1
            elif keeps:
                self._keep(one)
            elif source.missing_input == "stale" and not self._job.sink.overwrite:
                self.unexplained.append(one)
        if not arrived or source.input_options.format == "files":
            self._refuse()

    def _keep(self, gone: _Gone) -> None:
        """Its stored rows stand in for it. Of the format ``files`` they hold only its name."""
        output, wanted = gone.shelf.output, self._job.source.input_options.format
        if format_of(gone.bundle.name) != wanted or (wanted == "files" and not output.answers_still_hold):
            raise StaleOutputError(
                f"{output.layout.folder} would have to be written anew, but {gone.member.location} is gone "
                "and missing_input='keep' protects its answers.",
                code="kept_answers_at_risk",
            )
        gone.shelf.items[gone.member.name] = as_stored(gone.bundle, gone.member)

    def settle_by_text(self) -> None:
        """One counts as moved if new or edited documents have gained half of the lines that only it had."""
        if not self.unexplained:
            return
        own = dict[_Gone, set[str]]()
        for bundle in {one.bundle for one in self.unexplained}:
            lines = dict(self._lines(bundle))
            holders = Counter(line for some in lines.values() for line in some)
            for one in (one for one in self.unexplained if one.bundle is bundle):
                own[one] = {line for line in lines[one.member.name] if holders[line] == 1}
        wanted, gained = set[str]().union(*own.values()), Counter[str]()
        for shelf in self._shelves:
            names = _arrivals(shelf)
            before = {shelf.planned[name][0] for name in names if name in shelf.planned}
            for bundles, count in ((shelf.chosen, gained.update), (before, gained.subtract)):
                for bundle in (one for one in bundles if any(member.name in names for member in one.members)):
                    count(
                        line for name, some in self._lines(bundle) if name in names for line in some & wanted
                    )
        self.unexplained = [
            one
            for one, some in own.items()
            if 2 * sum(len(line) for line in some if gained[line] > 0) < max(sum(map(len, some)), 1)
        ]
        self._refuse()

    def _lines(self, bundle: Bundle) -> Iterator[tuple[str, set[str]]]:
        for name, contents in contents_of(self._storage, bundle.info.path, with_images=False).items():
            yield name, {line.strip() for one in contents for line in (one.text or "").splitlines()}

    def _refuse(self) -> None:
        lost = dict[Shelf, list[str]]()
        for one in self.unexplained:
            lost.setdefault(one.shelf, []).append(f"{one.member.location} is no longer in the input")
        refusing_together(
            lambda shelf: refuse_to_replace(self._job, shelf.output, lost[shelf], "input_missing"), list(lost)
        )
        self.unexplained = []  # nothing of theirs was answered


def _arrivals(shelf: Shelf) -> set[str]:
    """The names of the new and the edited documents."""
    before = {name: member.fingerprint for name, (_, member) in shelf.planned.items()}
    return {name for name, item in shelf.items.items() if before.get(name) != item.member.fingerprint}
