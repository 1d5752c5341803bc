"""The runtime on which exported models are tested."""

import pytest


@pytest.fixture
def run_model():
    """A function that returns the outputs of an ONNX model for a dict of inputs, from onnxruntime."""
    onnxruntime = pytest.importorskip("onnxruntime")

    def run_session(exported, feeds):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        return onnxruntime.InferenceSession(exported.SerializeToString(), options).run(None, feeds)

    return run_session
