"""Export random models, and put each bundle through every back end."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import torch

from specdec.engines.backends.choice import CPU_BACKENDS, first_working
from specdec.engines.backends.gpu.backend import GpuBackend
from specdec.engines.backends.gpu.opening import TORCH
from specdec.engines.backends.native.backend import NativeBackend
from specdec.engines.building.build import build_engines
from specdec.engines.building.targets import KINDS, check_precision, choose_target
from specdec.engines.bundle import Bundle
from specdec.engines.bundle.manifest import Precision
from specdec.engines.cuda import Gpu
from specdec.engines.errors import DeviceError
from specdec.export.checkpoints.checkpoint import Checkpoint
from specdec.export.drafters.contract import Design
from specdec.export.drafters.designs import TRAINED
from specdec.export.exporter import write_bundle
from specdec.export.graphs.targets.portable import PortableTarget
from specdec.export.limits import choose_limits
from specdec.export.parity import drafter_margins
from specdec.runtime import Decoder
from specdec.runtime.opening import open_batch
from specdec.runtime.scheduling.batch import Batch
from specdec.tools.selftest import models, speech
from specdec.tools.selftest.contract import Contract, expect_near, step_milliseconds
from specdec.tools.selftest.report import Examiner, NotRunError, StepTime, expect


class Specimen(NamedTuple):
    sizes: models.Blueprint
    precision: Precision
    design: str = "copy"

    @property
    def is_real_sized(self) -> bool:
        return self.sizes in (models.T5_SMALL, models.BART_LARGE, models.WHISPER_BASE)

    def __str__(self) -> str:
        return f"{self.sizes.name}, {self.precision}, {self.design}"


def specimens(for_gpus: bool, real_sized: bool) -> list[Specimen]:
    """What says most comes first, in case time runs out. Each design has a precision that every back end runs."""
    usual: Precision = "fp16" if for_gpus else "int8"
    others: list[Precision] = ["int8", "fp32", "bf16"] if for_gpus else ["fp32"]
    listed = [
        Specimen(models.SMALL_T5, usual, "attached"),
        Specimen(models.SMALL_WHISPER, usual, "attached"),
        Specimen(models.T5_SMALL, usual),
        Specimen(models.SMALL_BART, usual, "heads"),
        Specimen(models.SMALL_T5, usual, "independent"),
        Specimen(models.SMALL_BART, usual, "autoregressive"),
        Specimen(models.SMALL_BART, usual, "block"),
        *(Specimen(models.SMALL_BART, precision) for precision in others),
        *([Specimen(models.WHISPER_BASE, usual), Specimen(models.BART_LARGE, usual)] if for_gpus else []),
    ]
    return [specimen for specimen in listed if real_sized or not specimen.is_real_sized]


class Trial:
    """One specimen, from training to timing."""

    def __init__(self, examiner: Examiner, gpu: Gpu | None, specimen: Specimen) -> None:
        self._examiner = examiner
        self._gpu = gpu
        self._device = "cpu" if gpu is None else f"cuda:{gpu.index}"
        self._specimen = specimen
        self._drafter: Design | None = None

    @cached_property
    def _checkpoint(self) -> Checkpoint:
        """Made by the first check that needs it, since a large one takes time and memory."""
        return models.random_checkpoint(self._specimen.sizes)

    def run(self, backends: Sequence[str]) -> None:
        if self._specimen.design in TRAINED:
            self._train()
        elif self._specimen.design != "copy":
            self._drafter = models.untrained_drafter(self._specimen.design, self._specimen.sizes)
        if not backends or (self._drafter is None and self._specimen.design != "copy"):
            return
        with TemporaryDirectory() as folder:
            if self._examiner.check("export", str(self._specimen), partial(self._export, Path(folder), backends)):
                for backend in backends:
                    self._run_on(backend, Path(folder))

    def _train(self) -> None:
        """If training fails on the GPU, it is done again on the CPU, so that the back ends can still be checked."""
        design = self._specimen.design
        devices = list(dict.fromkeys([self._device, "cpu"]))
        if self._gpu is not None and not torch.cuda.is_available():
            self._examiner.note("training", f"{design} on {self._device}", "not run", "This torch cannot use the GPU.")
            devices = ["cpu"]
        for device in devices:
            train = partial(models.trained_drafter, design, self._checkpoint, torch.device(device))
            self._drafter = self._examiner.check("training", f"{design} on {device}", train)
            if self._drafter is not None:
                break

    def _export(self, folder: Path, backends: Sequence[str]) -> bool:
        """A GPU's back ends run only the portable graphs. Checking no others saves time, and needs no ONNX Runtime."""
        specimen = self._specimen
        if specimen.is_real_sized:
            limits = choose_limits(self._checkpoint, None, None, 32, (4, 8, 16))
        else:
            limits = choose_limits(self._checkpoint, None, 100, 4, (4,))
        checked = [PortableTarget()] if CPU_BACKENDS.keys().isdisjoint(backends) else None
        write_bundle(self._checkpoint, folder, specimen.precision, limits, "", self._drafter, checked=checked)
        return True

    def _run_on(self, backend: str, folder: Path) -> None:
        specimen = self._specimen
        cannot_run = backend == NativeBackend.name and specimen.precision != "int8"
        only_rehearses = backend == TORCH and self._gpu is None  # its times on a CPU would mean nothing
        if cannot_run or (only_rehearses and specimen.is_real_sized):
            return
        check = self._examiner.check
        decoder = check(backend, f"{specimen}: load", partial(self._load, backend, folder))
        if decoder is None:
            return
        is_speech = self._checkpoint.speech is not None
        with decoder:
            if is_speech:
                check(backend, f"{specimen}: threads", partial(speech.check_threads, decoder, self._checkpoint.model))
            else:
                self._check_text(backend, Contract(decoder, self._checkpoint.model))
        if is_speech:
            name = f"{specimen}: timestamps, beams, sampling"
            check(backend, name, partial(self._compare_windows, backend, folder))
        if self._drafter is not None:
            check(backend, f"{specimen}: drafts", partial(self._compare_drafts, backend, folder, self._drafter))
        if specimen.is_real_sized and not is_speech:
            check(backend, f"{specimen}: timing", partial(self._time, backend, folder))

    def _check_text(self, backend: str, contract: Contract) -> None:
        specimen = self._specimen
        check = self._examiner.check
        check(backend, f"{specimen}: threads", contract.threads)
        if self._gpu is not None or not specimen.is_real_sized:  # a CPU's kernels do not change with the size
            check(backend, f"{specimen}: greedy", contract.greedy)
            check(backend, f"{specimen}: beams, sampling, logprobs", contract.searches)
        if not specimen.is_real_sized:
            check(backend, f"{specimen}: longest output", contract.longest_output)

    def _load(self, backend: str, folder: Path) -> Decoder:
        """With engines, if it needs them. One specimen is warmed up too, as a server's Decoder is."""
        target = None
        if self._gpu is not None:
            try:
                check_precision(self._specimen.precision, self._gpu.capability)
                if backend in KINDS:
                    target = choose_target(backend, self._specimen.precision, index=self._gpu.index)
            except DeviceError as error:
                raise NotRunError(error) from None
        if target is not None:
            build_engines(Bundle.open(folder), target)
        return Decoder(folder, self._device, backend=backend, warm_up=self._specimen.design == "attached")

    @contextmanager
    def _open_batch(self, backend: str, bundle: Bundle) -> Iterator[Batch]:
        """On a GPU every shape is captured at its first run, and a capture that fails is a finding."""
        slots = bundle.manifest.limits.batch_size
        with closing(first_working(bundle, self._device, backend, None, slots, partial(open_batch, bundle))) as batch:
            opened = batch.verifier.slots.backend
            if not isinstance(opened, GpuBackend):
                yield batch
                return
            with opened.replaying_at_once():
                yield batch
            expect(not opened.failed_captures, f"{opened.failed_captures} CUDA graphs could not be captured.")

    def _compare_windows(self, backend: str, folder: Path) -> None:
        bundle = Bundle.open(folder)
        with self._open_batch(backend, bundle) as batch:
            speech.check_windows(bundle, batch, self._checkpoint.model)

    def _compare_drafts(self, backend: str, folder: Path, drafter: Design) -> None:
        bundle = Bundle.open(folder)
        model = self._checkpoint.model
        with self._open_batch(backend, bundle) as batch:
            margins = drafter_margins(model, drafter, bundle.manifest, batch, models.sample_inputs(self._checkpoint))
        expect_near("drafter", margins, self._specimen.precision, of_drafter=True)

    def _time(self, backend: str, folder: Path) -> None:
        with self._open_batch(backend, Bundle.open(folder)) as batch:
            for timing in step_milliseconds(batch.verifier):
                self._examiner.evidence.steps.append(StepTime(backend, str(self._specimen), *timing))
