"""A faster export, for tests that compare the bundle with transformers themselves."""

from unittest import mock

from specdec.export import export, exporter


def export_unchecked(*arguments, **settings):
    """Export without the parity check, which takes most of an export's time."""
    with mock.patch.object(exporter, "check_parity", lambda checkpoint, drafter, bundle, *_: bundle.manifest):
        return export(*arguments, **settings)
