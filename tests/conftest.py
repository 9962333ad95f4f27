"""The fixtures that all tests share. Each model, drafter and bundle is made once, for both test processes."""

import functools
import gc
import io
import os
import shutil
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import hypothesis
import pytest
import safetensors.torch
import transformers
from filelock import FileLock
from support import fairseq_files, native, speech, tiny, toy

from specdec import runtime
from specdec.cli.main import export_main, main
from specdec.engines.backends.choice import CPU_BACKENDS, GPU_RUNNERS
from specdec.engines.backends.gpu.opening import TORCH, require_torch
from specdec.engines.backends.gpu.ort_cuda_runner import PROVIDER, OrtCudaRunner
from specdec.engines.backends.ort_session import ort
from specdec.engines.building import targets
from specdec.engines.building.build import build_engines
from specdec.engines.bundle import Bundle
from specdec.engines.cuda import find_gpu
from specdec.export import export, exporter
from specdec.export.training.train import train

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
hypothesis.settings.load_profile("seeded")
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def pytest_collection_finish():
    """Every check for leaks runs the garbage collector. Freezing the imported objects makes each run quick."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def one_thread_by_default():
    """Let this process see one core, so that a Decoder or an export has one thread unless a test asks for more.

    The other test process needs the other core, and threads that wait for each other would spin on it.
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "sched_getaffinity", lambda pid: {0}, raising=False)
        yield


@pytest.fixture(scope="session")
def made_once(tmp_path_factory, worker_id):
    """`made_once(name, make)` returns a path. The first test process that asks for it calls `make(path)`."""
    own = tmp_path_factory.getbasetemp()
    root = (own if worker_id == "master" else own.parent) / "made-once"
    root.mkdir(exist_ok=True)

    def once(name, make):
        with FileLock(root / f"{name}.lock"):
            if not (root / name).exists():
                make(root / name)
        return root / name

    return once


@pytest.fixture(scope="session")
def zoo(made_once):
    """Tiny random text models, with their folders, bundles and Decoders, by kind. Tests must not change them.

    An fp32 bundle gives transformers' ids.
    """
    model = functools.cache(tiny.make_model)
    open_once = functools.cache(functools.partial(runtime.Decoder, device="cpu"))

    def folder(kind):
        return made_once(kind, lambda path: tiny.save(model(kind), kind, path))

    def bundle(kind, precision="fp32"):
        limits = {"max_source_length": 350, "max_target_length": 340, "max_batch_size": 6}
        make = functools.partial(export, folder(kind), precision=precision, engines="none", **limits)
        return made_once(f"{kind}-{precision}", make)

    def decoder(kind, precision="fp32"):
        return open_once(bundle(kind, precision))

    return SimpleNamespace(model=model, folder=folder, bundle=bundle, decoder=decoder)


@pytest.fixture(scope="session")
def lab(made_once):
    """Models that have learnt the toy task, with trained drafters and their bundles."""
    texts = made_once("toy-texts", lambda path: path.write_text("\n".join(toy.TEXTS)))

    def model(kind):
        return made_once(f"toy-{kind}", functools.partial(toy.toy_model, kind))

    def drafter(kind, design):
        verifier = model(kind)
        data = verifier.with_name(f"{kind}.data")
        make = functools.partial(train, verifier, texts, design=design, max_steps=80, data=data, device="cpu")
        small_batches = mock.patch("specdec.export.training.learner._CPU_BATCH_TOKENS", 240)  # enough for the toy task
        with FileLock(f"{data}.lock"), small_batches:  # the designs share their distilled data
            return made_once(f"toy-{kind}-{design}.pt", make)

    def bundle(kind, design, precision):
        make = functools.partial(export, drafter(kind, design), precision=precision, engines="none", **toy.LIMITS)
        return made_once(f"toy-{kind}-{design}-{precision}", make)

    return SimpleNamespace(texts=texts, model=model, drafter=drafter, bundle=bundle)


@pytest.fixture(scope="session")
def whisper(made_once):
    """Like `zoo`, for tiny random Whisper models. The kind "small" also has trained drafters.

    Their bundles have voice detection off by default, since the tests' sounds are chords.
    """
    model = functools.cache(speech.make_model)
    open_once = functools.cache(functools.partial(runtime.Decoder, device="cpu"))

    def folder(kind="small"):
        return made_once(f"whisper-{kind}", lambda path: speech.save(model(kind), kind, path))

    def record(path):
        path.mkdir()
        for number in range(12):
            speech.write_audio(path / f"{number}.wav", speech.sound(7.3, seed=100 + number))

    def drafter(design):
        make = functools.partial(train, folder(), recordings(), design=design, max_steps=40, device="cpu")
        return made_once(f"whisper-{design}.pt", make)

    def recordings():
        return made_once("recordings", record)

    def bundle(precision="fp32", design="copy", kind="small"):
        named = {"copy": "copy", "autoregressive": folder(kind)}.get(design) or drafter(design)
        limits = {"max_batch_size": 6, "draft_lengths": [4], "defaults": {"vad_filter": False}}
        make = functools.partial(export, folder(kind), drafter=named, precision=precision, engines="none", **limits)
        return made_once(f"whisper-{kind}-{design}-{precision}", make)

    def decoder(*arguments):
        return open_once(bundle(*arguments))

    return SimpleNamespace(
        model=model, folder=folder, recordings=recordings, drafter=drafter, bundle=bundle, decoder=decoder
    )


