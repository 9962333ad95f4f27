"""Most serving tests use int8 bundles, which run on native-cpu, the default back end. fp32 runs on ONNX Runtime."""

import pytest
from support import native
from support.service import serving


@pytest.fixture(scope="module")
def service(zoo):
    native.need_kernels()
    with serving(zoo.bundle("t5-v1.1", "int8"), backend="native-cpu") as running:
        yield running
