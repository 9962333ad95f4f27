"""Whatever a program or a pass holds, the extension stays within its memory. `dev.py sanitize` shows if it does not."""

import json
import random
import shutil
from contextlib import closing

import pytest
from support import toy
from support.drafting import batch_of
from support.graphs import encode
from support.manifests import write_with_checksum
from support.native import need_kernels, rewrite

from specdec import runtime
from specdec.engines.backends.contract import Call
from specdec.engines.backends.native.backend import NativeBackend
from specdec.engines.bundle import Bundle
from specdec.engines.verifier.contract import Row
from specdec.engines.verifier.logits import TopWanted

CASES = [(design, "int8") for design in (*toy.DESIGNS, "autoregressive", "block")]
CASES += [("attached", "fp32"), ("block", "bf16")]
SOURCES = [[5, 6, 7, 2], [9] * 20, [8, 2]]


@pytest.fixture(autouse=True)
def kernels():
    need_kernels()


def decode(folder):
    with runtime.Decoder(folder, backend="native-cpu") as decoder:
        decoder.generate_batch(SOURCES, draft_length=3, max_new_tokens=5)


def first(program, op):
    return next(instruction for instruction in program["instructions"] if instruction["op"] == op)


@pytest.mark.parametrize(
    ("op", "change", "message"),
    [
        ("linear", {"weights": 1 << 40}, "a tensor lies outside the weights file"),
        ("linear", {"scales": -4}, "a tensor lies outside the weights file"),
        ("linear", {"width": 0}, "width is 0, outside 1 to"),
        ("linear", {"width": 1 << 70}, "width is missing or of the wrong type"),
        ("linear", {"input": "v999"}, "input names no earlier value"),
        ("linear", {"activation": "tanh"}, "the activation is unknown"),
        ("linear", {"dropout": 0.1}, "the field dropout is unknown"),
        ("linear", {"op": "convolve"}, "the operation convolve is unknown"),
        ("linear", {"width": None}, "Expected `int | float | str`"),
        ("attend_output", {"cache": "other"}, "the unknown cache 'other'"),
        ("attend_output", {"heads": 3}, "the width of input is"),
        ("attend_source", {"heads": 1, "head_size": 16}, "give one cache different shapes"),
    ],
)
def test_a_wrong_instruction_is_refused_at_load_by_name(drafting, tmp_path, op, change, message):
    assert_refused(drafting("attached"), tmp_path, op, change, message)


@pytest.mark.parametrize(
    ("op", "change", "message"),
    [
        ("linear", {"weights": 1 << 40}, "a tensor lies outside the weights file"),
        ("linear", {"width": 1 << 24}, "a tensor lies outside the weights file"),
        ("linear", {"type": "float64"}, "the type of the weights is unknown"),
        ("linear", {"scales": 0}, "the field scales is unknown"),
        ("lookup", {"rows": 1 << 24}, "a tensor lies outside the weights file"),
        ("screened_head", {"transposed": 2}, "transposed is 2, outside 0 to 1"),
        ("attend_source", {"shrink": 1.0}, "give one cache different shapes"),
        ("screened_head", {"type": "bfloat16"}, "does not reproduce its stored examples"),
    ],
)
def test_a_wrong_instruction_for_floats_is_refused_at_load_by_name(drafting, tmp_path, op, change, message):
    assert_refused(drafting("attached", "fp32"), tmp_path, op, change, message)


def assert_refused(bundle, tmp_path, op, change, message):
    folder = shutil.copytree(bundle, tmp_path / "bundle")
    program = json.loads((folder / "verifier.native.json").read_text())
    first(program, op).update(change)
    rewrite(folder, "verifier.native.json", program)
    with pytest.raises(runtime.BundleError) as refusal:
        decode(folder)
    assert message in str(refusal.value) and "export it again" in str(refusal.value).lower()


@pytest.mark.parametrize("key", ["tokens", "widths", "positions"])
def test_a_program_whose_rows_come_from_the_wrong_tensor_is_refused(drafting, tmp_path, key):
    folder = shutil.copytree(drafting("heads"), tmp_path / "bundle")
    rewrite(folder, "encoder.native.json", json.loads((folder / "encoder.native.json").read_text()) | {key: "absent"})
    with pytest.raises(runtime.DeviceError, match="no tensor absent"):
        decode(folder)


@pytest.mark.parametrize(
    ("tensor", "change", "message"),
    [
        ("scores", {"aliases": "edit_ids"}, "two tensors share their memory"),
        ("logits", {"shape": ["tokens", 3]}, "the tensor logits is too small"),
        ("logits", {"shape": ["tokens", -3]}, "are damaged"),
    ],
)
def test_a_manifest_with_a_wrong_tensor_is_refused(drafting, tmp_path, tensor, change, message):
    folder = shutil.copytree(drafting("heads"), tmp_path / "bundle")
    manifest = json.loads((folder / "manifest.json").read_text())
    outputs = manifest["other_graphs"]["native"]["verifier"]["outputs"]
    next(spec for spec in outputs if spec["name"] == tensor).update(change)
    write_with_checksum(folder, manifest)
    with pytest.raises(runtime.SpecDecError, match=message):
        decode(folder)