@pytest.fixture
def full_temporary_folder(monkeypatch):
    """Every temporary file is /dev/full, on which a write fails as it does on a full disk."""
    if not Path("/dev/full").exists():
        pytest.skip("needs /dev/full")
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **_: Path("/dev/full").open("w+b"))  # noqa: SIM115


@pytest.fixture(scope="session")
def pair(tmp_path_factory):
    """A fairseq verifier, and a drafter for it in the SpecDec authors' format."""
    return fairseq_files.write_pair(tmp_path_factory.mktemp("pair"))


@pytest.fixture(scope="session")
def designs(zoo, lab, pair, made_once):
    """`designs(design, precision)` returns a small bundle with that design of drafter."""

    def with_another_encoder(path):
        """Copy the model, and change its encoder too little to change any draft."""
        weights = shutil.copytree(zoo.folder("bart"), path) / "model.safetensors"
        tensors = safetensors.torch.load(weights.read_bytes())
        tensors["model.encoder.layers.0.fc2.bias"][0] += 1e-6
        safetensors.torch.save_file(tensors, weights, {"format": "pt"})

    def bundle(design, precision):
        if design == "autoregressive":
            model, drafter = zoo.folder("bart"), made_once("bart with another encoder", with_another_encoder)
        elif design in toy.DESIGNS:
            model = drafter = lab.drafter("t5-v1.1", design)
        elif design == "block":
            model, drafter, *_ = pair
        else:
            model = zoo.folder("bart")
            drafter = model if design == "shared encoder" else design
        limits = toy.LIMITS | {"draft_lengths": [4]}
        make = functools.partial(export, model, drafter=drafter, precision=precision, engines="none", **limits)
        return made_once(f"design-{design}-{precision}", make)

    return bundle


@pytest.fixture(scope="session")
def t5_small(made_once):
    """A bundle of the real t5-small, which translates English to German. A test that uses it needs the mark `hub`."""
    make = functools.partial(export, "google-t5/t5-small", prefix="translate English to German: ", engines="none")
    return made_once("t5-small", make)


@pytest.fixture(scope="session")
def whisper_tiny(made_once):
    """An int8 bundle of the real whisper-tiny. A test that uses it needs the mark `hub`."""
    return made_once("whisper-tiny", functools.partial(export, "openai/whisper-tiny", precision="int8", engines="none"))


@pytest.fixture(autouse=True)
def no_side_effects(request, monkeypatch, tmp_path_factory):
    """Keep out of the user's cache folder. Building engines takes seconds, so export builds none by default."""
    # mktemp would list every earlier test's folder to number this one.
    monkeypatch.setenv("SPECDEC_CACHE", tempfile.mkdtemp(prefix="cache-", dir=tmp_path_factory.getbasetemp()))
    if "auto_engines" not in request.fixturenames:
        monkeypatch.setattr(exporter, "is_installed", lambda kind: False)


@pytest.fixture
def auto_engines():
    """Let export build TensorRT-RTX engines, as it does outside the tests."""
    pytest.importorskip("tensorrt_rtx")


@pytest.fixture
def machine(monkeypatch):
    """A stand-in GPU, with its driver, both TensorRTs and ONNX Runtime's CUDA provider. A leak fails the test."""
    pytest.importorskip("tensorrt_rtx")
    from support.standin import Machine

    installed = Machine(monkeypatch)
    yield installed
    installed.assert_clean()


BACKENDS = [
    *(pytest.param((name, "cpu"), id=name) for name in (*CPU_BACKENDS, TORCH)),
    *(pytest.param((name, "stand-in"), id=f"stand-in {name}") for name in GPU_RUNNERS if name != TORCH),
    *(pytest.param((name, "real"), id=f"real {name}", marks=pytest.mark.gpu) for name in GPU_RUNNERS),
]


@pytest.fixture(params=BACKENDS)
def open_decoder(request, tmp_path):
    """`open_decoder(bundle)` opens it on each back end in turn: on the CPU, on the stand-in, and on a real GPU."""
    name, where = request.param
    device = "cpu" if where == "cpu" else "cuda:0"
    if where == "real":
        try:
            gpu = find_gpu()
            if name == TORCH:
                require_torch(gpu)
        except runtime.DeviceError as error:
            pytest.skip(str(error))
        if name == OrtCudaRunner.name and PROVIDER not in ort.get_available_providers():
            pytest.skip("this ONNX Runtime has no CUDA provider")
    machine = request.getfixturevalue("machine") if where == "stand-in" else None

    def open_(bundle, **options):
        precision = Bundle.open(bundle).manifest.precision
        if name == "native-cpu":
            native.need_kernels()
        if name in targets.KINDS:
            bundle = shutil.copytree(bundle, tmp_path / f"with engines {bundle.name}")
            if machine:
                machine.add_engines(bundle, name)
            else:
                try:
                    target = targets.choose_target(name, precision)
                except runtime.SpecDecError as error:
                    pytest.skip(str(error))
                build_engines(Bundle.open(bundle), target)
        decoder = opened.enter_context(runtime.Decoder(bundle, device, backend=name, **options))
        assert (decoder.backend, decoder.device) == (name, device)
        return decoder

    with ExitStack() as opened:
        yield open_


@pytest.fixture
def cli(capsys, monkeypatch):
    """`cli(*arguments)` runs `specdec` in this process, or `specdec-export` if the first argument is "export"."""

    def run(*arguments, stdin=b""):
        capsys.readouterr()
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        words = [str(argument) for argument in arguments]
        try:
            status = export_main(words[1:]) if words[:1] == ["export"] else main(words)
        except SystemExit as stop:
            status = stop.code
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run
