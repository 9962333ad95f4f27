"""The programs for the native-cpu back end. export/graphs/native/ writes them."""

from specdec.engines.backends.contract import Backend
from specdec.engines.backends.native.backend import NativeBackend
from specdec.engines.backends.native.extension import choose_kernels
from specdec.engines.bundle import Bundle
from specdec.engines.bundle.manifest import NATIVE_TARGET
from specdec.engines.bundle.signatures import NATIVE
from specdec.engines.errors import DeviceError
from specdec.engines.threads import default_threads
from specdec.export.graphs.targets.contract import Target


class NativeTarget(Target):
    name = NATIVE_TARGET
    suffix = ".native"
    layout = NATIVE
    precisions = ("int8",)

    def why_not_here(self) -> str | None:
        try:
            choose_kernels()
        except DeviceError as error:
            return str(error)
        return None

    def open_backend(self, bundle: Bundle, slots: int) -> Backend:
        return NativeBackend(bundle, default_threads(), slots)
