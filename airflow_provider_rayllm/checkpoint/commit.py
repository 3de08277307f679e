"""Publishing one shard: its whole file under a fixed name, then its marker."""

import hashlib
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

from airflow_provider_rayllm.checkpoint.documents import Marker, Place, State, Totals
from airflow_provider_rayllm.checkpoint.fence import (
    TRIES,
    Fence,
    SupersededError,
    keeps_changing,
    version_of,
)
from airflow_provider_rayllm.checkpoint.layout import Layout, staged_name
from airflow_provider_rayllm.checkpoint.plan import Shard
from airflow_provider_rayllm.errors import StorageError
from airflow_provider_rayllm.io.storage.paths import join
from airflow_provider_rayllm.io.storage.store import ABSENT, FileInfo, Store, WriteConflictError


def publish(
    fence: Fence,
    shard: Shard,
    file_name: str,
    data: bytes,
    totals: Totals,
    failed_rows: Sequence[Place] = (),
    not_redone: Mapping[str, int] | None = None,
    empty_lists: Sequence[int] = (),
) -> Marker:
    """While the files of an earlier plan are still published, this one is staged."""
    contents = Marker(
        key=shard.key,
        fingerprint="",
        file=file_name,
        size=len(data),
        sha256=hashlib.sha256(data).hexdigest(),
        version="",
        totals=totals,
        finished_at=time.time(),
        failed_rows=list(failed_rows),
        not_redone=dict(not_redone or {}),
        empty_lists=list(empty_lists),
    )
    return put(fence, shard, file_name, data, contents, may_stage=True)


def put(fence: Fence, shard: Shard, file_name: str, data: bytes, contents: Marker, may_stage: bool) -> Marker:
    storage, layout = fence.storage, fence.layout
    file_version = marker_version = ABSENT  # nearly always, and if not, the write fails
    for _ in range(TRIES):
        state = fence.check()
        if state.status != "running":
            raise SupersededError(layout.folder)
        is_staged = may_stage and state.stale_files
        name = staged_name(shard.key) if is_staged else file_name
        file_path, marker_path = join(layout.folder, name), layout.marker(shard.number, is_staged)
        with suppress(WriteConflictError):
            version = storage.write(file_path, data, file_version)
            _take_back_if_stale(fence, state, file_path, version)
            place = {"fingerprint": state.fingerprint, "file": name, "version": version}
            marker = contents.model_copy(update=place)
            storage.write(marker_path, marker.sealed(), marker_version)
            return marker
        file_version, marker_version = version_of(storage, file_path), version_of(storage, marker_path)
    raise keeps_changing(file_path)


def _take_back_if_stale(fence: Fence, ours: State, path: str, version: str) -> None:
    # The newer attempt would overwrite the file, but until then it would lie among other answers.
    try:
        fence.check()
    except SupersededError:
        theirs = State.load(fence.storage, fence.layout.state)
        if theirs and theirs.fingerprint != ours.fingerprint:
            with suppress(WriteConflictError):
                fence.storage.delete(path, version)
        raise


def published_marker(storage: Store, layout: Layout, shard: Shard, may_be_staged: bool) -> Marker | None:
    """The shard's marker, if the file that it vouches for is whole."""
    for is_staged in (False, True) if may_be_staged else (False,):
        marker = Marker.load(storage, layout.marker(shard.number, is_staged))
        is_ours = marker and marker.key == shard.key
        if marker and is_ours and is_intact(storage, marker, storage.stat(join(layout.folder, marker.file))):
            return marker
    return None


def is_intact(storage: Store, marker: Marker, file: FileInfo | None) -> bool:
    if file is None or file.size != marker.size:
        return False
    if file.version == marker.version:
        return True
    found = storage.read(file.path)
    return found is not None and marker.vouches_for(found[0])


def read_vouched(storage: Store, path: str, marker: Marker) -> bytes:
    data, _ = storage.read(path) or (b"", "")
    if not marker.vouches_for(data):
        raise StorageError(f"{path} changed after it was published. Run the job again.")
    return data
