"""A server's models: open them, describe them, and find the one for a request."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from specdec.engines.bundle.files import read_manifest
from specdec.engines.bundle.manifest import Precision
from specdec.engines.bundle.names import NamedBundle, naming
from specdec.runtime import Decoder, InputError, OverloadedError
from specdec.runtime.options import SPEECH_OPTIONS, TEXT_OPTIONS, parse_options

Decoders = Decoder | Mapping[str, Decoder]  # one without a name, or any number by name
Opener = Callable[[str, dict[str, Any]], Decoder]  # takes a bundle's path and its defaults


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
            raise InputError(f'"model" must be a name. {self._listing()}', "model")
        if self.only is not None and (name is None or not self._checks_names):
            return self.only
        if name is None:
            raise InputError(
                f'Choose a model with the "model" field. {self._listing()}', "model", "missing_required_parameter"
            )
        if name not in self._by_name:
            raise InputError(f"There is no model {name!r:.80}. {self._listing()}", "model", "model_not_found")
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


def open_bundles(
    bundles: Sequence[NamedBundle], defaults: Mapping[str, Any], open_one: Opener, stack: ExitStack
) -> Decoders:
    """Open a Decoder for each bundle, and let `stack` close it.

    The values of `defaults` may be text. With both text and speech models, each gets the options of its own kind.
    """
    is_speech = {}
    for name, path in bundles:
        with naming(name):
            is_speech[path] = read_manifest(Path(path)).speech is not None
    is_mixed = len(set(is_speech.values())) > 1
    decoders = {}
    for name, path in bundles:
        known = SPEECH_OPTIONS if is_speech[path] else TEXT_OPTIONS
        own = {option: value for option, value in defaults.items() if option in known or not is_mixed}
        with naming(name):
            decoder = stack.enter_context(open_one(path, parse_options(own, is_speech[path])))
        if name is None:
            return decoder
        decoders[name] = decoder
    return decoders
