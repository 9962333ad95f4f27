"""Write fairseq checkpoints from transformers' versions of its models. Neither fairseq nor omegaconf is needed."""

import argparse
import collections
import string
import sys
import types
import typing
from unittest import mock

import numpy as np
import torch
from support import tiny

PIECES = [*string.ascii_letters, *(f"{letter}@@" for letter in string.ascii_letters), "the", "rain", "in", "R@@ain"]
PIECES += [*".,'?", "&quot;", "&apos;s", "@-@"]
PIECES += [f"madeupword{n:04}" for n in range(tiny.VOCAB - 4 - len(PIECES))]

# For each kind of tiny model, the fairseq options that describe the same architecture.
OPTIONS = {
    "bart": {
        "arch": "bart_base",
        "activation_fn": "gelu",
        "learned_pos": True,
        "layernorm_embedding": True,
        "no_scale_embedding": True,
    },
    "mbart": {"activation_fn": "gelu", "learned_pos": True, "layernorm_embedding": True, "normalize_before": True},
    "m2m100": {"activation_fn": "relu", "normalize_before": True},
}


def make_model(kind, seed=0, **extra):
    model = tiny.make_model(kind, seed, vocab_size=tiny.VOCAB, **extra)
    if hasattr(model, "final_logits_bias"):
        model.final_logits_bias.zero_()
    model.generation_config.update(decoder_start_token_id=2, forced_eos_token_id=None)
    return model


def options_of(kind, **changes):
    options = {"arch": "transformer", "share_all_embeddings": True, "source_lang": "en", "target_lang": "de"}
    options |= {"max_source_positions": 400, "max_target_positions": 400, "adaptive_softmax_cutoff": None}
    sides = {"encoder": (96, 2), "decoder": (80, 4)}
    for side, (hidden, heads) in sides.items():
        options |= {
            f"{side}_embed_dim": 64,
            f"{side}_ffn_embed_dim": hidden,
            f"{side}_layers": 2,
            f"{side}_attention_heads": heads,
        }
        options |= {f"{side}_{name}": OPTIONS[kind].get(name, False) for name in ("learned_pos", "normalize_before")}
    return options | OPTIONS[kind] | changes


def tensors_of(model):
    tensors = {name.removeprefix("model."): tensor.clone() for name, tensor in model.state_dict().items()}
    tensors["decoder.output_projection.weight"] = tensors.pop("lm_head.weight")
    for side in ("encoder", "decoder"):
        tensors[f"{side}.version"] = torch.tensor([3.0])
        if f"{side}.embed_positions.weight" not in tensors:
            tensors[f"{side}.embed_positions._float_tensor"] = torch.tensor([torch.nan])
    return {name: tensor for name, tensor in tensors.items() if name not in ("shared.weight", "final_logits_bias")}


def with_old_names(tensors):
    old = {}
    for name, tensor in tensors.items():
        if ".q_proj." in name:
            parts = [tensors[name.replace("q_proj", f"{part}_proj")] for part in "qkv"]
            old[name.replace("q_proj.", "in_proj_")] = torch.cat(parts)
        elif not any(part in name for part in (".k_proj.", ".v_proj.", "output_projection")):
            if name.startswith("encoder"):
                name = name.replace("self_attn_layer_norm", "layer_norms.0").replace(
                    "final_layer_norm", "layer_norms.1"
                )
            old[name] = tensor
    return old


_FOREIGN = {
    "omegaconf.dictconfig": "DictConfig",
    "omegaconf.nodes": "AnyNode",
    "omegaconf.base": "Metadata",
    "fairseq.meters": "AverageMeter",
}


def write(path, tensors, options, layout="cfg", pieces=PIECES):
    """Write a checkpoint. `layout` is "cfg", "nested cfg" (fairseq's last releases) or "args" (torch's old format)."""
    modules = {name: types.ModuleType(name) for name in ("omegaconf", "fairseq", *_FOREIGN)}
    for module, name in _FOREIGN.items():
        setattr(modules[module], name, type(name, (), {"__module__": module}))

    def foreign(module, **attributes):
        made = getattr(modules[module], _FOREIGN[module])()
        vars(made).update(attributes)
        return made

    def node(value, parent=None):
        metadata = foreign(
            "omegaconf.base", ref_type=typing.Any, object_type=dict, resolver_cache=collections.defaultdict(dict)
        )
        if not isinstance(value, dict):
            return foreign("omegaconf.nodes", _val=value, _parent=parent, _metadata=metadata)
        tree = foreign("omegaconf.dictconfig", _parent=parent, _metadata=metadata)
        tree._content = {key: node(child, tree) for key, child in value.items()}
        return tree

    meters = {"loss": foreign("fairseq.meters", val=np.float64(1.5)), "bleu": np.ones(2)}
    content = {"args": None, "model": tensors, "optimizer_history": [{"num_updates": 9}], "extra_state": meters}
    if layout == "args":
        content["args"] = argparse.Namespace(**options)
    elif layout == "cfg":
        content["cfg"] = node({"task": {"_name": "translation"}, "model": argparse.Namespace(**options)})
    else:
        nested = {
            side: {n.removeprefix(f"{side}_"): v for n, v in options.items() if n.startswith(side)}
            for side in ("encoder", "decoder")
        }
        rest = {name: value for name, value in options.items() if not name.startswith(("encoder", "decoder", "arch"))}
        content["cfg"] = {
            "task": {"source_lang": rest.pop("source_lang")},
            "model": {"_name": options["arch"], **rest, **nested},
        }
    path.parent.mkdir(exist_ok=True)
    with mock.patch.dict(sys.modules, modules):
        torch.save(content, path, _use_new_zipfile_serialization=layout != "args")
    for language in ("en", "de") if pieces else ():
        path.with_name(f"dict.{language}.txt").write_text("".join(f"{piece} 7\n" for piece in pieces), encoding="utf-8")
    return path


BLOCK = 5


def write_pair(folder):
    """Write a verifier and a block drafter. Return both paths, and the drafter's model and its copy matrix."""
    verifier = write(folder / "verifier.pt", tensors_of(make_model("bart")), options_of("bart"))
    model, copy = make_model("bart", seed=1), torch.randn(64, 64) / 4
    tensors = tensors_of(model) | {"decoder.copy_attn.weight": copy, "decoder.version": torch.ones(1)}
    options = options_of("bart", arch="block", block_size=BLOCK, src_embedding_copy=True, no_scale_embedding=False)
    return verifier, write(folder / "drafter.pt", tensors, options), model, copy


@torch.no_grad()
def authors_draft(model, copy, source, output):
    """Draft a block as the SpecDec authors' code does."""
    encoder, decoder, ids = model.model.encoder, model.model.decoder, torch.tensor([*output, *[3] * BLOCK])
    embedded, rows = encoder.embed_tokens.weight[list(source)], decoder.embed_positions.weight[2 : 2 + len(ids)]
    copied = (rows @ copy.T @ (embedded + encoder.embed_positions.weight[2 : 2 + len(source)]).T).softmax(-1) @ embedded
    x, states = (
        torch.where(ids[:, None] == 3, copied, decoder.embed_tokens.weight[ids])[None],
        encoder(torch.tensor([source]))[0],
    )
    for layer in decoder.layers:
        x = layer(x + rows, torch.zeros(1, 1, len(ids), len(ids)), encoder_hidden_states=states)  # no causal mask
    return model.lm_head(x)[0, -BLOCK:].argmax(-1).tolist()
