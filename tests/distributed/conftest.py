import pytest

from tests.distributed.local_cluster import open_local_client


@pytest.fixture(scope="package")
def client():
    with open_local_client(2, is_default=False, silence_logs=50, memory_limit="2GB") as client:
        yield client


@pytest.fixture
def kill_workers(client):
    """Kills some of the cluster's worker processes outright. Their nannies start new ones."""
    client.wait_for_workers(2, 60)
    processes = [nanny.process.process._process for nanny in client.cluster.workers.values()]
    before = set(client.nthreads())

    def kill_processes(count):
        for process in processes[:count]:
            process.kill()

    yield kill_processes
    assert before - set(client.nthreads()), "No worker died."
