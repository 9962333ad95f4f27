import pytest
from support.service import serving


@pytest.fixture(scope="module")
def service(zoo):
    with serving(zoo.bundle("t5-v1.1")) as running:
        yield running
