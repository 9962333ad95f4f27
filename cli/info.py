"""Describe a bundle and check its files, or describe a trained drafter."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

import msgspec

from specdec.engines.backends.gpu.memory import device_memory, gigabytes
from specdec.engines.backends.gpu.opening import TORCH
from specdec.engines.backends.gpu.ort_cuda_runner import OrtCudaRunner
from specdec.engines.building.targets import describe, install_line
from specdec.engines.bundle import Bundle
from specdec.engines.bundle.manifest import EngineSet, Limits, Manifest, SpeechInfo
from specdec.engines.verifier.slots import FRAMES_A_POSITION
from specdec.runtime.options import bundle_defaults
from specdec.runtime.speech.audio import LONGEST_HOURS
from specdec.runtime.speech.features import FRAMES_A_SECOND

_NEXT_LINE = "\n" + " " * 11


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("bundle", metavar="BUNDLE", help="or a file that specdec train wrote")
    parser.add_argument("--json", action="store_true", help="print the whole manifest")


def run(args: Namespace) -> int:
    path = Path(args.bundle)
    if path.is_file() and path.suffix != ".json" and _print_drafter(path, args.json):
        return 0
    bundle = Bundle.open(args.bundle)
    manifest = bundle.manifest
    for name in manifest.files:
        bundle.checked(name)
    if args.json:
        _print_json(manifest)
        return 0
    limits = manifest.limits
    model = manifest.model
    defaults = bundle_defaults(manifest)
    beams = f" (the checkpoint asks for {manifest.checkpoint_beams} beams)" if manifest.checkpoint_beams > 1 else ""
    drafter = f"{manifest.neural_drafter.design} and copy" if manifest.neural_drafter else manifest.drafter
    score = manifest.neural_drafter.score if manifest.neural_drafter else None
    install = _NEXT_LINE.join(dict.fromkeys(map(install_line, manifest.engines)))
    rows = {
        "Model": f"{model.name} ({model.family}, {model.parameters:,} parameters, {model.vocab_size:,} tokens)",
        **({"Commit": model.commit} if model.commit else {}),
        "Precision": manifest.precision,
        "Drafter": f"{drafter}, draft lengths {', '.join(map(str, limits.draft_lengths))}",
        **({"Score": str(score)} if score else {}),
        "Limits": f"{limits.source_length} source tokens, {limits.target_length} new, batch {limits.batch_size}",
        "Search": f"{_search(defaults)} by default{beams}",
        "Defaults": ", ".join(f"{name}={value!r:.60}" for name, value in defaults.items()) or "none",
        "Input": "text or token ids" if manifest.tokenizer else "token ids only",
        **({"Languages": " ".join(manifest.languages.codes)} if manifest.languages else {}),
        "Engines": _NEXT_LINE.join(map(describe, manifest.engines)) or "none",
        **({"Install": install} if install else {}),
        "GPU memory": _NEXT_LINE.join(_memory(manifest, engines) for engines in (*manifest.engines, None)),
        "Files": f"{sum(file.size for file in manifest.files.values()) / 1e6:,.1f} MB, checksums match",
        "Format": f"version {manifest.format_version}",
    }
    _print_rows(rows if manifest.speech is None else rows | _speech_rows(manifest.speech, limits))
    return 0


def _speech_rows(speech: SpeechInfo, limits: Limits) -> dict[str, str]:
    seconds = FRAMES_A_POSITION * limits.source_length / FRAMES_A_SECOND
    return {
        "Limits": f"{LONGEST_HOURS} hours, {limits.target_length} tokens a window, batch {limits.batch_size}",
        "Input": f"audio, in windows of {seconds:g} s with {speech.bins} mel bins",
        "Languages": " ".join(speech.languages) or "en",
    }


def _search(defaults: dict[str, Any]) -> str:
    if (beams := defaults.get("num_beams") or 1) > 1:
        return f"{beams} beams"
    return "sampling" if defaults.get("do_sample") else "greedy"


def _print_drafter(path: Path, as_json: bool) -> bool:
    """Returns whether the file is one."""
    from specdec.export.drafters.file import read_drafter_file

    found = read_drafter_file(path)
    if found is None:
        return False
    description, _ = found
    if as_json:
        _print_json(description)
        return True
    rows = {
        "Model": description.verifier.name,
        "Drafter": description.config.design,
        "Score": str(description.score),
        "Prefix": repr(description.prefix),
        "Format": f"drafter, version {description.format_version}",
    }
    _print_rows(rows)
    return True


def _print_json(description: msgspec.Struct) -> None:
    print(msgspec.json.format(msgspec.json.encode(description)).decode())


def _print_rows(rows: dict[str, str]) -> None:
    for label, value in rows.items():
        print(f"{label:<10} {value}")


def _memory(manifest: Manifest, engines: EngineSet | None) -> str:
    sizes = [
        f"{gigabytes(device_memory(manifest, engines, batch).total)} at batch {batch}"
        for batch in dict.fromkeys((manifest.limits.batch_size, 1))
    ]
    backend = f"{engines.kind} ({', '.join(engines.capabilities)})" if engines else f"{OrtCudaRunner.name} or {TORCH}"
    return f"about {' and '.join(sizes)} with {backend}"
