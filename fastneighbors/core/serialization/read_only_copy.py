"""Imitates an object that joblib has mapped or that Dask has sent to a worker, for `precompile`."""

import pickle


def copy_as_read_only[T](original: T) -> T:
    """Return a copy through pickle, in which every contiguous array is read-only."""
    buffers: list[pickle.PickleBuffer] = []
    data = pickle.dumps(original, protocol=5, buffer_callback=buffers.append)
    copy: T = pickle.loads(data, buffers=[buffer.raw().toreadonly() for buffer in buffers])
    return copy
