"""Count what a GPU would be asked to do, from TensorRT-RTX's plan and from the calls that reach a null driver.

    PYTHONPATH=tests python benchmarks/gpu.py WORK --drafter model.pt

No kernel runs. model.pt is an attached drafter for t5-small.
"""

import argparse
import random
import shutil
from collections import Counter
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import NamedTuple

from support.drafting import batch_of, request_for
from support.null_gpu import journal
from support.plan import build_plans, bytes_moved

from specdec.engines.backends.gpu.memory import device_memory
from specdec.engines.backends.gpu.shapes import Buckets
from specdec.engines.bundle import Bundle
from specdec.engines.verifier.contract import Row
from specdec.engines.verifier.slots import Source

BATCH = 32
MIXED_STEPS = 8000
ENDLESS = {"eos_token_id": None, "forced_eos_token_id": None}


class Planned(NamedTuple):
    bytes_moved: list[int]  # by a plain step, and by a 5-wide one
    kernels: list[int]  # of the same two
    dequantizing: list[int]  # those of them that write a whole int8 matrix out in fp16
    memory: list[int]  # at three batch sizes


def planned(bundle: Path, source: int, position: int) -> Planned:
    engines, plans = build_plans(bundle)
    manifest = Bundle.open(bundle).manifest
    buckets = Buckets(manifest.graphs, manifest.limits, BATCH)
    steps = plans["verifier"][:2]
    moved = []
    for kernels, width in zip(steps, (1, 5), strict=True):
        sizes = {"batch": BATCH, "width": width, "source": source, "filled": position + width, "edits": 1}
        axes = {axis: buckets.fitting(axis, size) for axis, size in sizes.items()}
        moved.append(bytes_moved(kernels, manifest.graphs["verifier"], axes))
    dequantizing = [sum(kernel.dequantizes_a_matrix for kernel in kernels) for kernels in steps]
    memory = [device_memory(manifest, engines, batch).total for batch in (BATCH, 8, 1)]
    return Planned(moved, list(map(len, steps)), dequantizing, memory)


def zeros(length: int) -> dict[str, list[int]]:
    """The null driver writes zeros, so this source is copied from. Without the mask, T5's would all be padding."""
    return {"input_ids": [0] * length, "attention_mask": [1] * length}


def allocated(bundle: str, batch: int) -> int:
    """Measure the GPU memory on ONNX Runtime, after decoding the longest sources and outputs."""
    with journal.open_decoder(bundle, max_batch_size=batch) as decoder:
        limits = decoder.manifest.limits
        sources = [zeros(limits.source_length)] * batch
        decoder.generate_batch(sources, max_new_tokens=limits.target_length, draft_length=16, no_repeat_ngram_size=0)
        return sum(size for kind, size in journal.held(journal.take()).values() if kind == "allocate")


def a_step(bundle: str, options: dict) -> tuple[int, int]:
    """Count a step's synchronizations and downloaded bytes, for a single request."""
    journal.library().set_download_period(5)  # or every token would tie with every other
    with journal.open_decoder(bundle) as decoder:
        steps = []
        decoder.watch_steps(lambda _: steps.append(journal.take()))
        decoder.generate([5] * 48, max_new_tokens=40, **ENDLESS, **options)
    step = steps[4]
    return len(journal.named(step, "synchronize")), sum(entry.first for entry in journal.named(step, "download"))


def mixed_traffic(bundle: str) -> dict[str, int]:
    """Simulate 1 to 32 clients, with sources of 5 to 512 tokens, outputs of 5 to 200, and every draft length."""
    draw = random.Random(0)
    with journal.open_decoder(bundle) as decoder:
        running = batch_of(decoder)
        calls = Counter(entry.name for entry in journal.take())
        copied = 0
        for step in range(MIXED_STEPS):
            if step % 50 == 0:
                clients = draw.choice([1, 2, 3, 6, 12, 24, 32])
                draft_length = draw.choice([0, 4, 8, 16])
            while len(running.requests) < clients:
                source = zeros(min(5 + int(draw.lognormvariate(3.5, 1)), 512))
                tokens = min(5 + int(draw.lognormvariate(3.5, 0.8)), 200)
                running.join([request_for(decoder, source, max_new_tokens=tokens, draft_length=draft_length)])
            running.step()
            entries = journal.take()
            calls.update(entry.name for entry in entries)
            copied += sum(entry.first for entry in journal.named(entries, "copy_grid"))
        return {
            "shapes": len(running.verifier.slots.backend._launches),
            "captures": calls["create_graph"],
            "copied": copied,
        }


