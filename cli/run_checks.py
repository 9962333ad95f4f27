"""The command lines that `specdec run` refuses, because they would lose a file or a result."""

import os
import stat
import sys
from argparse import Namespace
from pathlib import Path

from specdec.cli.arguments import UsageError
from specdec.runtime.records.files import format_of_name, standard_input

_ALSO_NAMED = {"jsonl": "json", "tsv-unquoted": "tsv"}  # a format -> another whose suffix its files may have


def check_arguments(args: Namespace) -> None:
    if args.texts and args.input:
        raise UsageError("give texts or -i FILE, not both")
    if args.texts and (args.field is not None or args.output_field is not None or args.option_field):
        raise UsageError("texts on the command line have no fields. Name a file with -i")
    if args.output_field is not None and not args.output_field.strip():
        raise UsageError("--output-field needs a name")
    if not args.json and _asks_for_more_than_text(args):
        raise UsageError("--logprobs, --top-logprobs and --num-return-sequences show only with --json")
    if args.resume and not can_be_resumed(args):
        raise UsageError("--resume reads both files again, so neither may be a pipe. Name them with -i and -o")
    _check_output(args.output, args.input)


def _asks_for_more_than_text(args: Namespace) -> bool:
    if any(option in ("logprobs", "top_logprobs", "num_return_sequences") for option, _ in args.option_field):
        return True
    if getattr(args, "logprobs", False) or getattr(args, "top_logprobs", 0):
        return True
    return (getattr(args, "num_return_sequences", None) or 1) > 1


def can_be_resumed(args: Namespace) -> bool:
    if args.input in (None, "-") or (Path(args.input).exists() and not Path(args.input).is_file()):
        return False
    return _is_ordinary(args.output)


def check_output_format(args: Namespace, input_format: str) -> None:
    named = format_of_name(args.output)
    is_compressed = args.output.lower().endswith(".gz")
    writes_parquet = args.output_field is not None and input_format == "parquet"
    if (writes_parquet or is_compressed) and not _is_ordinary(args.output):
        raise UsageError("Parquet and gzip are written to a file, and not to a pipe. Name one with -o")
    if writes_parquet and is_compressed:
        raise UsageError("Parquet is compressed already. Leave the .gz out of -o")
    if args.output_field is None and named == "parquet":
        raise UsageError("the output would be lines of text. For Parquet, give a Parquet input and --output-field NAME")
    fitting = "auto", input_format, _ALSO_NAMED.get(input_format), format_of_name(args.input or "-")
    if args.output_field is not None and named not in fitting:
        raise UsageError(f"--output-field writes the input's format, {input_format}, and -o names {named}. Rename it")


def _is_ordinary(output: str) -> bool:
    """A file, or none yet. /dev/stdout is not one, even when it leads to one."""
    path = Path(output)
    return output != "-" and not output.startswith(("/dev/std", "/dev/fd/")) and (path.is_file() or not path.exists())


def _check_output(output: str, source: str | None) -> None:
    if output == "-" and sys.stdout is None:
        raise UsageError("standard output is closed, so the results would be lost. Name a file with -o")
    if source is None:
        return
    try:
        written = os.fstat(sys.stdout.fileno()) if output == "-" else Path(output).stat()
        read = os.fstat(standard_input().fileno()) if source == "-" else Path(source).stat()
    except OSError:
        return
    if stat.S_ISREG(written.st_mode) and os.path.samestat(read, written):
        if output == "-":
            raise UsageError("standard output goes to the input, which would never end. Choose another file")
        raise UsageError(f"{output} is the input, and writing to it would erase it. Choose another -o")
