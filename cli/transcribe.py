"""Transcribe recordings with a speech model, into text, subtitles or JSON."""

import json
import logging
import os
import sys
from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, BinaryIO, get_args

from specdec.cli import arguments
from specdec.cli.arguments import UsageError
from specdec.cli.options import add_speech_options, request_options
from specdec.engines.atomic import replacing
from specdec.engines.bundle import Bundle
from specdec.runtime import Decoder, InputError, RequestTimeoutError, SpecDecError
from specdec.runtime.calls import SegmentStream
from specdec.runtime.records.files import standard_input
from specdec.runtime.speech.formats import TextFormat, as_plain_values, lines_of

log = logging.getLogger("specdec")

_FORMATS = (*get_args(TextFormat), "json")


def add_arguments(parser: ArgumentParser) -> None:
    arguments.add_device(parser, batch_size=1)
    add = parser.add_argument
    add("files", nargs="+", metavar="FILE", help="audio or video in any common format; - for standard input")
    add("--output-format", choices=_FORMATS, help="default: by the suffix of -o, or txt")
    add(
        "-o", "--output", default="-", metavar="PATH", help="a file, or a folder for several (default: standard output)"
    )
    add_speech_options(parser)


def run(args: Namespace) -> int:
    manifest = Bundle.open(args.bundle).manifest
    if manifest.speech is None:
        raise UsageError(f"{args.bundle} is a model of text. Use specdec run, or export a Whisper model")
    options, _ = request_options(args)
    for name in args.files:
        if name != "-" and (Path(name).is_dir() or not Path(name).exists()):
            raise InputError(f"There is no file at {name}. Name each recording; for a folder's, write FOLDER/*.")
    suffix = Path(args.output).suffix.lower().removeprefix(".")
    kind = args.output_format or (suffix if suffix in _FORMATS else "txt")
    outputs = _outputs(args.files, args.output, kind)

    failures = 0
    with arguments.open_decoder(args) as decoder:
        log.info("Transcribing on %s with %s", decoder.device, decoder.backend)
        for name, output in zip(args.files, outputs, strict=True):
            try:
                _transcribe(decoder, name, output, kind, options)
            except (InputError, RequestTimeoutError) as error:
                if len(args.files) == 1:
                    raise
                log.error("%s", error if name in str(error) else f"{name}: {error}")
                failures += 1
    if failures:
        raise SpecDecError(f"{failures} of {len(args.files)} recordings failed, for the causes that are named above.")
    return 0


def _outputs(files: list[str], given: str, kind: str) -> list[Path | None]:
    """One for each recording. None is standard output."""
    if given == "-":
        if len(files) > 1 and kind in ("srt", "vtt"):
            raise UsageError("each recording needs a subtitle file of its own. Name a folder with -o")
        return [None] * len(files)
    path = Path(given)
    if len(files) == 1 and not path.is_dir() and not given.endswith(("/", os.sep)):
        outputs = [path]
    elif not path.is_dir() and (path.exists() or path.suffix.lower().removeprefix(".") in _FORMATS):
        raise UsageError(f"-o {given} is one file, and there are several recordings. Name a folder")
    else:
        outputs = [path / f"{'stdin' if name == '-' else Path(name).stem}.{kind}" for name in files]
    for output, count in Counter(str(output).casefold() for output in outputs).items():
        if count > 1:
            raise UsageError(f"several recordings would be written to {output}. Rename one, or run them apart")
    if taken := {output.resolve() for output in outputs} & {Path(name).resolve() for name in files}:
        raise UsageError(f"{min(taken)} is a recording, and would be lost. Choose another -o")
    outputs[0].parent.mkdir(parents=True, exist_ok=True)
    return list(outputs)


def _transcribe(decoder: Decoder, name: str, output: Path | None, kind: Any, options: dict[str, Any]) -> None:
    audio = standard_input() if name == "-" else name
    with _writing(output) as file, decoder.transcribe_iter(audio, **options) as segments:
        log.info("%s: %.1f s", name, segments.duration)
        for piece in _json(name, segments) if kind == "json" else lines_of(segments, kind):
            file.write(piece.encode(errors="backslashreplace"))
            file.flush()
        transcript = segments.finish()
    if not transcript.text.strip():
        log.warning("%s: no speech was found.", name)
    elif "language" not in options and transcript.language_probability < 1:
        log.info("Its language was taken for %s (%.0f%%)", transcript.language, 100 * transcript.language_probability)
    for segment in transcript.segments:
        if segment.finish_reason == "length":
            log.warning("%s: the limit on tokens cut off the text after %.1f s.", name, segment.start)


def _json(name: str, segments: SegmentStream) -> Iterator[str]:
    """A line for each recording."""
    yield json.dumps({"file": name} | as_plain_values(segments.finish()), ensure_ascii=False) + "\n"


def _writing(output: Path | None) -> AbstractContextManager[BinaryIO]:
    """A file appears only once it is whole."""
    if output is None:
        return nullcontext(sys.stdout.buffer)
    if output.exists() and not output.is_file():  # a pipe or a device
        return output.open("wb")
    return replacing(output.resolve())
