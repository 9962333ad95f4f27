"""Errors that a user can act on. Each message names the cause and the fix."""

import errno

DISK_FULL = (errno.ENOSPC, errno.EDQUOT)


class SpecDecError(Exception):
    """The base of every error that this package raises on purpose."""


class InputError(SpecDecError, ValueError):
    """A source, an input file or an option is unusable."""


class BundleError(SpecDecError):
    """A bundle is missing, damaged, too new, or gives wrong results."""


class WrongResultError(BundleError):
    """One back end does not reproduce a bundle's stored examples. Another may."""


class DeviceError(SpecDecError):
    """The device or back end that was asked for cannot run the bundle."""

    is_about_one_source = False  # as an overflow is; other sources may still decode


class OverloadedError(SpecDecError):
    """The queue is full. The request was not started, and may be sent again."""


class RequestTimeoutError(SpecDecError, TimeoutError):
    """A request was not finished within its `timeout`, and was stopped."""


class ExportError(SpecDecError):
    """A checkpoint cannot be read or turned into a faithful bundle."""


class MissingExtraError(SpecDecError):
    """An optional dependency is not installed."""

    def __init__(self, work: str, extra: str) -> None:
        super().__init__(f'{work} needs the {extra} extra: pip install "specdec-export[{extra}]"')


class NotPicklableError(SpecDecError, TypeError):
    """A Decoder holds threads and device memory, which no other process can use."""
