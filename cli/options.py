"""The request options on the command line: as flags, as an export's defaults, and as fields of a file."""

from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from collections.abc import Mapping
from typing import Any

from specdec.cli.arguments import UsageError, as_argument_type
from specdec.engines.bundle import Bundle
from specdec.engines.errors import InputError
from specdec.runtime.manifest_checks import checked_defaults
from specdec.runtime.option_text import TextForm, text_form
from specdec.runtime.options import OPTION_TYPES, Options
from specdec.runtime.resolve import resolve_options
from specdec.runtime.speech.options import SPEECH_OPTION_TYPES, TRANSCRIBE_OPTIONS, option_form, resolve_settings

_ONLY_FOR_SPEECH = [name for name in SPEECH_OPTION_TYPES if name not in OPTION_TYPES]


def add_request_options(parser: ArgumentParser, speech_too: bool = False) -> None:
    title = "request options (default: the bundle's; none switches off its number or ids)"
    _add_flags(parser, title, {name: _any_form(name) if speech_too else text_form(name) for name in OPTION_TYPES})
    if speech_too:
        _add_flags(parser, "for a speech model", {name: option_form(name) for name in _ONLY_FOR_SPEECH})


def add_speech_options(parser: ArgumentParser) -> None:
    title = "options (default: the bundle's; none switches off its number or ids)"
    _add_flags(parser, title, {name: option_form(name) for name in TRANSCRIBE_OPTIONS})


def _any_form(name: str) -> TextForm:
    """For a command that takes either kind of model. A speech model's temperature may be a list."""
    if name in _ONLY_FOR_SPEECH:
        return option_form(name)
    form = text_form(name)
    if name not in SPEECH_OPTION_TYPES:
        return form
    return form._replace(read=lambda text: (option_form(name) if "," in text else form).read(text))


def _add_flags(parser: ArgumentParser, title: str, forms: Mapping[str, TextForm]) -> None:
    group = parser.add_argument_group(title)
    for name, form in forms.items():
        flag = f"--{name.replace('_', '-')}"
        if form.placeholder is None:
            group.add_argument(flag, action=BooleanOptionalAction, default=SUPPRESS, help=form.description)
        else:
            read = as_argument_type(form.read)
            group.add_argument(flag, type=read, metavar=form.placeholder, default=SUPPRESS, help=form.description)


def given_options(args: Namespace) -> dict[str, Any]:
    return {name: value for name, value in vars(args).items() if name in OPTION_TYPES or name in _ONLY_FOR_SPEECH}


def request_options(args: Namespace) -> tuple[dict[str, Any], Options]:
    """The options that were given, and all of them with the bundle's defaults. The bundle is not loaded for this."""
    given = given_options(args)
    bundle = Bundle.open(args.bundle)
    checked_defaults(bundle)
    try:
        if bundle.manifest.speech is not None:
            return given, resolve_settings(bundle.manifest, given).request
        return given, resolve_options(bundle.manifest, given)
    except InputError as error:
        raise UsageError(error) from None


@as_argument_type
def option_and_value(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise ArgumentTypeError(f"expected NAME=VALUE, such as num_beams=4, not {text!r}")
    name = name.replace("-", "_")
    return name, _any_form(name).read(value)


@as_argument_type
def option_and_field(text: str) -> tuple[str, str]:
    name, _, field = text.partition("=")
    option = name.replace("-", "_")
    text_form(option)  # which refuses an unknown one
    return option, field or option
