"""What training does differently for a GPU, as far as that shows without one."""

from contextlib import ExitStack
from unittest.mock import Mock

import pytest
import torch
import transformers
from support import tiny, toy
from torch.utils._python_dispatch import TorchDispatchMode

from specdec import runtime
from specdec.export.checkpoints.checkpoint import read_checkpoint
from specdec.export.drafters.designs import TRAINED
from specdec.export.training.corpus import Corpus
from specdec.export.training.distillation import TextDistiller
from specdec.export.training.learner import Learner, _batch_tokens

PAIRS = [(source, list(range(10, 26))) for source in tiny.sources(6)]
GPU = torch.device("cuda", 0)


class Reads(TorchDispatchMode):
    """Notes the operations for which a GPU's host would have to wait."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        name = function.overloadpacket.__name__
        has_mask = name == "index" and any(getattr(index, "dtype", None) == torch.bool for index in arguments[1])
        if has_mask or name in ("_local_scalar_dense", "nonzero", "isin", "_unique2", "masked_select"):
            self.found.append(name)
        return function(*arguments, **keywords or {})


def new_learner(zoo, design):
    checkpoint = read_checkpoint(str(zoo.folder("t5")))
    config = TRAINED[design].default_config(design, checkpoint.model, extras=8)
    drafter = TRAINED[design](checkpoint.model, config, torch.arange(100), filler=0)
    return Learner(checkpoint, drafter, torch.device("cpu"), PAIRS)


@pytest.mark.parametrize("design", toy.DESIGNS)
def test_an_update_reads_no_value_back(zoo, design):
    learner = new_learner(zoo, design)
    learner.step(learner.trace(PAIRS), 0.5)  # the first also finds the optimizer's axes
    with Reads() as reads:
        learner.step(learner.trace(PAIRS), 0.5)
    assert reads.found == []


def test_a_loss_that_overflows_leaves_the_weights_finite(zoo):
    learner = new_learner(zoo, "attached")
    batch = learner.trace(PAIRS)
    batch.trace.final[0, 0] = torch.nan
    learner.step(batch, 0.5)
    assert all(weight.isfinite().all() for weight in learner.drafter.parameters())


@pytest.mark.parametrize(("gibibytes", "width", "tokens"), [(78, 512, 20160), (78, 1024, 10080), (6, 256, 1260)])
def test_a_batch_grows_with_the_gpus_memory_and_shrinks_with_the_model(monkeypatch, gibibytes, width, tokens):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: Mock(total_memory=gibibytes << 30))
    assert _batch_tokens(GPU, width) == tokens


@pytest.fixture
def open_distiller(lab, machine, tmp_path, monkeypatch):
    with ExitStack() as stack:

        def open_(free):
            monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free, free))
            opened, corpus = TextDistiller(str(lab.texts), "auto", None, stack), Corpus(tmp_path, {})
            opened.open(read_checkpoint(str(lab.model("bart"))), "", corpus, GPU)
            return opened, corpus

        yield open_


def test_a_gpu_distils_in_fp16_with_as_large_a_batch_as_fits(open_distiller, machine, lab):
    machine.ort.available = False
    machine.add_torch()
    opened, corpus = open_distiller(free=200 << 20)
    decoder = opened._decoder
    assert (decoder.device, decoder.manifest.precision) == ("cuda:0", "fp16")
    assert decoder.max_batch_size < decoder.manifest.limits.batch_size == 256
    opened.distil(200, seconds=600)
    assert len(corpus) == 200
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(lab.model("bart"))
    for source, output in corpus.held_out()[:5]:
        assert output == tiny.greedy(model, source)


@pytest.mark.skipif(torch.version.cuda is not None, reason="needs a build of torch without CUDA")
def test_a_gpu_that_cannot_distil_is_an_error_and_never_the_cpu(open_distiller, machine):
    machine.ort.available = False
    with pytest.raises(runtime.DeviceError, match=r"(?s)Distillation cannot run on cuda:0.*--device cpu"):
        open_distiller(free=200 << 20)
