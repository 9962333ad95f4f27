"""Check a manifest's generation defaults and tokenizer settings, which only the runtime can judge."""

import logging

from msgspec.structs import replace

from specdec.engines.bundle import Bundle
from specdec.engines.bundle.files import damaged_manifest
from specdec.engines.errors import InputError
from specdec.runtime.options import Options
from specdec.runtime.resolve import resolve_options
from specdec.runtime.text.languages import english, source_marks
from specdec.runtime.text.tokenizer import Tokenizer

log = logging.getLogger("specdec")

# In the formats that have no checksum, the first example's source was made from this.
_FIRST_EXAMPLE = "The ferry to the island leaves at nine, and it returns before dark."


def with_end_token(bundle: Bundle) -> Bundle:
    """Before format 4, a checkpoint that named no end token gave a bundle whose outputs never end."""
    manifest = bundle.manifest
    if manifest.format_version >= 4 or "eos_token_id" in manifest.generation:
        return bundle
    if manifest.tokenizer is None or not manifest.tokenizer.after:
        log.warning("%s has no end token, so every output runs to the length limit. Pass eos_token_id.", bundle.path)
        return bundle
    end = manifest.tokenizer.after[-1]
    log.warning(
        "%s has no end token, so its tokenizer's is used: %d. For none, pass eos_token_id=None.", bundle.path, end
    )
    return Bundle(bundle.path, replace(manifest, generation=manifest.generation | {"eos_token_id": end}))


def checked_defaults(bundle: Bundle) -> Options:
    try:
        return resolve_options(bundle.manifest, {})
    except InputError as error:
        raise damaged_manifest(bundle.path, f"its generation defaults are not valid ({error})") from None


def check_tokenizer(bundle: Bundle, tokenizer: Tokenizer | None, defaults: Options) -> None:
    """Without a checksum, the prefix and the special tokens are sound if they still give the first example."""
    manifest = bundle.manifest
    if manifest.checksum or tokenizer is None or (manifest.tokenizer and manifest.tokenizer.scheme == "pieces"):
        return
    languages = manifest.languages
    for code, token in languages.codes.items() if languages else ():
        if token != tokenizer.first_known(f"__{code}__", f">>{code}<<", code):
            raise damaged_manifest(bundle.path, f"its tokenizer has another token for the language {code}")
    source_lang = defaults.source_lang or (english(languages) if languages else None)
    before, after = source_marks(languages, source_lang, defaults.target_lang)
    vocab_size = manifest.model.source_vocab_size or manifest.model.vocab_size
    ids = [*before, *tokenizer.encode(defaults.prefix + _FIRST_EXAMPLE), *after]
    known = [token for token in ids if token < vocab_size]
    if tuple(known[: manifest.limits.source_length]) != manifest.examples[0].source:
        raise damaged_manifest(bundle.path, "its prefix, language and special tokens do not give its stored example")
