"""fairseq's `transformer` and BART as verifiers, and the SpecDec authors' `block` drafter."""

import re
from dataclasses import replace
from typing import Any

from specdec.engines.errors import ExportError
from specdec.export.checkpoints.fairseq.file import UNKNOWN, FairseqFile
from specdec.export.checkpoints.families.bart import Layout, Sizes, build_stack, fairseq_sinusoids, learned
from specdec.export.checkpoints.tensors import Tensors
from specdec.export.drafters.block import BlockDrafter
from specdec.export.model.transformer import Linear, Stack, Table, Transformer

_VERIFIERS = re.compile(r"transformer(_(tiny|base|iwslt\w+|wmt\w+|vaswani\w+))?|bart_(base|large)")
_UNSUPPORTED = (
    *("no_token_positional_embeddings", "no_cross_attention", "cross_self_attention", "adaptive_softmax_cutoff"),
    *("adaptive_input", "quant_noise_pq", "quant_noise_scalar", "layer_wise_attention", "base_layers"),
    *("scale_attn", "scale_fc", "scale_heads", "scale_resids", "encoder_langtok", "decoder_langtok"),
)
_IGNORED = [r"(en|de)coder\.(version|embed_positions\.(_float_tensor|weights))"]
_SIDES = ("encoder", "decoder")


def build_verifier(file: FairseqFile) -> Transformer:
    architecture = file.options["arch"]
    if architecture == "block":
        raise ExportError(f"{file.path} is a drafter. Run: specdec-export VERIFIER.pt --drafter {file.path}")
    if not _VERIFIERS.fullmatch(architecture):
        raise ExportError(
            f"{file.path} has the fairseq architecture {architecture!r}, which is not supported. Supported: "
            "transformer and its named sizes, bart_base and bart_large; and as a drafter, block."
        )
    tensors = Tensors(file.tensors, "options")
    model, ignored = _build(file, tensors, is_drafter=False)
    tensors.require_all_used(ignored)
    return model


def build_block_drafter(file: FairseqFile) -> BlockDrafter:
    tensors = Tensors(file.tensors, "options")
    model, ignored = _build(file, tensors, is_drafter=True)
    width = model.head.weight.shape[1]
    copies = file.options.get("src_embedding_copy")
    copy = tensors.linear(["decoder.copy_attn"], width, width, bias=False) if copies else None
    tensors.require_all_used([*ignored, r"decoder\.layernorm_embedding\..*"])
    return BlockDrafter(model, copy, _number(file, "block_size"), UNKNOWN)


def _number(file: FairseqFile, name: str, default: int | None = None) -> int:
    value: Any = file.options.get(name, default)
    if type(value) is not int or value < 1:
        raise ExportError(f"The option {name} of {file.path} is {value!r:.40}. Use the file as fairseq saved it.")
    return value


def _build(file: FairseqFile, tensors: Tensors, is_drafter: bool) -> tuple[Transformer, list[str]]:
    """The model, and patterns for the tensors that it rightly leaves unused."""
    options, width, ignored = file.options, _number(file, "decoder_embed_dim"), list(_IGNORED)
    refused = [name for name in _UNSUPPORTED if options.get(name)]
    refused += [
        n for n in ("encoder_embed_dim", "decoder_input_dim", "decoder_output_dim") if options.get(n, width) != width
    ]
    refused += [f"{side}_attention_heads" for side in _SIDES if width % _number(file, f"{side}_attention_heads")]
    if refused:
        listed = ", ".join(f"{name}={options[name]!r:.40}" for name in refused)
        raise ExportError(f"{file.path} sets {listed}, which is not supported. Export a model trained without it.")

    names = "encoder.embed_tokens.weight", "decoder.embed_tokens.weight", "decoder.output_projection.weight"
    if (
        not (options.get("share_all_embeddings") or options.get("share_decoder_input_output_embed"))
        and names[2] not in tensors.names
    ):
        tensors.take(names[2])  # raises
    rows = [len(file.tensors.get(name, ())) for name in names[:2]]
    if rows[0] == rows[1]:
        target, source, head = tensors.embeddings(names[1], (names[1], names[0], names[2]), rows[1], width)
    else:
        (source,) = tensors.embeddings(names[0], names[:1], rows[0], width)
        target, head = tensors.embeddings(names[1], names[1:], rows[1], width)

    def stack(side: str, tokens: Table) -> Stack:
        norm_first = bool(options.get(f"{side}_normalize_before"))
        last_norm = norm_first and not (side == "decoder" and options.get("no_decoder_final_norm"))
        # fairseq drops the last norm of a file with an old version number, which the authors' drafters have too.
        version = file.tensors.get(f"{side}.version")
        if (1 if version is None else float(version.sum())) < (2 if side == "encoder" else 3):
            last_norm = False
            ignored.append(rf"{side}\.layer_norm\..*")
        positions = learned if options.get(f"{side}_learned_pos") else fairseq_sinusoids
        layout = Layout(positions, norm_first, bool(options.get("layernorm_embedding")), last_norm)
        sizes = Sizes(
            layers=_number(file, f"{side}_layers"),
            heads=_number(file, f"{side}_attention_heads"),
            hidden=_number(file, f"{side}_ffn_embed_dim"),
            positions=_number(file, "max_source_positions" if side == "encoder" else "max_target_positions", 1024),
            activation=str(options.get("activation_fn", "relu")),
            scales_tokens=not is_drafter and not options.get("no_scale_embedding"),
        )
        if is_drafter and side == "decoder":
            layout = replace(layout, embedding_norm=False)
        return build_stack(tensors, side, tokens, layout, sizes)

    return Transformer(stack("encoder", Table(source)), stack("decoder", Table(target)), Linear(head)), ignored
