"""Decode texts or a file, one output line for each input line."""

import dataclasses
import json
import logging
import os
import stat
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

from specdec.cli import arguments
from specdec.cli.options import add_request_options, request_options
from specdec.runtime import Result, Stats
from specdec.runtime.lines import decode_lines
from specdec.runtime.text.files import Line, open_lines, standard_input
from specdec.runtime.text.sources import is_blank
from specdec.runtime.trace import TracedText, trace

log = logging.getLogger("specdec")


def add_arguments(parser: ArgumentParser) -> None:
    arguments.add_device(parser)
    add_request_options(parser)
    parser.add_argument("texts", nargs="*", metavar="TEXT", help="with no TEXT and no -i, standard input is read")
    arguments.add_input(parser, required=False)
    parser.add_argument("-o", "--output", metavar="FILE", help="default: standard output")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--trace", action="store_true", help="colour what was drafted, or put it in [brackets] in a file")
    form.add_argument("--json", action="store_true", help="write each result as JSON, with its ids and statistics")


def run(args: Namespace) -> int:
    if args.texts and args.input:
        raise arguments.UsageError("give texts or -i FILE, not both")
    source = args.input or "-"
    _check_output(args.output or "-", None if args.texts else source)
    options = request_options(args)
    if not args.json and (options.get("logprobs") or options.get("num_return_sequences", 1) > 1):
        raise arguments.UsageError("--logprobs and --num-return-sequences show only with --json")
    if not args.texts and source == "-" and standard_input().isatty():
        args.batch_size = 1  # answer each line as it is typed

    with ExitStack() as stack:
        lines = _as_lines(args.texts) if args.texts else stack.enter_context(open_lines(source, args.format))
        decoder = stack.enter_context(arguments.open_decoder(args))
        log.info("Decoding on %s with %s", decoder.device, decoder.backend)
        if args.output is None and sys.stdout.isatty():
            args.quiet = True  # the results are their own progress
        results = stack.enter_context(arguments.progress(args, decode_lines(decoder, lines, **options)))
        out = sys.stdout if args.output in (None, "-") else None
        cut = stopped = 0
        with_unknown = first_unknown = 0
        for number, result in enumerate(results, 1):
            # A file is opened at the first result, so that an early error leaves the old one.
            out = out or stack.enter_context(Path(args.output).open("w", encoding="utf-8", newline="\n"))
            if args.trace and result is not None:
                result.text = _marked(trace(decoder, result), out.isatty() and not os.environ.get("NO_COLOR"))
            print(_render(result, args.json), file=out, flush=True)
            if result is not None:
                cut += result.truncated
                stopped += result.finish_reason == "length"
                if result.unknown_tokens:
                    with_unknown += 1
                    first_unknown = first_unknown or number
        if out is None:
            Path(args.output).write_bytes(b"")
    if cut:
        log.warning("Sources cut to %d tokens: %d", decoder.manifest.truncation_length, cut)
    if stopped:
        log.warning("Outputs that stopped at the length limit: %d", stopped)
    if with_unknown:
        log.warning(
            "Sources with characters that the model's vocabulary lacks, and that it cannot read: %d (the first is "
            "number %d; --json gives each one's unknown_tokens)",
            with_unknown,
            first_unknown,
        )
    return 0


def _as_lines(texts: list[str]) -> Iterable[Line]:
    return [Line(f"text {number}", "" if is_blank(text) else text) for number, text in enumerate(texts, 1)]


def _check_output(output: str, source: str | None) -> None:
    if output == "-" and sys.stdout is None:
        raise arguments.UsageError("standard output is closed, so the results would be lost. Name a file with -o")
    if source is None:
        return
    try:
        written = os.fstat(sys.stdout.fileno()) if output == "-" else Path(output).stat()
        read = os.fstat(standard_input().fileno()) if source == "-" else Path(source).stat()
    except OSError:
        return
    if stat.S_ISREG(written.st_mode) and os.path.samestat(read, written):
        if output == "-":
            raise arguments.UsageError("standard output goes to the input, which would never end. Choose another file")
        raise arguments.UsageError(f"{output} is the input, and writing to it would erase it. Choose another -o")


def _marked(spans: list[TracedText], in_colour: bool) -> str:
    drafted, supplied = ("\x1b[32m{}\x1b[0m", "\x1b[1;35m{}\x1b[0m") if in_colour else ("[{}]", "{}")
    return "".join((drafted if span.drafted else supplied).format(span.text) for span in spans)


def _render(result: Result | None, as_json: bool) -> str:
    if as_json:
        return json.dumps(dataclasses.asdict(result or Result("", [], "eos", False, Stats())), ensure_ascii=False)
    return " ".join(result.text.splitlines()) if result else ""  # a line break would shift every later line
