"""Our use of the CUDA driver, on a real GPU. It needs NVIDIA's bindings alone, and no back end."""

from contextlib import closing

import numpy as np
import pytest

from specdec.engines.cuda import Cuda, find_gpu
from specdec.engines.errors import DeviceError

pytestmark = pytest.mark.gpu


@pytest.fixture
def cuda():
    try:
        gpu = find_gpu()
    except DeviceError as error:
        pytest.skip(str(error))
    with closing(Cuda(gpu)) as opened, opened.current():
        yield opened


def test_a_captured_graph_moves_whatever_its_buffers_hold_at_each_launch(cuda):
    sent, received = cuda.allocate_pinned(64), cuda.allocate_pinned(96)
    first, second = cuda.allocate(64), cuda.allocate(96)

    def enqueue():
        cuda.upload(first, sent.ctypes.data, 64)
        cuda.zero(first, 8)
        cuda.copy(second, first, 64)
        cuda.download(received.ctypes.data, second, 96)

    graph = cuda.capture(enqueue)
    for value in (3, 7):
        sent[:] = received[:] = value
        cuda.launch(graph)
        cuda.synchronize()
        assert np.array_equal(received, [0] * 8 + [value] * 56 + [0] * 32)
    cuda.discard(graph)


def test_asking_for_more_memory_than_there_is_names_the_fix(cuda):
    with pytest.raises(DeviceError, match="lower max_batch_size"):
        cuda.allocate(2 * cuda.gpu.memory)
