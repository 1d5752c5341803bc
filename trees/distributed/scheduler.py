"""Submits batches of tree seeds to Dask workers, and collects the trained trees."""

import time
import uuid
from collections import deque
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np
from distributed import Client, Future, as_completed

from fastneighbors.core.arrays import Array, count_bytes, make_chunks
from fastneighbors.core.parallel.locks import run_exclusively
from fastneighbors.core.parallel.pool import Job, TaskGenerator
from trees.model.bootstrap import RowSampler
from trees.training.fit import TreeCallback
from trees.training.preprocessing import TrainingSpec
from trees.training.tree_trainer import TrainedTree, TreeTrainer

_BATCHES_PER_THREAD = 8  # Small batches let the threads finish at about the same time.
_MAX_BATCH_ROWS = 1 << 20  # Summed over a batch's trees, which a worker holds until they are fetched.
_MAX_ATTEMPTS = 4
_WORKER_TIMEOUT_SECONDS = 60
_WORKER_POLL_SECONDS = 0.5

type TreeSeeds = dict[int, int]  # The seed of each tree, by tree index.


class Worker(NamedTuple):
    """A Dask worker."""

    address: str  # Its identifier on the scheduler.
    n_threads: int  # The number of tasks that it runs at a time.
    memory_limit_bytes: int  # 0 means no limit.

    @property
    def submit_options(self) -> dict[str, Any]:
        """Options for `Client.submit` that prefer this worker, unless it is gone or another is idle."""
        return {"workers": [self.address], "allow_other_workers": True, "pure": False}


class WorkerDataset:
    """Training data on a worker. It is preprocessed once, for all the trees that are trained there."""

    def __init__(self, spec: TrainingSpec) -> None:
        # Kernels are compiled for aligned, writeable targets, and a deserialized array may be neither.
        self._spec = spec._replace(targets=np.require(spec.targets, requirements=["A", "W"]))
        self._trainer: TreeTrainer | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return WorkerDataset, (self._spec,)

    def __sizeof__(self) -> int:
        return count_bytes(self._spec)

    def get_trainer(self) -> TreeTrainer:
        """Return the trainer for this data. The first thread to call this creates it."""

        def get_or_create_trainer() -> TreeTrainer:
            self._trainer = self._trainer or TreeTrainer(self._spec, Job(1))
            return self._trainer

        return run_exclusively(self, get_or_create_trainer)


class ShardAssignment(NamedTuple):
    """The trees to train on one shard."""

    dataset: Future  # Its result is the shard's `WorkerDataset`.
    seeds: TreeSeeds  # The trees.


class _BatchQueue(NamedTuple):
    """The batches of one shard that have not been submitted yet."""

    dataset: Future  # Its result is the shard's `WorkerDataset`.
    batches: deque[TreeSeeds]  # Shared by all workers that train on the shard.


@contextmanager
def reserve_worker(client: Client) -> Iterator[None]:
    """Keep a task on the scheduler, so that an adaptive cluster starts a worker and does not retire it.

    Such a cluster scales up only for pending tasks, and keeps its last worker while that holds a result.
    """
    placeholder = client.submit(int, pure=False)
    try:
        yield
    finally:
        placeholder.release()


def list_workers(client: Client) -> list[Worker]:
    """Return the current workers, after waiting for at least one."""
    while not (workers := _query_workers(client)):
        try:
            client.wait_for_workers(1, _WORKER_TIMEOUT_SECONDS)
        except TimeoutError:
            if not getattr(client.cluster, "plan", None):  # A job queue can take long to start a worker.
                raise TimeoutError(
                    f"The Dask cluster had no workers for {_WORKER_TIMEOUT_SECONDS} seconds. Call "
                    "cluster.scale(n) or cluster.adapt(), or call client.wait_for_workers(1) before "
                    "fit_forest."
                ) from None
    return workers


def train_replicated(client: Client, spec: TrainingSpec, seeds: TreeSeeds, add_tree: TreeCallback) -> None:
    """Send all rows to every worker, and train the trees. With `client` bound, it is a `RemoteExecutor`."""
    pending_seeds = dict(seeds)
    n_failures = 0

    def add_finished_tree(tree_index: int, trained: TrainedTree, has_missing: Array) -> None:
        add_tree(tree_index, trained, has_missing)
        del pending_seeds[tree_index]

    while pending_seeds:
        workers = list_workers(client)
        try:
            dataset = client.scatter(WorkerDataset(spec), broadcast=True, hash=False)
            batch_size = _choose_batch_size(len(pending_seeds), workers, len(spec.table))
            _run_all_batches(client, dataset, _split_seeds(pending_seeds, batch_size), add_finished_tree)
        except CancelledError, OSError:  # Dask cannot recompute scattered data if it loses every copy.
            n_failures += 1
            if n_failures == _MAX_ATTEMPTS:
                raise


