from unittest import mock

import pytest

from specdec.export import export
from specdec.export.graphs.targets.portable import PortableTarget


@pytest.fixture
def export_for_cpu():
    """Export without emulating the GPU's graphs, which takes half of an export's time."""

    def export_(*arguments, **settings):
        with mock.patch.object(PortableTarget, "why_not_here", return_value="This test does not run them."):
            return export(*arguments, **settings)

    return export_
