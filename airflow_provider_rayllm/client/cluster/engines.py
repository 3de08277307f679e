"""Lists and stops a cluster's warm engines. The dashboard cannot call actors, so a small job does it."""

import json
import shlex
import time
import uuid
from typing import Any

from airflow_provider_rayllm.client.cluster.api import Cluster, ClusterError, JobsApi
from airflow_provider_rayllm.client.cluster.packages import upload_code
from airflow_provider_rayllm.client.cluster.submit import check_version

_MODULE, _PREFIX = "airflow_provider_rayllm.runtime.engines", "RAYLLM_ENGINES "
_TIMEOUT_SECONDS = 120


def warm_engines(cluster: Cluster, stop: list[str] | None = None) -> list[dict[str, Any]]:
    """One mapping for each worker. ``stop`` names the idle ones to stop, or is empty for all."""
    command = [cluster.python, "-m", _MODULE, *([] if stop is None else ["stop", *stop])]
    name, give_up_at = f"rayllm-engines-{uuid.uuid4().hex[:8]}", time.monotonic() + _TIMEOUT_SECONDS
    with JobsApi(cluster) as api:
        check_version(api.ray_version())
        runtime_env = {"py_modules": [upload_code(api)], "env_vars": cluster.job_environment}
        api.submit(name, shlex.join(command), runtime_env, {})
        while (job := api.job(name)) and not job.has_ended:
            if time.monotonic() > give_up_at:
                api.stop(name)
                raise ClusterError(
                    f"Ray job {name} did not end in {_TIMEOUT_SECONDS} s. Check the head node."
                )
            time.sleep(0.2)
        lines = api.whole_log(job).splitlines() if job else []
    for line in lines:
        if line.startswith(_PREFIX):
            return list(json.loads(line.removeprefix(_PREFIX)))
    cause = (job and job.message) or "The cluster has forgotten it."
    raise ClusterError(f"Ray job {name} could not look for engines. {cause.strip()[-1000:]}")
