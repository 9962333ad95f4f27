"""Find the tokenizer that transformers would load for a checkpoint."""

from pathlib import Path
from typing import Any

from specdec.engines.errors import ExportError
from specdec.export.checkpoints.libraries import brief, quiet_transformers
from specdec.export.checkpoints.load_options import LoadOptions
from specdec.export.checkpoints.locate import TOKENIZER_FILES, Location, small_files


def find_tokenizer(location: Location, options: LoadOptions, config: Any) -> Any | None:
    """The one that was named, or the one beside the adapter, the weights or the config."""
    if options.tokenizer:
        folder = small_files(options.tokenizer)
        has_config = (folder / "config.json").is_file()
        if (tokenizer := _load(folder, None if has_config else config)) is None:
            raise ExportError(f"{options.tokenizer} holds no tokenizer. Give the name or folder of the model's own.")
        return tokenizer
    near = [location.adapter, location.root] if location.adapter else []
    near += [location.weights.parent, location.folder, location.root]
    folders = [folder for folder in dict.fromkeys(near) if folder is not None and _has_files(folder)]
    for folder in folders or [location.folder]:  # the config may name a class that needs no files, as ByT5's does
        if (tokenizer := _load(folder, config)) is not None:
            return tokenizer
    return None


def has_vocabulary(tokenizer: Any) -> bool:
    """Without its files, transformers makes up a tokenizer with only special tokens and a space."""
    return (
        len(tokenizer.get_vocab().keys() - tokenizer.get_added_vocab().keys() - set(tokenizer.all_special_tokens)) > 1
    )


def _has_files(folder: Path) -> bool:
    return any(file.is_file() for pattern in TOKENIZER_FILES for file in folder.glob(pattern))


def _load(folder: Path, config: Any) -> Any | None:
    with quiet_transformers() as transformers:
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                folder, config=config, trust_remote_code=False, local_files_only=True
            )
        except Exception as error:
            if not _has_files(folder):
                return None
            raise ExportError(
                f"Cannot load the tokenizer in {folder} ({brief(error)}). Check its files and its tokenizer_class, "
                "or name another with --tokenizer."
            ) from error
    return tokenizer if has_vocabulary(tokenizer) else None
