"""Tell whether a request is a translation, and from which language, by the model, its options and the text's start."""

import re
from contextlib import suppress
from typing import NamedTuple

from specdec.engines.bundle.manifest import Manifest
from specdec.engines.errors import InputError
from specdec.runtime.options import Options
from specdec.runtime.options.resolve import splitting_language

_TARGET_CODE = r">>[\w-]{2,20}<<|<2[a-z]{2,3}(?:[_-]\w{2,8}){0,2}>"  # Marian's >>fra<<, and MADLAD's <2fr>
# A prefix that asks for a translation, in the languages that prefixes are commonly written in.
_TRANSLATE = re.compile(
    rf"{_TARGET_CODE}|translat|(?:ü|ue)berset|tradu[cisz]|vertaal|перев[ео]д|翻[译譯訳]|번역|terjemah|ترجم",
    re.IGNORECASE,
)
# People also write the prefix into the text itself.
_CODE_AT_START = re.compile(rf"\s*+(?:{_TARGET_CODE}) ?")
_INSTRUCTION = re.compile(
    r"\s*+(?:please )?translate\b[\w ,()-]{0,80}\b(?:to|into|from|in) [\w ()-]{1,40}:\s*", re.IGNORECASE
)

# The source languages that a prefix may name, as in "translate German to English: ".
_LANGUAGE_CODES = {
    "arabic": "ar",
    "bulgarian": "bg",
    "croatian": "hr",
    "czech": "cs",
    "danish": "da",
    "dutch": "nl",
    "finnish": "fi",
    "french": "fr",
    "german": "de",
    "greek": "el",
    "hindi": "hi",
    "hungarian": "hu",
    "indonesian": "id",
    "italian": "it",
    "norwegian": "no",
    "polish": "pl",
    "portuguese": "pt",
    "romanian": "ro",
    "russian": "ru",
    "slovak": "sk",
    "spanish": "es",
    "swedish": "sv",
    "turkish": "tr",
    "ukrainian": "uk",
}
_NAMED_SOURCE = re.compile(rf"(?<!to )\b({'|'.join(_LANGUAGE_CODES)})\b")


class Plan(NamedTuple):
    """What `split` and `protect` mean for one text."""

    instruction: str  # the start of the text, if it asks for a translation; it goes before every sentence
    splits: bool
    protects: bool


def plan_for(manifest: Manifest, options: Options, text: str) -> Plan:
    is_translation = translates(manifest, options)
    # If the task is known already, "Translate this into German:" is a part of the text like any other.
    found = _CODE_AT_START.match(text) or (None if is_translation or options.prefix else _INSTRUCTION.match(text))
    instruction = "" if found is None else found[0]
    is_translation |= bool(instruction) and not options.prefix
    # Such a bundle's texts are already tokenized, so a placeholder or an entity in them is an ordinary token.
    takes_pieces = manifest.tokenizer is not None and manifest.tokenizer.scheme == "pieces"
    return Plan(
        instruction,
        splits=options.split == "sentences" or (options.split == "auto" and is_translation),
        protects=options.protect is True or (options.protect == "auto" and is_translation and not takes_pieces),
    )


def translates(manifest: Manifest, options: Options) -> bool:
    """Tell whether every text is translated, by the model's family, its language codes or the prefix."""
    if names_another_task(options.prefix):
        return False
    if manifest.model.family in ("marian", "m2m_100") or _TRANSLATE.search(options.prefix):
        return True
    if manifest.model.family == "fairseq":  # only fairseq's BART, which does not translate, has GPT-2's tokens
        return manifest.tokenizer is None or manifest.tokenizer.scheme != "gpt2"
    if manifest.languages is None:
        return False
    source = manifest.languages.codes.get(options.source_lang)
    targets = (options.forced_bos_token_id, options.decoder_start_token_id, manifest.model.start_token)
    target = next((token for token in targets if token in manifest.languages.codes.values()), None)
    return source is None or source != target  # an mBART that keeps the language has been tuned for another task


def names_another_task(prefix: str) -> bool:
    """Check whether a prefix asks for a summary. "Translate this summary: " does not, although it has the word."""
    words = r"summari[sz]|tl;?dr" if _TRANSLATE.search(prefix) else r"summar|tl;?dr"
    return re.search(words, prefix, re.IGNORECASE) is not None


def source_language(manifest: Manifest, options: Options, instruction: str) -> str:
    """Choose whose rules to split by. The fallback is English, which suits most languages apart from abbreviations."""
    code = options.split_lang or options.source_lang or (manifest.tokenizer and manifest.tokenizer.language)
    if not code:
        named = _NAMED_SOURCE.search((options.prefix + instruction).lower())
        return "en" if named is None else _LANGUAGE_CODES[named[1]]
    with suppress(InputError):  # a model may have codes that are not standard
        return splitting_language(code.removesuffix("_XX"))
    return "en"
