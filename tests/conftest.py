import functools
import io
import sys
from types import SimpleNamespace

import hypothesis
import pytest
import transformers
from support import tiny

from specdec import runtime
from specdec.cli.main import export_main, main
from specdec.export import export, exporter

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
hypothesis.settings.load_profile("seeded")
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    """Tiny models, their folders, bundles and decoders by kind, each made once. Tests must not change them."""
    root = tmp_path_factory.mktemp("zoo")
    model = functools.cache(tiny.make_model)

    @functools.cache
    def folder(kind):
        return tiny.save(model(kind), kind, root / kind)

    decoders = {}

    def bundle(kind, precision="fp32"):
        path = root / f"{kind}-{precision}"
        limits = {"max_source_length": 350, "max_target_length": 340, "max_batch_size": 6}
        return path if path.exists() else export(folder(kind), path, precision=precision, engines="none", **limits)

    def decoder(kind, precision="fp32"):
        if (kind, precision) not in decoders:
            decoders[kind, precision] = runtime.Decoder(bundle(kind, precision), device="cpu")
        return decoders[kind, precision]

    return SimpleNamespace(model=model, folder=folder, bundle=bundle, decoder=decoder)


@pytest.fixture(autouse=True)
def no_side_effects(request, monkeypatch, tmp_path_factory):
    """Keep out of the user's cache, and build no engines, which takes seconds, unless a test asks for them."""
    monkeypatch.setenv("SPECDEC_CACHE", str(tmp_path_factory.mktemp("cache")))
    if "auto_engines" not in request.fixturenames:
        monkeypatch.setattr(exporter, "is_installed", lambda kind: False)


@pytest.fixture
def auto_engines():
    pytest.importorskip("tensorrt_rtx")


@pytest.fixture
def machine(monkeypatch):
    """A stand-in GPU, with its driver, both TensorRTs and ONNX Runtime's CUDA provider. It must end with no leak."""
    pytest.importorskip("tensorrt_rtx")
    from support.standin import Machine

    installed = Machine(monkeypatch)
    yield installed
    installed.assert_clean()


@pytest.fixture
def cli(capsys, monkeypatch):
    """Run `specdec ...`, or `specdec-export ...` for "export", in this process."""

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
