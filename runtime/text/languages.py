"""Tell a multilingual model its languages. None is ever assumed: a wrong one gives fluent, wrong text."""

from contextlib import suppress

from specdec.engines.bundle.manifest import Languages, Manifest
from specdec.engines.errors import InputError
from specdec.runtime.options import Options
from specdec.runtime.options.resolve import splitting_language


def source_marks(languages: Languages | None, source: str | None, target: str | None) -> tuple[list[int], list[int]]:
    """The tokens that go before and after a tokenized text."""
    if languages is None:
        return [], []
    if languages.source is None:
        before = [] if target is None else [languages.codes[target]]
        return before, []
    if source is None:
        raise _missing(languages, "source_lang")
    return ([languages.codes[source]], []) if languages.source == "before" else ([], [languages.codes[source]])


def start_token(manifest: Manifest, options: Options) -> int:
    """What the decoder starts from, once it is certain that the model will know which language to write."""
    languages = manifest.languages
    given: int | None = options.decoder_start_token_id
    start = manifest.model.start_token if given is None else given
    if languages is None or languages.target == "before source":
        return start
    if languages.target == "start token" and given is not None:
        return given
    if options.forced_bos_token_id is None and start not in languages.codes.values():
        raise _missing(languages, "target_lang")
    return start


def translates(manifest: Manifest, prefix: str) -> bool:
    """By its task's prefix, or by its family."""
    by_family = manifest.model.family in ("marian", "m2m_100", "fairseq") or manifest.languages is not None
    return by_family or "translat" in prefix.lower()


def language_to_split(manifest: Manifest, options: Options) -> str:
    """English rules find most sentences in any language, and miss only its own abbreviations."""
    code = options.split_lang or options.source_lang or (manifest.tokenizer and manifest.tokenizer.language)
    with suppress(InputError):  # a model's codes may be its own invention
        return splitting_language(code.removesuffix("_XX")) if code else "en"
    return "en"


def any_languages(manifest: Manifest) -> dict[str, str]:
    """Options with which a bundle decodes, for checks in which the languages do not matter."""
    if manifest.languages is None or manifest.languages.source is None:
        return {}
    return {name: manifest.generation.get(name, english(manifest.languages)) for name in ("source_lang", "target_lang")}


def english(languages: Languages) -> str:
    """Its code, or if there is none, any."""
    return min(languages.codes, key=lambda code: not code.startswith("en"))


def _missing(languages: Languages, option: str) -> InputError:
    return InputError(
        f"This model is multilingual, and needs {option} (--{option.replace('_', '-')}): a code such as "
        f"{next(iter(languages.codes))}. Give it with the request, or at export as the default."
    )
