"""The one piece of advice for each cause of a failed run. The error, the report and the runbook all show it.

An error reaches its reader as text, from another process or from storage, so its words tell its cause.
"""

import re
from dataclasses import dataclass
from typing import Any

_LEAD_IN = "\nWhat to do: "


@dataclass(frozen=True)
class Remedy:
    title: str
    signs: tuple[str, ...]
    """An error that holds any of these has this cause."""
    advice: str
    retry: dict[str, Any] | None = None
    """What the retry's form starts with. ``None`` where a retry, with the stored settings, cannot help."""

    @property
    def settings(self) -> list[str]:
        """Those that the advice names."""
        return re.findall(r"`(\w+)", self.advice)


REDO_FAILED_ROWS = (
    "Mend the failed rows in the input, then retry with `overwrite` and `retry_failed_rows`, "
    "which pays for those rows alone."
)
TOO_MANY_FAILED_ROWS = Remedy(
    "Too many rows failed",
    ("and max_failed_rows allows",),
    f"{REDO_FAILED_ROWS} If they cannot be mended, retry with a higher `max_failed_rows`, "
    "which publishes them with their errors.",
    retry={"overwrite": True, "retry_failed_rows": True},
)
STOPPED = Remedy(
    "The job was stopped",
    ("Finished rows are kept for the next try", "Finished rows are saved, and the next try resumes"),
    "Run it again. It resumes, and pays only for the rows that are missing.",
    retry={},
)
FAILED_SHARDS = Remedy(
    "Some shards failed",
    ("shards failed",),
    "Mend the cause that the error gives, then run it again. Only the missing rows are paid for.",
    retry={},
)

# An error can quote another, so the first that fits counts.
REMEDIES = (
    TOO_MANY_FAILED_ROWS,
    Remedy(
        "Kept answers would be lost",
        ("protects its answers",),
        "Undo the change that the error lists and run it again, or give the task another `output_path`.",
    ),
    Remedy(
        "The input has changed",
        (
            *("has other content", "is no longer in the input", "was renamed", "left the input before"),
            *("after the job was planned", "since the job was planned", "than when it was planned"),
        ),
        "If the change is meant, retry with `overwrite=True`, which writes the rows of those files anew and "
        "pays only for new requests. If it is not, put the files back and run it again.",
        retry={"overwrite": True},
    ),
    Remedy(
        "The settings have changed",
        ("holds answers that this run would not give", "A retry must give the answers"),
        "Undo the change that the error lists, and run it again. A retry never replaces answers with other "
        "ones: for that, the task's owner sets `overwrite=True` on the task, or another `output_path`.",
    ),
    Remedy(
        "The input was partitioned anew",
        ("holds answers to input that is no longer there",),
        "Remove the folder that the error names, or give the task another `output_path`. Then run it again.",
    ),
    Remedy(
        "A new file does not fit the output",
        ("that is already written",),
        "Mend the file, and run it again. To keep the file as it is, the task's owner sets `overwrite=True` "
        "on the task, which writes the output anew with wider columns.",
    ),
    Remedy(
        "The GPU budget is spent",
        ("and max_gpu_hours allows",),
        "Retry with `max_gpu_hours` set to what the rest may take. It resumes.",
        retry={},
    ),
    Remedy(
        "The cluster had no room",
        ("had no room for a worker",),
        "Retry with an `accelerator_type` and `gpus_per_worker` that the cluster has, or wait longer for "
        'nodes, with {"resources": 3600} in `timeouts`.',
        retry={},
    ),
    Remedy(
        "The cluster's packages do not fit",
        ("that no restart can cure",),
        "Install a vLLM that this release was run on, with the packages that it asks for, and run it again. "
        "If the cluster has those, report the error as a fault of this product.",
        retry={},
    ),
    Remedy(
        "The engine did not start",
        ("The engine did not start",),
        "If it ran out of memory, retry with a lower max_model_len or a higher tensor_parallel_size in "
        "`vllm_kwargs`, or with a larger `accelerator_type`. If it was not ready in time, retry with "
        '{"engine_start": 3600} in `timeouts`.',
        retry={},
    ),
    Remedy(
        "Workers keep getting lost",
        ("A worker was lost",),
        "If their processes were killed, the nodes lack memory: retry with a larger `accelerator_type`. If "
        "their machines were taken away, retry with a higher `max_engine_restarts`.",
        retry={},
    ),
    Remedy(
        "The engine keeps dying",
        ("more than max_engine_restarts allows",),
        "If it ran out of memory, retry with a lower gpu_memory_utilization or max_num_seqs in "
        "`vllm_kwargs`. If it stalls or crashes on one kind of GPU, retry with another `accelerator_type`.",
        retry={},
    ),
    Remedy(
        "The private Ray did not start",
        ("timed out during startup",),
        "The worker's machine was too busy. Run it again when fewer tasks run there, or retry on a cluster, "
        "with `ray_conn_id`.",
        retry={},
    ),
    Remedy(
        "Another run took over",
        ("Another run took over",),
        "Let that run finish, then run this one again. It does only what is still missing.",
        retry={},
    ),
    Remedy(
        "A newer release wrote this output",
        ("has checkpoint format",),
        "Upgrade airflow-provider-rayllm, and run it again.",
    ),
    Remedy(
        "The job met an unexpected error",
        ("met an unexpected error",),
        "Run it again: no row is blamed, and it resumes. Report the traceback as a fault of this product.",
        retry={},
    ),
    STOPPED,
    Remedy(
        "Storage failed",
        ("Cannot write", "Cannot read"),
        "Free some space or mend the rights, then run it again. On a cluster, the job has the rights of the "
        "cluster and not those of Airflow, unless the task forwards its keys.",
        retry={},
    ),
    FAILED_SHARDS,
)


def remedy_for(error: str | None) -> Remedy | None:
    """``None`` for an error that names its own way out, as that of a wrong setting does."""
    cause = without_advice(error or "")
    return next((one for one in REMEDIES if any(sign in cause for sign in one.signs)), None)


def with_advice(error: str) -> str:
    remedy = remedy_for(error)
    return f"{without_advice(error)}{_LEAD_IN}{remedy.advice}" if remedy else error


def without_advice(error: str) -> str:
    return error.partition(_LEAD_IN)[0].rstrip()
