"""Puts staged files in the place of those that they replace, once all of them are there."""

import threading
from collections.abc import Callable

from airflow_provider_rayllm.checkpoint.commit import put
from airflow_provider_rayllm.checkpoint.documents import Marker
from airflow_provider_rayllm.checkpoint.fence import Fence
from airflow_provider_rayllm.checkpoint.output_state import Inventory, take_inventory
from airflow_provider_rayllm.checkpoint.plan import Plan, Shard
from airflow_provider_rayllm.errors import StorageError
from airflow_provider_rayllm.io.storage.paths import join
from airflow_provider_rayllm.io.storage.router import in_batches, map_calls

_BYTES_AT_ONCE = 128 * 2**20
_BATCHES_AT_ONCE = threading.Semaphore(4)  # many partitions can end together


def replace_files(fence: Fence, plan: Plan, heartbeat: Callable[[], None]) -> dict[int, Marker]:
    """Returns the markers as they are afterwards. After a kill, the next attempt goes on from any step."""
    storage, layout = fence.storage, fence.layout
    inventory = take_inventory(storage, layout, plan)
    lost = StorageError(f"A new file of {layout.folder} went missing or was damaged. Run the job again.")
    if any(shard.number not in inventory.done for _, shard in plan.shards()):
        fence.check()
        raise lost
    staged = [shard for _, shard in plan.shards() if inventory.done[shard.number].is_staged]
    if staged or inventory.stale_parts:  # neither, if only a check has changed
        fence.delete([storage.stat(layout.success)])
    delete_stale_files(fence, inventory)  # first, so that a reader never gets old and new answers mixed

    def copy(shard: Shard) -> Marker:
        marker = inventory.done[shard.number]
        data, _ = storage.read(join(layout.folder, marker.file)) or (b"", "")
        if not marker.vouches_for(data):
            fence.check()
            raise lost
        return put(fence, shard, plan.part_name(shard), data, marker, may_stage=False)

    for batch in in_batches(staged, lambda shard: inventory.done[shard.number].size, _BYTES_AT_ONCE):
        with _BATCHES_AT_ONCE:
            inventory.done |= zip((shard.number for shard in batch), map_calls(copy, batch), strict=True)
        heartbeat()
    delete_staged_files(fence, inventory)
    return inventory.done


def delete_stale_files(fence: Fence, inventory: Inventory) -> None:
    """The output files that the plan has no use for, and their markers."""
    fence.delete(inventory.stale_parts)
    kept = {fence.layout.marker(number) for number, marker in inventory.done.items() if not marker.is_staged}
    markers = inventory.marker_files.values()
    fence.delete(
        file for file in markers if file.path.endswith((".done", ".failed")) and file.path not in kept
    )


def delete_staged_files(fence: Fence, inventory: Inventory) -> None:
    fence.delete(inventory.staged.values())
    fence.delete(file for file in inventory.marker_files.values() if file.path.endswith(".staged"))
