"""Transcribe recordings into text, subtitles or JSON."""

import json
import logging
import os
import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, BinaryIO, get_args

from tqdm import tqdm

from specdec.cli import arguments
from specdec.cli.arguments import UsageError
from specdec.engines.bundle import Bundle
from specdec.engines.storage import replacing
from specdec.runtime import InputError, RequestTimeoutError, Segment, SpecDecError, Transcript
from specdec.runtime.calls import SegmentStream
from specdec.runtime.options import SPEECH_OPTIONS
from specdec.runtime.records.files import standard_input
from specdec.runtime.speech.formats import TextFormat, as_plain_values, describe_stretches, lines_of

log = logging.getLogger("specdec")

EXAMPLE = "specdec transcribe whisper talk.mp3 -o talk.srt"

_FORMATS = (*get_args(TextFormat), "json")
# Damage is not among these, because the Decoder warns of it as it reads.
_SKIPPED = {
    "no_speech": "%s: sound that does not seem to be speech was skipped: %s. For singing, try --no-vad-filter.",
    "no_text": "%s: a voice was detected, but the model wrote nothing for it: %s.",
}


def add_arguments(parser: arguments.Parser) -> None:
    arguments.add_bundle(parser)
    parser.add_argument("files", nargs="+", metavar="FILE", help="audio or video in any common format; - for stdin")
    add = parser.group("output")
    add("-o --output PATH", "a file, or a folder for several recordings (default: standard output)", default="-")
    add("--output-format", "the format to write (default: the suffix of -o, or txt)", choices=_FORMATS)
    arguments.add_device(parser, batch_size=1)
    arguments.add_request_options(parser, SPEECH_OPTIONS)


def run(args: Namespace) -> int:
    manifest = Bundle.open(args.bundle).manifest
    if manifest.speech is None:
        raise UsageError(f"{args.bundle} is a text model. Use specdec run, or export a Whisper model")
    options, _ = arguments.request_options(args, manifest)
    for name in args.files:
        if name != "-" and (Path(name).is_dir() or not Path(name).exists()):
            raise InputError(f"There is no file at {name}. To transcribe a whole folder, write FOLDER/*.")
    suffix = Path(args.output).suffix.lower().removeprefix(".")
    kind = args.output_format or (suffix if suffix in _FORMATS else "txt")
    outputs = _outputs(args.files, args.output, kind)
    sizes = [1 if name == "-" else max(Path(name).stat().st_size, 1) for name in args.files]

    failures = 0
    with arguments.open_decoder(args) as decoder, arguments.progress(args, "s of audio") as bar:
        log.info("Transcribing on %s with %s", decoder.device, decoder.backend)
        for number, (name, output) in enumerate(zip(args.files, outputs, strict=True), 1):
            audio = standard_input() if name == "-" else name
            try:
                with _writing(output) as file, decoder.transcribe_iter(audio, **options) as segments:
                    log.info("%s: %.1f s", name, segments.duration)
                    # The length of the recordings that are not open yet is estimated from their sizes.
                    bar.total = (bar.n + segments.duration) * sum(sizes) / sum(sizes[:number])
                    _write(file, name, segments, kind, bar)
                _report(name, segments.finish(), is_language_detected="language" not in options)
            except (InputError, RequestTimeoutError) as error:
                if len(args.files) == 1:
                    raise
                log.error("%s", error if name in str(error) else f"{name}: {error}")
                failures += 1
    if failures:
        raise SpecDecError(f"{failures} of {len(args.files)} recordings failed. See the errors above.")
    return 0


def _outputs(files: list[str], given: str, kind: str) -> list[Path | None]:
    """Choose each recording's output file. None stands for standard output."""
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
            raise UsageError(f"several recordings would be written to {output}. Rename one, or run them separately")
    if taken := {output.resolve() for output in outputs} & {Path(name).resolve() for name in files}:
        raise UsageError(f"{min(taken)} is a recording, and would be lost. Choose another -o")
    outputs[0].parent.mkdir(parents=True, exist_ok=True)
    return list(outputs)


def _write(file: BinaryIO, name: str, segments: SegmentStream, kind: Any, bar: "tqdm[Any]") -> None:
    """Write each segment as it comes. JSON is one line for the whole recording."""
    start = bar.n

    def with_progress() -> Iterator[Segment]:
        for segment in segments:
            bar.update(start + segment.end - bar.n)
            yield segment
        bar.update(start + segments.duration - bar.n)

    def as_json() -> Iterator[str]:
        list(with_progress())
        yield json.dumps({"file": name} | as_plain_values(segments.finish()), ensure_ascii=False) + "\n"

    for piece in as_json() if kind == "json" else lines_of(with_progress(), kind):
        with bar.external_write_mode():  # the text and the bar may share a terminal
            file.write(piece.encode(errors="backslashreplace"))
            file.flush()


def _report(name: str, transcript: Transcript, is_language_detected: bool) -> None:
    if not transcript.text.strip():
        log.warning("%s: no speech was found.", name)
    elif is_language_detected and transcript.language_probability < 1:
        log.info("Detected the language %s (%.0f%%)", transcript.language, 100 * transcript.language_probability)
    for reason, message in _SKIPPED.items():
        if stretches := [each for each in transcript.skipped if each.reason == reason]:
            log.warning(message, name, describe_stretches(stretches))
    for segment in transcript.segments:
        if segment.finish_reason == "length":
            log.warning("%s: the token limit cut off the text after %.1f s.", name, segment.start)


def _writing(output: Path | None) -> AbstractContextManager[BinaryIO]:
    """Open an output. A file appears only once it is complete."""
    if output is None:
        return nullcontext(sys.stdout.buffer)
    if output.exists() and not output.is_file():  # a pipe or a device
        return output.open("wb")
    return replacing(output.resolve())
