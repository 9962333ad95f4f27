"""Decode texts or a file: a line for each record, or the same records with the output added."""

import dataclasses
import logging
import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack
from functools import cache
from pathlib import Path
from typing import Any

from specdec.cli import arguments
from specdec.cli.options import add_request_options, option_and_field, request_options
from specdec.cli.run_checks import can_be_resumed, check_arguments, check_output_format
from specdec.engines.bundle import Bundle
from specdec.engines.bundle.files import MANIFEST, describe_file
from specdec.runtime import Decoder, Result, SpecDecError
from specdec.runtime.options import Options
from specdec.runtime.records.delimited import DELIMITERS, CellWriter
from specdec.runtime.records.files import format_of_name, open_records, standard_input
from specdec.runtime.records.record import Fields, Record, RecordFile, RecordWriter, make_record
from specdec.runtime.trace import TracedText, trace
from specdec.tools.jobs.destination import Destination, to_file, to_standard_output
from specdec.tools.jobs.job import Job
from specdec.tools.jobs.journal import Tally, identity_of
from specdec.tools.jobs.lines import LineWriter

log = logging.getLogger("specdec")

# Besides the request options, the flags that change the output.
_SHAPING = ("format", "field", "output_field", "option_field", "on_error", "no_formula_guard", "json", "trace")


def add_arguments(parser: ArgumentParser) -> None:
    arguments.add_device(parser)
    add_request_options(parser)
    add = parser.add_argument
    add("texts", nargs="*", metavar="TEXT", help="with no TEXT and no -i, standard input is read")
    arguments.add_input(parser, required=False, speech_too=False)
    add("-o", "--output", default="-", metavar="FILE", help="default: standard output; a .gz is compressed")
    add("--output-field", metavar="NAME", help="write the input's own records, with the output in this new field")
    text = "take this request option from each record's field of that name, or from FIELD"
    add("--option-field", type=option_and_field, action="append", default=[], metavar="OPTION[=FIELD]", help=text)
    text = "at a bad row: stop (default), or mark it and go on"
    add("--on-error", choices=("stop", "skip"), default="stop", help=text)
    add("--resume", action="store_true", help="continue the job that was writing -o, if there was one")
    text = "in a table, put no ' before an output that starts like a formula"
    add("--no-formula-guard", action="store_true", help=text)
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--trace", action="store_true", help="colour what was drafted, or put it in [brackets] in a file")
    form.add_argument("--json", action="store_true", help="write each result as JSON, with its ids and statistics")


def run(args: Namespace) -> int:
    if not args.texts:
        args.input = args.input or "-"
    check_arguments(args)
    if Bundle.open(args.bundle).manifest.speech is not None:
        raise arguments.UsageError(f"{args.bundle} is a speech model. Use specdec transcribe")
    options, resolved = request_options(args)
    if args.input == "-" and standard_input().isatty():
        args.batch_size = 1  # answer each line as it is typed

    with ExitStack() as stack:
        decoder_once = cache(lambda: stack.enter_context(arguments.open_decoder(args)))
        if args.input == "-":
            decoder_once()  # the model loads while its user types; a file's faults are found before it loads
        file = None if args.texts else stack.enter_context(open_records(args.input, args.format, _fields(args)))
        writer = _writer(args, resolved, file)
        decoder = decoder_once()
        log.info("Decoding on %s with %s", decoder.device, decoder.backend)
        destination = stack.enter_context(_destination(args, resolved, decoder, writer))
        args.quiet |= _is_watched(args)  # the results are their own progress
        bar = stack.enter_context(arguments.progress(args, initial=destination.tally.rows))
        job = Job(decoder, options, _shown(args, decoder), writer, skips_errors=args.on_error == "skip")
        job.run(_as_records(args.texts) if file is None else file, destination, bar.update)
    _report(destination.tally, decoder)
    return 0


def _fields(args: Namespace) -> Fields:
    marks_errors = args.output_field is not None and args.on_error == "skip"
    error_field = f"{args.output_field}_error" if marks_errors else None
    return Fields(args.field, dict(args.option_field), args.output_field, error_field)


def _as_records(texts: list[str]) -> Iterable[Record]:
    return [make_record(f"text {number}", text) for number, text in enumerate(texts, 1)]


def _writer(args: Namespace, resolved: Options, file: RecordFile | None) -> RecordWriter:
    check_output_format(args, "text" if file is None else file.format)
    guard_formulas = not args.no_formula_guard
    if file is not None and args.output_field is not None:
        return file.writer(guard_formulas)
    if (named := format_of_name(args.output)) in DELIMITERS:
        return LineWriter(args.json, cells=CellWriter(DELIMITERS[named][0], quoted=True, guard_formulas=guard_formulas))
    # A text on the command line that is split keeps its line breaks, and so has as many lines as before.
    return LineWriter(args.json, keeps_breaks=file is None and resolved.split != "none")


def _destination(
    args: Namespace, resolved: Options, decoder: Decoder, writer: RecordWriter
) -> AbstractContextManager[Destination]:
    if args.output == "-":
        return to_standard_output(writer)
    identity = _identity(args, resolved, decoder) if can_be_resumed(args) else None
    return to_file(Path(args.output), writer, identity, args.resume)


def _identity(args: Namespace, resolved: Options, decoder: Decoder) -> dict[str, str]:
    """All that the output's bytes depend on. Threads and the batch size change no id.

    Flags count only if they are set, so that a release which adds one can resume an earlier release's job.
    """
    parts: dict[str, Any] = {
        "the input": describe_file(Path(args.input)),
        "the bundle": describe_file(Path(args.bundle, MANIFEST)),  # which has every other file's checksum
        "the back end": decoder.backend,
    }
    usual = vars(Options())
    flags = {name: value for name, value in vars(resolved).items() if value != usual[name]}
    flags |= {name: getattr(args, name) for name in _SHAPING if getattr(args, name)}
    return identity_of(parts | {f"--{name.replace('_', '-')}": value for name, value in flags.items()})


def _is_watched(args: Namespace) -> bool:
    return args.output == "-" and sys.stdout.isatty()


def _shown(args: Namespace, decoder: Decoder) -> Callable[[Result], Any]:
    if args.json:
        return dataclasses.asdict
    if args.trace:
        in_colour = _is_watched(args) and not os.environ.get("NO_COLOR")
        return lambda result: _marked(trace(decoder, result), in_colour)
    return lambda result: result.text


def _marked(spans: list[TracedText], in_colour: bool) -> str:
    drafted, supplied = ("\x1b[32m{}\x1b[0m", "\x1b[1;35m{}\x1b[0m") if in_colour else ("[{}]", "{}")
    return "".join((drafted if span.drafted else supplied).format(span.text) for span in spans)


def _report(tally: Tally, decoder: Decoder) -> None:
    if tally.cut:
        log.warning("Sources cut to %d tokens: %d", decoder.manifest.truncation_length, tally.cut)
    if tally.stopped:
        log.warning("Outputs that stopped at the length limit: %d", tally.stopped)
    if tally.with_unknown:
        log.warning(
            "Sources with characters that the model's vocabulary lacks, and that it cannot read: %d (the first is "
            "number %d; --json gives each one's unknown_tokens)",
            tally.with_unknown,
            tally.first_unknown,
        )
    if tally.skipped:
        log.warning("Rows that were skipped: %d of %d", tally.skipped, tally.rows)
        if not tally.decoded:
            raise SpecDecError("Every row failed, so the output holds no result. Mend the cause that is named above.")