def host_milliseconds(bundle: str, batch: int, draft_length: int | str) -> float:
    """Time a whole step. The null driver returns only zeros, so every draft is accepted."""
    with journal.open_decoder(bundle) as decoder:
        running = batch_of(decoder)
        seconds = []
        for _ in range(50):
            options = {"max_new_tokens": 200, "draft_length": draft_length}
            running.join([request_for(decoder, [5 + row] * 48, **options) for row in range(batch)])
            for _ in range(20):
                start = perf_counter()
                running.step()
                seconds.append(perf_counter() - start)
                journal.take()
            running.abandon()
    return 1000 * median(seconds)


def torch_kernels(bundle: str) -> list[int]:
    """Count the captured kernels of a plain pass and a 5-wide one. This needs a CUDA build of PyTorch."""
    with journal.open_decoder(bundle, "torch") as decoder:
        verifier = batch_of(decoder).verifier
        verifier.encode([Source.of_tokens([5] * 48)] * BATCH, 0)
        counts = []
        for width in (1, 5):
            journal.take()
            verifier.verify([Row([7] * width, 30)] * BATCH)
            counts.append(sum(entry.captured for entry in journal.named(journal.take(), "kernel", "product", "copy")))
        return counts


def main() -> None:
    from support.null_gpu.build import TORCH_CUDA, NullGpu

    from specdec.export import export

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--drafter", required=True)
    args = parser.parse_args()
    models = {"bart": "facebook/bart-large-cnn", "t5": "google-t5/t5-small", "drafted": args.drafter}
    greedy = {"num_beams": 1}
    bart, t5, drafted = (
        export(model, args.work.absolute() / name, precision="fp16", engines="none", force=True, defaults=greedy)
        for name, model in models.items()
    )
    shutil.rmtree(args.work / "null", ignore_errors=True)
    null_gpu = NullGpu(args.work.absolute() / "null")

    (plain, wide), _, _, memory = planned(bart, source=1024, position=60)
    print(f"BART: a plain step moves {plain / 1e9:.2f} GB, a 5-wide one {wide / 1e9:.2f} GB: {wide / plain:.2f}x")
    print("BART's GB at batch 32, 8 and 1, with engines:", *(f"{each / 1e9:.2f}" for each in memory))
    print("  on ONNX Runtime:", *(f"{null_gpu.run(allocated, bart, batch) / 1e9:.2f}" for batch in (BATCH, 8, 1)))
    (plain, wide), kernels, _, _ = planned(t5, source=48, position=30)
    print(f"t5-small: a plain step moves {plain / 1e6:.0f} MB, a 5-wide one {wide / 1e6:.0f} MB; kernels: {kernels}")
    in_int8 = planned(export(models["t5"], args.work / "int8", precision="int8", engines="none", force=True), 48, 30)
    print(f"  kernels in int8: {in_int8.kernels}, of which {in_int8.dequantizing} dequantize a whole matrix")
    if TORCH_CUDA.exists():
        print(f"  kernels and copies on the torch back end: {null_gpu.run(torch_kernels, t5)}")
    manifest = Bundle.open(drafted).manifest
    shapes = Buckets(manifest.graphs, manifest.limits, BATCH, manifest.neural_drafter).usual(edits=1)
    print(f"  with the drafter, {len(shapes)} shapes to warm up")

    searches = {
        "greedy, attached drafter": (drafted, {"draft_length": 4}),
        "4 beams": (t5, {"num_beams": 4}),
        "sampled": (t5, {"do_sample": True, "draft_length": 0}),
        "logprobs": (t5, {"logprobs": True, "draft_length": 0}),
        "sampled, top_k=0": (t5, {"do_sample": True, "top_k": 0, "draft_length": 0}),
    }
    for name, (bundle, options) in searches.items():
        waits, nbytes = null_gpu.run(a_step, bundle, options)
        print(f"A step, {name}: {waits} synchronization, {nbytes:,} bytes to the host")
    counts = null_gpu.run(mixed_traffic, drafted)
    print(
        f"{MIXED_STEPS} mixed steps: {counts['shapes']} shapes, {counts['captures'] - counts['shapes']} prepared again"
    )
    print(f"  storing sources and moving caches copied {counts['copied'] / MIXED_STEPS / 1e6:.1f} MB per step")
    for batch, draft_length in ((1, 4), (BATCH, 0), (BATCH, 4), (BATCH, "auto")):
        times = sorted(null_gpu.run(host_milliseconds, drafted, batch, draft_length) for _ in range(5))
        spread = f"{times[0]:.2f} to {times[-1]:.2f}"
        print(f"Host time of a step at batch {batch}, draft length {draft_length}: {times[2]:.2f} ms ({spread})")


if __name__ == "__main__":
    main()
