"""What a partition's output folder holds, found out without changing anything."""

from collections.abc import Container
from dataclasses import dataclass, field

from airflow_provider_rayllm.checkpoint.commit import is_intact
from airflow_provider_rayllm.checkpoint.documents import Marker, State, Success
from airflow_provider_rayllm.checkpoint.layout import STAGED, Layout, is_part
from airflow_provider_rayllm.checkpoint.plan import Plan, Shard
from airflow_provider_rayllm.errors import ConfigError
from airflow_provider_rayllm.io.storage.paths import join, name_of
from airflow_provider_rayllm.io.storage.router import map_calls
from airflow_provider_rayllm.io.storage.store import FileInfo, Store


@dataclass(frozen=True)
class OutputState:
    layout: Layout
    state: State | None
    plan: Plan | None
    success: Success | None
    has_parts: bool
    has_partitions: bool
    fingerprint: str | None
    """Of the stored answers, from whichever file still tells."""
    is_untouched: bool
    """The folder holds no file and no checkpoint."""

    @property
    def claims_to_be_complete(self) -> bool:
        state, success = self.state, self.success
        return bool(state and success and state.status == "complete" and success.attempt == state.attempt)


def read_output_state(storage: Store, layout: Layout) -> OutputState:
    listing = storage.list_folder(layout.folder)
    has_checkpoints, state, plan = layout.checkpoints in listing.folders, None, None
    if has_checkpoints:
        state = State.load(storage, layout.state)
        plan = Plan.load(storage, layout.plan(state.plan)) if state else _only_plan(storage, layout)
    paths = [file.path for file in listing.files]
    has_partitions = any("=" in name_of(folder) for folder in listing.folders)
    success = Success.load(storage, layout.success) if layout.success in paths else None
    has_parts = any(map(is_part, paths))
    if layout.success in paths and not (success or state or plan or has_parts):
        raise ConfigError(
            f"{layout.folder} holds the finished output of another tool. Choose an empty output_path."
        )
    witness = plan or state or success or (_any_marker(storage, layout) if has_parts else None)
    fingerprint = witness.fingerprint if witness else None
    is_untouched = not (has_checkpoints or listing.files)
    return OutputState(layout, state, plan, success, has_parts, has_partitions, fingerprint, is_untouched)


def published_plan(storage: Store, found: OutputState) -> Plan | None:
    """That of the files which an unfinished plan is to replace."""
    name = found.state and found.state.published
    return Plan.load(storage, found.layout.plan(name)) if name else None


def _only_plan(storage: Store, layout: Layout) -> Plan | None:
    files = [file for file in storage.list_folder(layout.checkpoints).files if file.path.endswith(".plan")]
    return Plan.load(storage, files[0].path) if len(files) == 1 else None


def _any_marker(storage: Store, layout: Layout) -> Marker | None:
    files = (file for file in storage.list_folder(layout.markers).files if file.path.endswith(".done"))
    return next(filter(None, (Marker.load(storage, file.path) for file in files)), None)


@dataclass
class Inventory:
    """The published files, held against a plan."""

    parts: dict[str, FileInfo] = field(default_factory=dict)
    staged: dict[str, FileInfo] = field(default_factory=dict)
    marker_files: dict[str, FileInfo] = field(default_factory=dict)
    done: dict[int, Marker] = field(default_factory=dict)
    damaged: list[Shard] = field(default_factory=list)
    """Marked as published or staged, but the file is missing or differs."""

    @property
    def stale_parts(self) -> list[FileInfo]:
        vouched_for = {marker.file for marker in self.done.values()}
        return [self.parts[name] for name in sorted(self.parts.keys() - vouched_for)]


def take_inventory(storage: Store, layout: Layout, plan: Plan) -> Inventory:
    # Markers first: a file is written before its marker, so every marker found has its file listed.
    marker_files = {file.path: file for file in storage.list_folder(layout.markers).files}
    parts = {name_of(one.path): one for one in storage.list_folder(layout.folder).files if is_part(one.path)}
    inventory = Inventory(parts, marker_files=marker_files)
    if any(path.endswith(".staged") for path in marker_files):
        files = storage.list_folder(join(layout.folder, STAGED.rstrip("/"))).files
        inventory.staged = {STAGED + name_of(one.path): one for one in files if one.path.endswith(".part")}

    def check(shard: Shard) -> None:
        markers = markers_of(storage, layout, shard, marker_files)
        for marker in markers:
            if is_intact(storage, marker, parts.get(marker.file) or inventory.staged.get(marker.file)):
                inventory.done[shard.number] = marker
                return
        inventory.damaged.extend([shard] if markers else [])

    map_calls(check, (shard for _, shard in plan.shards()) if marker_files else ())
    return inventory


def markers_of(storage: Store, layout: Layout, shard: Shard, present: Container[str]) -> list[Marker]:
    """That of its published file, and then that of a staged one."""
    paths = (layout.marker(shard.number, is_staged) for is_staged in (False, True))
    markers = (Marker.load(storage, path) for path in paths if path in present)
    return [marker for marker in markers if marker and marker.key == shard.key]