@pytest.mark.parametrize(("design", "precision"), CASES)
def test_a_program_with_any_field_changed_runs_or_is_refused(drafting, tmp_path, design, precision):
    folder, draw, refused = shutil.copytree(drafting(design, precision), tmp_path / "bundle"), random.Random(0), []
    for file in sorted(folder.glob("*.native.json" if design == "attached" else "drafter*.native.json")):
        text = file.read_text()
        instructions = json.loads(text)["instructions"]
        names = sorted({value for each in instructions for value in each.values() if isinstance(value, str)})
        places = {(each["op"], key): index for index, each in enumerate(instructions) for key in each}
        for (_, key), index in places.items():
            old = instructions[index][key]
            others = draw.sample(names, 2) if isinstance(old, str) else [old + 1, draw.choice([-1, old * 9, 1 << 24])]
            for new in others:
                program = json.loads(text)
                program["instructions"][index][key] = new
                rewrite(folder, file.name, program)
                try:
                    decode(folder)
                except (runtime.BundleError, runtime.DeviceError):
                    refused.append(key)
        rewrite(folder, file.name, json.loads(text))
    assert {"input", "weights", "width", "op"} <= set(refused)
    decode(folder)


@pytest.mark.parametrize(("design", "precision"), CASES)
def test_a_pass_with_any_index_changed_runs_or_is_refused(drafting, monkeypatch, design, precision):
    with runtime.Decoder(drafting(design, precision), backend="native-cpu") as decoder:
        backend, refused, tried = batch_of(decoder).verifier.slots.backend, set(), set()
        bind = backend.bind
        batch_of(decoder).planner.chained = None  # so that each program has a call of its own

        def meddling(graph, axes, first_slot=0):
            call = bind(graph, axes, first_slot)

            def run():
                indices = [spec.name for spec in backend.graphs[graph].inputs if spec.dtype == "int32"]
                for name in indices if graph not in tried else ():
                    array = call.host[name].reshape(-1)
                    kept = array[-1]
                    for value in (-(2**31), -1, 0, kept + 1, 28, 29, 33, 10**6, 2**31 - 1):
                        array[-1] = value
                        try:
                            call.run()
                        except runtime.DeviceError:
                            refused.add((graph, name))
                    array[-1] = kept
                tried.add(graph)
                call.run()

            return Call(call.host, run)

        monkeypatch.setattr(backend, "bind", meddling)
        decoder.generate_batch(SOURCES, draft_length=3, max_new_tokens=5)
    assert tried == set(backend.graphs) == {graph for graph, _ in refused}
    checked = {name for graph, name in refused if graph == "verifier"}
    assert checked == {"ids", "widths", "positions", "source_lengths", "edit_counts"}


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_edits_slots_and_copies_outside_their_bounds_are_refused(drafting, precision):
    with runtime.Decoder(drafting("heads", precision), backend="native-cpu") as decoder:
        verifier, vocabulary = batch_of(decoder).verifier, decoder.manifest.model.vocab_size
        encode(verifier, [SOURCES[0]])
        for row in (Row([1], 0, [{vocabulary: 2.0}]), Row([1], 0, top=TopWanted(2, {-1: 0.0}))):
            with pytest.raises(runtime.DeviceError, match="an edited token is"):
                verifier.verify([row])
        with pytest.raises(runtime.DeviceError, match="factor is negative"):
            verifier.verify([Row([1], 0, [{5: -1.0}])])
    with closing(NativeBackend(Bundle.open(drafting("heads")), threads=1, slots=2)) as backend:
        for first_slot in (-1, 2):
            with pytest.raises(runtime.DeviceError, match="slot"):
                backend.bind("encoder", {"batch": 1, "sources_tokens": 1}, first_slot).run()
        for old, new, length in ((0, 2, 1), (-1, 0, 1), (0, 1, 30), (0, 1, -1)):
            with pytest.raises(runtime.DeviceError, match="outside 0 to"):
                backend.copy_slot(old, new, {"self": length})


def test_a_chained_drafter_with_too_few_rows_is_refused(drafting):
    with runtime.Decoder(drafting("attached"), backend="native-cpu") as decoder:
        verifier = batch_of(decoder).verifier
        encode(verifier, SOURCES)
        verifier.chain_drafter(verifier.bind_drafter([0], 2))
        with pytest.raises(runtime.DeviceError, match="is too small"):
            verifier.verify([Row([1], 0)] * len(SOURCES))
