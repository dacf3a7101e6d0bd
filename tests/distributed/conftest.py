import pytest

from poolalgo.distributed import PoolPlugin
from tests.distributed.clusters import connected


@pytest.fixture(scope="package")
def cluster():
    """A client of two workers, with two threads each."""
    with connected(n_workers=2, threads_per_worker=2, memory_limit=0) as client:
        yield client


@pytest.fixture
def client(cluster):
    """Each worker has a new, fixed pool."""
    cluster.register_plugin(PoolPlugin("16MiB", staging="1MiB"))
    return cluster
