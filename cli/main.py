"""The two programs, `specdec` and `specdec-export`."""

import argparse
import io
import logging
import os
import re
import signal
import sys
from collections.abc import Iterable, Sequence
from itertools import takewhile
from pathlib import Path
from types import ModuleType
from typing import NoReturn

from specdec import __version__
from specdec.cli import (
    bench,
    build,
    doctor,
    export,
    info,
    package,
    profile,
    run,
    selftest,
    serve,
    train,
    transcribe,
    verify,
)
from specdec.cli.arguments import UsageError
from specdec.engines.errors import DISK_FULL, SpecDecError
from specdec.runtime.options import SPEECH_OPTIONS, TEXT_OPTIONS
from specdec.runtime.options.advice import advice_on_foreign

_COMMANDS = {
    "run": run,
    "transcribe": transcribe,
    "serve": serve,
    "package": package,
    "verify": verify,
    "info": info,
    "bench": bench,
    "build": build,
    "profile": profile,
    "doctor": doctor,
    "selftest": selftest,
    "train": train,
}


class _Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, description: str | None) -> None:
        super().__init__(prog, description=description, allow_abbrev=False)

    def refuse_foreign_flags(self, arguments: list[str], for_speech: bool) -> None:
        """Answer another library's name, such as --beam-size, with ours."""
        for argument in takewhile(lambda word: word != "--", arguments):
            flag = argument.partition("=")[0]
            name = flag.removeprefix("--").replace("-", "_")
            advice = advice_on_foreign(name, for_speech)
            if advice and flag.startswith("--") and flag not in self._option_string_actions:
                self.error(f"there is no {flag}. {_as_flags(advice, SPEECH_OPTIONS if for_speech else TEXT_OPTIONS)}")

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message.rstrip('.')}. See {self.prog} --help.\n")


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    if arguments and arguments[0] in _COMMANDS:
        return _execute(f"specdec {arguments[0]}", _COMMANDS[arguments[0]], arguments[1:])
    parser = _Parser("specdec", "Run, check and measure bundles. specdec-export makes them.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND", parser_class=argparse.ArgumentParser)
    for name, command in _COMMANDS.items():
        commands.add_parser(name, help=command.__doc__)
    parser.parse_args(arguments)  # exits with help, the version or an error
    return 2


def export_main(argv: Sequence[str] | None = None) -> int:
    return _execute("specdec-export", export, list(sys.argv[1:] if argv is None else argv))


def _execute(program: str, command: ModuleType, arguments: list[str]) -> int:
    """Each command is a module with `add_arguments(parser)` and `run(args)`, which returns the exit status."""
    if sys.stderr is None:  # it was closed, and print would write messages among the results
        sys.stderr = Path(os.devnull).open("w")  # noqa: SIM115
    parser = _Parser(program, command.__doc__)
    command.add_arguments(parser)
    parser.add_argument("-q", "--quiet", action="store_true", help="show no progress, only warnings and errors")
    parser.refuse_foreign_flags(arguments, for_speech=command is transcribe)
    args = parser.parse_intermixed_args(arguments)

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    # Arrow's own allocator keeps much of what it frees, so memory would grow with a Parquet file.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    if args.quiet:
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    log = logging.getLogger("specdec")
    handler = logging.StreamHandler(sys.stderr)
    log.setLevel(logging.WARNING if args.quiet else logging.INFO)
    log.addHandler(handler)
    previous = {number: signal.signal(number, _unwind) for number in _stop_signals()}
    try:
        return int(command.run(args))
    except UsageError as error:
        parser.error(str(error))
    except BrokenPipeError:  # the reader, such as head, has all that it wants
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (SpecDecError, OSError) as error:
        print(f"{program}: error: {_explained(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(f"{program}: interrupted", file=sys.stderr)
        return 130
    finally:
        for number, handling in previous.items():
            signal.signal(number, handling)
        log.removeHandler(handler)


def _as_flags(advice: str, options: Iterable[str]) -> str:
    """With each option that it names spelt as a flag."""
    names = "|".join(options)
    return re.sub(rf"\b({names})\b(=True)?", lambda found: f"--{found[1].replace('_', '-')}", advice)


def _stop_signals() -> list[signal.Signals]:
    hangs_up = hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL  # not under nohup
    return [signal.SIGTERM, signal.SIGHUP] if hangs_up else [signal.SIGTERM]


def _unwind(number: int, frame: object) -> NoReturn:
    """Exit by an exception, so that partial files are removed."""
    sys.exit(128 + number)


def _explained(error: Exception) -> str:
    if isinstance(error, OSError) and error.errno in DISK_FULL:
        return f"The disk is full ({error}). Free some space, or use another disk: -o for results, TMPDIR for the rest."
    return str(error)
