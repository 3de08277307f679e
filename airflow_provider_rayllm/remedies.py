"""The one piece of advice for each `ErrorCode`. The error, the report and the runbook all show it."""

import re
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Remedy:
    title: str
    advice: str
    retry: dict[str, Any] | None = None
    """What the retry's form starts with. ``None`` where a retry, with the stored settings, cannot help."""

    @property
    def settings(self) -> list[str]:
        """Those that the advice names."""
        return re.findall(r"`(\w+)", self.advice)


REDO_FAILED_ROWS = (
    "Mend the failed rows in the input, then run it again, or retry with `overwrite` and "
    "`retry_failed_rows`. Either pays for those rows alone."
)

REMEDIES = {
    "too_many_failed_rows": Remedy(
        "Too many rows failed",
        f"{REDO_FAILED_ROWS} If they cannot be mended, retry with a higher `max_failed_rows`, "
        "which publishes them with their errors.",
        retry={"overwrite": True, "retry_failed_rows": True},
    ),
    "answers_cut_off": Remedy(
        "Too many answers were cut off",
        "Retry with a `max_tokens` above 1024, which redoes only those rows. To accept them as they are, set "
        "`max_tokens` to 1024 in the task and run it again.",
        retry={"max_tokens": 4096},
    ),
    "check_failed": Remedy(
        "A check failed",
        "If the answers are wrong, the task's owner mends the prompt or the input. If the check is wrong, "
        "change it and run the task again, which loads no model. To publish all the same, run "
        "`rayllm publish OUTPUT --reason TEXT`, and clear the task.",
    ),
    "kept_answers_at_risk": Remedy(
        "Kept answers would be lost",
        "Undo the change that the error lists and run it again, or give the task another `output_path`.",
    ),
    "input_changed": Remedy(
        "The input has changed",
        "If the change is meant, retry with `overwrite=True`, which writes the rows of those files anew and "
        "pays only for new requests. If it is not, put the files back and run it again.",
        retry={"overwrite": True},
    ),
    "input_missing": Remedy(
        "An input file is gone",
        "Put the file back, and run it again. If its rows are meant to go, retry with `overwrite=True`. "
        "Where files expire, the task's owner sets missing_input on the task.",
        retry={"overwrite": True},
    ),
    "settings_changed": Remedy(
        "The settings have changed",
        "Undo the change that the error lists, and run it again. A retry never replaces answers with other "
        "ones: for that, the task's owner sets `overwrite=True` on the task, or another `output_path`.",
    ),
    "input_repartitioned": Remedy(
        "The input was partitioned anew",
        "Remove the folder that the error names, or give the task another `output_path`. Then run it again.",
    ),
    "file_does_not_fit": Remedy(
        "A new file does not fit the output",
        "Mend the file, and run it again. To keep the file as it is, the task's owner sets `overwrite=True` "
        "on the task, which writes the output anew with wider columns.",
    ),
    "budget_spent": Remedy(
        "The budget is spent",
        "Retry with `max_gpu_hours` or `max_cost`, whichever the error names, set to what the rest may "
        "take. It resumes.",
        retry={},
    ),
    "out_of_credit": Remedy(
        "The endpoint's account is out of credit",
        "Top up the account or raise its spending limit, then run it again. No row is blamed, "
        "and it resumes.",
        retry={},
    ),
    "endpoint_unavailable": Remedy(
        "No request gets through to the endpoint",
        "Run it again once the endpoint is back. No row is blamed, and it resumes. To wait longer,"
        " the task's owner raises endpoint.max_retries.",
        retry={},
    ),
    "no_room": Remedy(
        "The cluster had no room",
        "Retry with an `accelerator_type` and `gpus_per_worker` that the cluster has, or wait longer for "
        'nodes, with {"resources": 3600} in `timeouts`.',
        retry={},
    ),
    "packages_do_not_fit": Remedy(
        "The cluster's packages do not fit",
        "Install a vLLM that this release was run on, with the packages that it asks for, and run it again. "
        "If the cluster has those, report the error as a fault of this product.",
        retry={},
    ),
    "engine_did_not_start": Remedy(
        "The engine did not start",
        "If it ran out of memory, retry with a lower max_model_len or a higher tensor_parallel_size in "
        "`vllm_kwargs`, or with a larger `accelerator_type`. If it was not ready in time, retry with "
        '{"engine_start": 3600} in `timeouts`.',
        retry={},
    ),
    "workers_lost": Remedy(
        "Workers keep getting lost",
        "If their processes were killed, the nodes lack memory: retry with a larger `accelerator_type`. If "
        "their machines were taken away, retry with a higher `max_engine_restarts`.",
        retry={},
    ),
    "engine_keeps_dying": Remedy(
        "The engine keeps dying",
        "If it ran out of memory, retry with a lower gpu_memory_utilization or max_num_seqs in "
        "`vllm_kwargs`. If it stalls or crashes on one kind of GPU, retry with another `accelerator_type`.",
        retry={},
    ),
    "ray_did_not_start": Remedy(
        "The private Ray did not start",
        "The worker's machine was too busy. Run it again when fewer tasks run there, or retry on a cluster, "
        "with `ray_conn_id`.",
        retry={},
    ),
    "superseded": Remedy(
        "Another run took over",
        "Let that run finish, then run this one again. It does only what is still missing.",
        retry={},
    ),
    "newer_format": Remedy(
        "A newer release wrote this output",
        "Upgrade airflow-provider-rayllm, and run it again.",
    ),
    "unexpected_error": Remedy(
        "The job met an unexpected error",
        "Run it again: no row is blamed, and it resumes. Report the traceback as a fault of this product.",
        retry={},
    ),
    "stopped": Remedy(
        "The job was stopped",
        "Run it again. It resumes, and pays only for the rows that are missing.",
        retry={},
    ),
    "storage_failed": Remedy(
        "Storage failed",
        "Free some space or mend the rights, then run it again. On a cluster, the job has the rights of the "
        "cluster and not those of Airflow, unless the task forwards its keys.",
        retry={},
    ),
    "shards_failed": Remedy(
        "Some shards failed",
        "Mend the cause that the error gives, then run it again. Only the missing rows are paid for.",
        retry={},
    ),
}


def remedy_for(code: str | None) -> Remedy | None:
    """``None`` for an error without a code, and for a code that only a later release knows."""
    return REMEDIES.get(code or "")


def advice_line(code: str | None) -> str:
    """What follows an error's text."""
    remedy = remedy_for(code)
    return f"\nWhat to do: {remedy.advice}" if remedy else ""
