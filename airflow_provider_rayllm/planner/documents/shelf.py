"""A partition's stored bundles, held against the documents that it has now."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from airflow_provider_rayllm.checkpoint.output_state import take_inventory
from airflow_provider_rayllm.checkpoint.plan import Plan
from airflow_provider_rayllm.errors import InputError
from airflow_provider_rayllm.io.sources.contract import InputPartition
from airflow_provider_rayllm.io.sources.documents.bundle import (
    Member,
    format_of,
    is_a_bundle,
    lost,
    members_of,
)
from airflow_provider_rayllm.io.sources.documents.packing import Item
from airflow_provider_rayllm.io.storage.paths import name_of
from airflow_provider_rayllm.io.storage.router import map_calls
from airflow_provider_rayllm.io.storage.store import FileInfo, Store
from airflow_provider_rayllm.planner.decide import Decision


@dataclass(eq=False)
class Bundle:
    info: FileInfo
    members: list[Member]

    @property
    def name(self) -> str:
        return name_of(self.info.path)


class Shelf:
    def __init__(self, storage: Store, listed: InputPartition, output: Decision, follows: bool) -> None:
        self._storage, self.output, plan = storage, output, output.survey.found.plan
        self._planned, self._published = _bundles_of(plan), _bundles_of(output.survey.published)
        files = {name_of(one.path): one for one in storage.list_folder(output.layout.bundles).files}
        names = (name for name in {**self._planned, **self._published, **files} if name in files)
        self.bundles = list(filter(None, map_calls(self._load, map(files.__getitem__, names))))
        """Those of the plan first. A run that was killed or refused may have left others."""
        self.planned, self.published = self._members(self._planned), self._members(self._published)
        """The documents by their names, each with its bundle."""
        self.items = {one.member.name: one for one in (Item.of(file, listed) for file in listed.files)}
        """What the next bundles are to hold."""
        self.chosen, self.replaced = list[Bundle](), dict[str, str]()
        """As in `InputPartition`."""
        if not follows:
            for name in self._planned.keys() - {bundle.name for bundle in self.bundles}:
                raise lost(self._planned[name], is_there=name in files)
            present, self.items, unanswered = self.items, {}, self._unanswered_files(plan)
            for name, (bundle, member) in self.planned.items():
                is_open = (member.error or name in unanswered) and name in present
                self.items[name] = present[name] if is_open else as_stored(bundle, member)

    def _unanswered_files(self, plan: Plan | None) -> set[str]:
        """With the format ``files``, only its row tells of a bad file. The mended one has another key."""
        if not (plan and any(format_of(path) == "files" for path in self._planned.values())):
            return set()
        done = take_inventory(self._storage, self.output.layout, plan).done
        members, names = {bundle.name: bundle.members for bundle in self.bundles}, set[str]()
        for file, shard in plan.shards():
            if marker := done.get(shard.number):
                names.update(members[file.name][row - 1].name for row, _ in marker.failed_rows)
            else:
                first = shard.slice.first_row
                names.update(one.name for one in members[file.name][first : first + shard.slice.rows])
        return names

    def _load(self, file: FileInfo) -> Bundle | None:
        with suppress(InputError):  # its documents are parsed again
            return Bundle(file, members_of(self._storage, file.path)) if is_a_bundle(file.path) else None
        return None

    def _members(self, names: dict[str, str]) -> dict[str, tuple[Bundle, Member]]:
        return {
            one.name: (bundle, one)
            for bundle in self.bundles
            if bundle.name in names
            for one in bundle.members
        }

    def whole_bundles(self, prefix: str) -> list[Bundle]:
        """Those that hold only documents as they are now, and none that an earlier one has."""
        whole, covered = [], set[str]()
        for bundle in self.bundles:
            names = {one.name for one in bundle.members}
            if bundle.name.startswith(prefix) and covered.isdisjoint(names) and not self._change_in(bundle):
                whole.append(bundle)
                covered |= names
        return whole

    def _change_in(self, bundle: Bundle) -> str | None:
        for one in bundle.members:
            if (now := self.items.get(one.name)) is None:
                return f"{one.location} is no longer in the input"
            if not now.stored or now.member.fingerprint != one.fingerprint:
                return f"{now.member.location} {'is read again' if one.error else 'has other content'}"
            if now.member != one and now.member._replace(version=one.version) != one:
                return f"{one.location} has moved"
        return None

    def keep(self, bundles: list[Bundle]) -> list[Item]:
        """Gives the other documents. Those of one bundle stay together, and new ones come last."""
        self.chosen = bundles
        for bundle in (one for one in self.bundles if one not in bundles):
            self.replaced[bundle.name] = self._change_in(bundle) or "its documents are packed anew"
        covered = {one.name for bundle in bundles for one in bundle.members}

        def home(item: Item) -> tuple[bool, str]:
            before = self.planned.get(item.member.name)
            path = item.stored[0] if item.stored else before[0].info.path if before else ""
            return not path, path

        return sorted((item for name, item in self.items.items() if name not in covered), key=home)

    def add(self, paths: Iterable[str]) -> None:
        for path in paths:
            if (file := self._storage.stat(path)) is None:
                raise lost(path)
            self.chosen.append(Bundle(file, members_of(self._storage, path)))

    def drop_leftovers(self) -> None:
        """Those with a deleted document's text, since a complete partition may never be claimed again."""
        for bundle in self.bundles:
            is_planned = bundle.name in self._planned or bundle.name in self._published
            if not is_planned and any(one.name not in self.items for one in bundle.members):
                self._storage.delete(bundle.info.path)


def as_stored(bundle: Bundle, member: Member) -> Item:
    return Item(member, None, (bundle.info.path, member.name))


def _bundles_of(plan: Plan | None) -> dict[str, str]:
    return {file.name: file.path for file in plan.files if file.is_a_bundle} if plan else {}
