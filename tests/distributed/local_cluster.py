"""A cluster of one-thread worker processes on this machine."""

from contextlib import contextmanager

import dask
from distributed import Client, LocalCluster


@contextmanager
def open_local_client(n_workers, is_default=True, **options):
    options |= {"host": "127.0.0.1", "dashboard_address": None}
    # Even without a dashboard, the scheduler serves HTTP, and by default on a fixed port.
    http = {"dashboard_address": "127.0.0.1:0"}
    with (
        # A busy machine can take longer to restart a killed worker than the cluster would wait for it.
        dask.config.set({"distributed.deploy.lost-worker-timeout": "10m"}),
        LocalCluster(n_workers=n_workers, threads_per_worker=1, scheduler_kwargs=http, **options) as cluster,
        Client(cluster, set_as_default=is_default) as client,
    ):
        yield client
