"""A checkpoint as transformers itself loads and decodes it: the outside truth for a bundle."""

from collections.abc import Mapping
from typing import Any

import torch

from specdec.engines.errors import ExportError, InputError, SpecDecError
from specdec.export.checkpoints.generation import HONOURED
from specdec.export.checkpoints.libraries import brief, quiet_transformers
from specdec.export.checkpoints.load_options import LoadOptions
from specdec.export.drafters.file import follow_drafter
from specdec.tools.verify.loading import load_as_a_user


class Reference:
    def __init__(self, name: str, vocab_size: int | None = None, **load_options: Any) -> None:
        name, options = follow_drafter(name, LoadOptions.of(load_options))
        try:
            with quiet_transformers():
                self.model, self.tokenizer = load_as_a_user(name, options, vocab_size)
        except SpecDecError:
            raise
        except Exception as error:
            raise ExportError(
                f"transformers cannot load {name} ({brief(error)}). Give it the flags that it was exported with."
            ) from error

    def encode(
        self, text: str, limit: int, source_lang: str | None = None, target_lang: str | None = None
    ) -> list[int]:
        if source_lang:
            self.tokenizer.src_lang = source_lang
        elif target_lang:  # Marian's
            text = f">>{target_lang}<< {text}"
        ids: list[int] = self.tokenizer(text, truncation=True, max_length=limit)["input_ids"]
        return ids

    @torch.inference_mode()
    def generate(
        self, source: list[int], options: Mapping[str, Any]
    ) -> tuple[list[int], list[torch.Tensor], float | None]:
        """The ids, each position's scores after the rules, and with beams the output's own score."""
        if options.get("do_sample") or options.get("target_prefix") or options.get("stop_before"):
            raise InputError(
                "Sampling, target_prefix and stop_before cannot be compared with transformers. Leave them out."
            )
        given = {
            name: value for name, value in options.items() if name in (*HONOURED, "num_beams", "decoder_start_token_id")
        }
        if options.get("source_lang") and (code := options.get("target_lang")):
            token = getattr(self.tokenizer, "get_lang_id", self.tokenizer.convert_tokens_to_ids)(code)
            starts = type(self.tokenizer).__name__ == "MBartTokenizer"
            given["decoder_start_token_id" if starts else "forced_bos_token_id"] = token
        if biases := given.get("sequence_bias"):  # it takes only lists and floats
            given["sequence_bias"] = [[list(word), float(bias)] for word, bias in biases]
        try:
            with quiet_transformers():
                output = self.model.generate(
                    input_ids=torch.tensor([source]),
                    attention_mask=torch.ones(1, len(source), dtype=torch.long),
                    **{"num_beams": 1, **given, "do_sample": False},
                    tokenizer=self.tokenizer,  # for stop strings
                    output_scores=True,
                    return_dict_in_generate=True,
                )
        except ValueError as error:
            raise ExportError(
                f"transformers refuses to decode ({brief(error)}). Give what it lacks as a flag, such as "
                "--decoder-start-token-id and --eos-token-id."
            ) from error
        score = float(output.sequences_scores[0]) if "sequences_scores" in output else None
        return output.sequences[0, 1:].tolist(), [scores[0] for scores in output.scores], score
