"""One real Ray for all slow tests."""

import pytest

from airflow_provider_rayllm.cluster.embedded import embedded_ray

# More CPUs than the machine may have, so that jobs on the fake engine can run side by side.
LOGICAL_CPUS = 16


@pytest.fixture(scope="session")
def shared_ray():
    """The `EmbeddedRay`, with its folder and the process that all others descend from."""
    with embedded_ray(options=[f"--num-cpus={LOGICAL_CPUS}"]) as ray:
        yield ray


@pytest.fixture(scope="session")
def ray_cluster(shared_ray):
    """A `Cluster`: it has ``address`` and ``token``, and `run_job` takes it."""
    return shared_ray.cluster