def train_shards(
    client: Client,
    workers: list[Worker],
    assignments: list[ShardAssignment],
    n_rows: int,
    add_tree: TreeCallback,
) -> None:
    """Train the trees of `assignments`, whose shards have about `n_rows` rows each.

    Workers take the assignments in turn, and one that joins later takes the longest queue. A thread gets its
    next batch only when it is free, so Dask has no reason to move a shard between workers.
    """
    n_trees = sum(len(assignment.seeds) for assignment in assignments)
    batch_size = _choose_batch_size(n_trees, workers, n_rows)
    queues = [
        _BatchQueue(dataset=assignment.dataset, batches=_split_seeds(assignment.seeds, batch_size))
        for assignment in assignments
    ]
    running: dict[Future, tuple[Worker, _BatchQueue]] = {}
    completed = as_completed(loop=client.loop)
    known_addresses: set[str] = set()

    def submit_next_batch(worker: Worker, queue: _BatchQueue) -> None:
        if queue.batches:
            future = client.submit(
                _grow_trees, queue.dataset, queue.batches.popleft(), **worker.submit_options
            )
            running[future] = (worker, queue)
            completed.add(future)

    def add_worker(worker: Worker, queue: _BatchQueue) -> None:
        known_addresses.add(worker.address)
        for _ in range(worker.n_threads):
            submit_next_batch(worker, queue)

    try:
        for worker, queue in zip(workers, cycle(queues)):
            add_worker(worker, queue)
        next_poll_time = time.monotonic()
        for future in completed:
            submit_next_batch(*running.pop(future))
            _collect_trees(future, add_tree)
            if time.monotonic() >= next_poll_time:
                for worker in _query_workers(client):
                    if worker.address not in known_addresses:
                        add_worker(worker, max(queues, key=lambda queue: len(queue.batches)))
                next_poll_time = time.monotonic() + _WORKER_POLL_SECONDS
    finally:
        client.cancel(list(running))


def _query_workers(client: Client) -> list[Worker]:
    return [
        Worker(address=address, n_threads=info["nthreads"], memory_limit_bytes=info["memory_limit"] or 0)
        for address, info in client.scheduler_info(n_workers=-1)["workers"].items()
    ]


def _choose_batch_size(n_trees: int, workers: list[Worker], n_rows: int) -> int:
    n_threads = sum(worker.n_threads for worker in workers)
    return min(n_trees // (_BATCHES_PER_THREAD * n_threads), _MAX_BATCH_ROWS // n_rows)


def _split_seeds(seeds: TreeSeeds, batch_size: int) -> deque[TreeSeeds]:
    items = list(seeds.items())
    return deque(dict(items[chunk]) for chunk in make_chunks(len(items), batch_size))


def _collect_trees(future: Future, add_tree: TreeCallback) -> None:
    trained_trees, has_missing = future.result()
    for tree_index, trained in trained_trees.items():
        add_tree(tree_index, trained, has_missing)


def _run_all_batches(
    client: Client, dataset: Future, batches: deque[TreeSeeds], add_tree: TreeCallback
) -> None:
    """Submit every batch at once, so that an adaptive cluster sees the whole load.

    The scheduler queues the tasks of one large group, and gives them to any worker that is or becomes free.
    """
    task_group = f"grow_trees-{uuid.uuid4().hex}"
    keys = [(task_group, batch_index) for batch_index in range(len(batches))]
    pending = set(client.map(_grow_trees, [dataset] * len(batches), list(batches), key=keys))
    try:
        for future in as_completed(pending, loop=client.loop):
            _collect_trees(future, add_tree)
            pending.remove(future)
    finally:
        client.cancel(list(pending))


def _grow_trees(dataset: WorkerDataset, seeds: TreeSeeds) -> tuple[dict[int, TrainedTree], Array]:
    """Train one batch on a worker. Return the trees by index, and which columns have missing values."""
    trainer = dataset.get_trainer()
    trained_trees = {}

    def train_tree(tree_index: int) -> TaskGenerator:
        trained = yield from trainer.train_tree(seeds[tree_index])
        # The sampler's weights are large, and the client substitutes its copy, so send an empty one.
        trained_trees[tree_index] = trained.with_sampler(RowSampler(0))

    Job(1).run(train_tree, list(seeds))
    return trained_trees, trainer.has_missing
