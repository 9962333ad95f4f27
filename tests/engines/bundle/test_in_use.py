"""Another model is copied over a bundle while a Decoder has it open."""

import os
import shutil

import pytest
from support import tiny
from support.service import serving

from specdec import runtime
from specdec.runtime import decoder as decoder_module

SOURCES = [*tiny.sources(3), [*range(3, 250), 1]]  # the last has tokens that no earlier request has read
OPTIONS = {"max_new_tokens": 5, "no_repeat_ngram_size": 1}


def write_over(bundle, how):
    """As `cp -p` does with a fine-tuned model: the file's size and time stay the same."""
    weights = bundle / "weights.bin"
    status, content = weights.stat(), weights.read_bytes()
    weights.write_bytes({"another model": content[64:] + content[:64], "the same": content, "nothing yet": b""}[how])
    os.utime(weights, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("how", ["another model", "the same", "nothing yet"])
@pytest.mark.parametrize("precision", ["fp32", "int8"])
@pytest.mark.parametrize("backend", ["native-cpu", "onnxruntime-cpu", "torch"])
def test_it_gives_its_own_output_or_raises_and_is_unhealthy(zoo, tmp_path, backend, precision, how):
    bundle = shutil.copytree(zoo.bundle("t5-v1.1", precision), tmp_path / "live")
    with runtime.Decoder(zoo.bundle("t5-v1.1", precision), "cpu", backend=backend) as untouched:
        expected = [untouched.generate(source, **OPTIONS).token_ids for source in SOURCES]
    with runtime.Decoder(bundle, "cpu", backend=backend) as decoder:
        decoder.generate(SOURCES[0], **OPTIONS)
        write_over(bundle, how)
        failures = 0
        for source, ids in zip(SOURCES[::-1], expected[::-1], strict=True):
            try:
                assert decoder.generate(source, **OPTIONS).token_ids == ids
            except runtime.DeviceError as error:
                assert "written over while in use. Restart" in str(error)
                failures += 1
        assert decoder.status.healthy == (failures == 0)
        assert failures == 0 or (how != "the same" and backend != "torch")


def test_a_server_then_fails_its_probes(zoo, tmp_path):
    bundle = shutil.copytree(zoo.bundle("t5-v1.1"), tmp_path / "live")
    with serving(bundle) as service:
        write_over(bundle, "another model")
        assert service.http.post("/generate", json={"text": SOURCES[-1]}).status_code == 500
        assert [service.http.get(probe).status_code for probe in ("/health", "/ready")] == [503, 503]


def test_a_bundle_that_is_replaced_by_renaming_goes_on_serving(zoo, tmp_path):
    bundle = shutil.copytree(zoo.bundle("t5-v1.1"), tmp_path / "live")
    with runtime.Decoder(bundle, "cpu") as decoder:
        shutil.rmtree(bundle.rename(tmp_path / "old"))
        shutil.copytree(zoo.bundle("bart"), bundle)
        expected = zoo.decoder("t5-v1.1").generate(SOURCES[-1], **OPTIONS)
        assert decoder.generate(SOURCES[-1], **OPTIONS).token_ids == expected.token_ids


def test_a_copy_during_the_load_is_noticed(zoo, tmp_path, monkeypatch):
    bundle, open_batch = shutil.copytree(zoo.bundle("t5-v1.1"), tmp_path / "live"), decoder_module.open_batch

    def open_and_copy(*arguments, **settings):
        batch = open_batch(*arguments, **settings)
        shutil.copyfile(zoo.bundle("bart") / "weights.bin", bundle / "weights.bin")
        return batch

    monkeypatch.setattr(decoder_module, "open_batch", open_and_copy)
    with pytest.raises(runtime.BundleError, match="changed while it was being loaded"):
        runtime.Decoder(bundle, "cpu")
