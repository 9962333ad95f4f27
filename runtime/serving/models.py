"""A server's models: open them from `[NAME=]BUNDLE` arguments, describe them, and find the one for a request."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from specdec.engines.bundle.files import read_manifest
from specdec.engines.bundle.manifest import Precision
from specdec.runtime import Decoder, InputError, OverloadedError, SharedCores
from specdec.runtime.options import SPEECH_OPTIONS, TEXT_OPTIONS, parse_options

Decoders = Decoder | Mapping[str, Decoder]  # one without a name, or any number by name
NamedBundle = tuple[str | None, str]  # a name and a path
Opener = Callable[[str, dict[str, Any], SharedCores | None], Decoder]  # takes a bundle's path and its defaults

_NAME = re.compile(r"\w[\w.:@+/-]{0,127}")


class UnknownModelError(InputError):
    """A request names a model that the server does not have."""


@dataclass
class ServedLimits:
    source_tokens: int
    new_tokens: int
    draft_length: int
    batch_size: int


@dataclass
class ModelDescription:
    name: str
    checkpoint: str
    family: str
    precision: Precision
    device: str
    backend: str
    drafter: str
    limits: ServedLimits
    defaults: dict[str, Any]  # request options
    languages: list[str]  # the codes of a multilingual model
    input: Literal["text", "audio"]


@dataclass(frozen=True)
class ServedModel:
    name: str
    decoder: Decoder

    def describe(self) -> ModelDescription:
        decoder = self.decoder
        manifest = decoder.manifest
        limits = manifest.limits
        codes = manifest.languages.codes if manifest.languages else {}
        if manifest.speech is not None:
            codes = manifest.speech.languages
        return ModelDescription(
            name=self.name,
            checkpoint=manifest.model.name,
            family=manifest.model.family,
            precision=manifest.precision,
            device=decoder.device,
            backend=decoder.backend,
            drafter=manifest.drafter,
            limits=ServedLimits(
                limits.source_length, limits.target_length, limits.draft_length, decoder.max_batch_size
            ),
            defaults=dict(decoder.defaults),
            languages=list(codes),
            input="text" if manifest.speech is None else "audio",
        )


class ServedModels:
    """A Decoder without a name is listed under its checkpoint's name, and accepts requests for any name."""

    def __init__(self, decoders: Decoders) -> None:
        self._checks_names = isinstance(decoders, Mapping)
        named = decoders if isinstance(decoders, Mapping) else {decoders.manifest.model.name: decoders}
        if not named:
            raise InputError("There is no model to serve. Give a Decoder, or a mapping of names to Decoders.")
        self._by_name = {name: ServedModel(name, decoder) for name, decoder in named.items()}
        self.only = next(iter(self)) if len(named) == 1 else None

    def __iter__(self) -> Iterator[ServedModel]:
        return iter(self._by_name.values())

    @property
    def healthy(self) -> bool:
        return all(model.decoder.status.healthy for model in self)

    def find(self, name: object) -> ServedModel:
        """Find the model for a request's unchecked `model` field, which is optional if the server has one model."""
        if not isinstance(name, str | None):
            raise InputError(f'"model" must be a name. {self._listing()}')
        if self.only is not None and (name is None or not self._checks_names):
            return self.only
        if name is None:
            raise InputError(f'Choose a model with the "model" field. {self._listing()}')
        if name not in self._by_name:
            raise UnknownModelError(f"There is no model {name!r:.80}. {self._listing()}")
        return self._by_name[name]

    def require_room(self) -> None:
        """Raise OverloadedError if every queue is full, so that no time is spent on parsing the request."""
        *others, last = self
        for model in others:
            with suppress(OverloadedError):
                return model.decoder.require_room()
        return last.decoder.require_room()

    def _listing(self) -> str:
        return f"The models are: {', '.join(self._by_name)}."


def named_bundles(arguments: Sequence[str]) -> list[NamedBundle]:
    """Parse the arguments. If there are several, a bundle without a name is named after its folder."""
    bundles = list(map(_split_name, arguments))
    if len(bundles) == 1 and bundles[0][0] is None:
        return bundles
    by_name: dict[str, str] = {}
    for given, path in bundles:
        name = Path(path).absolute().name if given is None else given
        if not _NAME.fullmatch(name):
            raise InputError(
                f"{name!r} cannot name a model. Write NAME=BUNDLE, with up to 128 letters, digits and ._:@+/- in NAME."
            )
        if name in by_name:
            raise InputError(f"Two bundles are named {name}. Give each a name of its own, as NAME=BUNDLE.")
        by_name[name] = path
    return list(by_name.items())


def _split_name(argument: str) -> NamedBundle:
    name, equals, path = argument.partition("=")
    if not equals or Path(argument).is_dir():  # such as runs/lr=0.1
        return None, argument
    if not path:
        raise InputError(f"{argument} names no bundle. Write NAME=BUNDLE.")
    return name, str(Path(path).expanduser())  # not every shell expands ~ after =


def open_bundles(
    bundles: Sequence[NamedBundle], defaults: Mapping[str, Any], open_one: Opener, stack: ExitStack
) -> Decoders:
    """Open a Decoder for each bundle, and let `stack` close it. Several Decoders take turns on the CPU.

    The values of `defaults` may be text. With both text and speech models, each gets the options of its own kind.
    """
    is_speech = {}
    for name, path in bundles:
        with _naming(name):
            is_speech[path] = read_manifest(Path(path)).speech is not None
    is_mixed = len(set(is_speech.values())) > 1
    cores = SharedCores() if len(bundles) > 1 else None
    decoders = {}
    for name, path in bundles:
        known = SPEECH_OPTIONS if is_speech[path] else TEXT_OPTIONS
        own = {option: value for option, value in defaults.items() if option in known or not is_mixed}
        with _naming(name):
            decoder = stack.enter_context(open_one(path, parse_options(own, is_speech[path]), cores))
        if name is None:
            return decoder
        decoders[name] = decoder
    return decoders


@contextmanager
def _naming(name: str | None) -> Iterator[None]:
    """Put a model's name before the message of an InputError that the block raises."""
    try:
        yield
    except InputError as error:
        if name is None:
            raise
        raise InputError(f"{name}: {error}") from None
