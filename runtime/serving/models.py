"""The models of one server, and which of them a request is for."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from specdec.engines.bundle.manifest import Precision
from specdec.runtime import Decoder, InputError, OverloadedError

Decoders = Decoder | Mapping[str, Decoder]  # one without a name, or any number by name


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
    """A Decoder without a name is listed under its checkpoint's, and answers to any."""

    def __init__(self, decoders: Decoders) -> None:
        self._checks_names = isinstance(decoders, Mapping)
        named = decoders if isinstance(decoders, Mapping) else {decoders.manifest.model.name: decoders}
        if not named:
            raise InputError("There is no model to serve. Give a Decoder, or a mapping of names to Decoders.")
        self._by_name = {name: ServedModel(name, decoder) for name, decoder in named.items()}
        self.sole = next(iter(self)) if len(named) == 1 else None

    def __iter__(self) -> Iterator[ServedModel]:
        return iter(self._by_name.values())

    @property
    def healthy(self) -> bool:
        return all(model.decoder.status.healthy for model in self)

    def find(self, name: object) -> ServedModel:
        """`name` is as the request gave it. A server with one model needs none."""
        if not isinstance(name, str | None):
            raise InputError(f'"model" must be a name. {self._listing()}')
        if self.sole is not None and (name is None or not self._checks_names):
            return self.sole
        if name is None:
            raise InputError(f'Say which model, with "model". {self._listing()}')
        if name not in self._by_name:
            raise UnknownModelError(f"There is no model {name!r:.80}. {self._listing()}")
        return self._by_name[name]

    def require_room(self) -> None:
        """Raise OverloadedError if every queue is full, in which case no request is worth parsing."""
        *others, last = self
        for model in others:
            try:
                return model.decoder.require_room()
            except OverloadedError:
                continue
        return last.decoder.require_room()

    def _listing(self) -> str:
        return f"The models are: {', '.join(self._by_name)}."
