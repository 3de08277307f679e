"""One real Ray for all slow tests."""

from contextlib import contextmanager

import pytest

from airflow_provider_rayllm.client.cluster.embedded import embedded_ray

# More CPUs than the machine may have, so that jobs on the fake engine can run side by side.
LOGICAL_CPUS = 16


@contextmanager
def connected_to(running):
    """Makes this process a driver of that `EmbeddedRay`, and gives the module."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_AUTH_MODE", "token")
        patch.setenv("RAY_AUTH_TOKEN", running.cluster.token)
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        import ray

        # Ray read those variables when it was first imported, which another test may have done.
        patch.setattr(ray._private.ray_constants, "ENABLE_RAY_CLUSTER", False)
        ray._raylet.Config.initialize("")
        ray._raylet.AuthenticationTokenLoader.instance().reset_cache()
        ray.init(
            address=(running.folder / "ray_current_cluster").read_text().strip(), _node_ip_address="127.0.0.1"
        )
        ray.data.DataContext.get_current().enable_progress_bars = False
        yield ray
        ray.shutdown()


@pytest.fixture(scope="session")
def shared_ray():
    """The `EmbeddedRay`, with its folder and the process that all others descend from."""
    with embedded_ray(options=[f"--num-cpus={LOGICAL_CPUS}"]) as ray:
        yield ray


@pytest.fixture(scope="session")
def ray_cluster(shared_ray):
    """A `Cluster`: it has ``address`` and ``token``, and `run_job` takes it."""
    return shared_ray.cluster
