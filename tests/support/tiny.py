"""Tiny random checkpoints, made and decoded by transformers, which is the tests' reference."""

import functools
import io
import json
import random
import string
import tempfile
from pathlib import Path

import sentencepiece
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

VOCAB = 272

_T5 = {
    "vocab_size": VOCAB,
    "d_model": 48,
    "d_kv": 16,
    "d_ff": 80,
    "num_heads": 4,
    "num_layers": 3,
    "num_decoder_layers": 2,
    "decoder_start_token_id": 0,
}
_BART = {
    "vocab_size": VOCAB,
    "d_model": 64,
    "encoder_layers": 2,
    "decoder_layers": 2,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 96,
    "decoder_ffn_dim": 80,
    "max_position_embeddings": 400,
}

CONFIGS = {
    "t5": lambda **extra: transformers.T5Config(**_T5 | extra),
    "t5-v1.1": lambda **extra: transformers.T5Config(
        **_T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False} | extra
    ),
    "mt5": lambda **extra: transformers.MT5Config(**_T5 | extra),
    "bart": lambda **extra: transformers.BartConfig(**_BART | extra),
    "bart-scaled": lambda **extra: transformers.BartConfig(
        **_BART | {"scale_embedding": True, "activation_function": "silu", "tie_word_embeddings": False} | extra
    ),
}
_MARIAN = _BART | {
    "scale_embedding": True,
    "activation_function": "swish",
    "pad_token_id": 2,
    "decoder_start_token_id": 2,
}
_APART = {"share_encoder_decoder_embeddings": False, "decoder_vocab_size": 200}
_LANGUAGES = {"vocab_size": 400, "scale_embedding": True}

# These families use the same graph code as T5 or BART, and have tokenizers of their own.
OTHERS = {
    "umt5": lambda **extra: transformers.UMT5Config(**_T5 | {"tie_word_embeddings": False} | extra),
    "byt5": lambda **extra: CONFIGS["t5-v1.1"](vocab_size=384, **extra),
    "marian": lambda **extra: transformers.MarianConfig(**_MARIAN | extra),
    "marian-apart": lambda **extra: transformers.MarianConfig(**_MARIAN | _APART | extra),
    "pegasus": lambda **extra: transformers.PegasusConfig(
        **_BART | _LANGUAGES | {"activation_function": "relu"} | extra
    ),
    "mbart": lambda **extra: transformers.MBartConfig(**_BART | _LANGUAGES | extra),
    "mbart50": lambda **extra: transformers.MBartConfig(**_BART | _LANGUAGES | {"decoder_start_token_id": 2} | extra),
    "m2m100": lambda **extra: transformers.M2M100Config(**_BART | _LANGUAGES | extra),
    "nllb": lambda **extra: transformers.M2M100Config(**_BART | _LANGUAGES | extra),
}
UNTIED = {"t5-v1.1", "mt5", "umt5", "byt5"}


def make_model(kind, seed=0, **extra):
    """Make a model in which every tensor is random. The scales are chosen so that the output depends on the source."""
    torch.manual_seed(seed)
    model = transformers.AutoModelForSeq2SeqLM.from_config((CONFIGS | OTHERS)[kind](**extra)).eval()
    if kind in UNTIED:
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    with torch.no_grad():
        for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
            if "embed_positions" in name and kind in OTHERS and "mbart" not in kind:
                continue  # fixed sinusoids
            if "norm" in name and name.endswith("weight"):
                tensor.uniform_(0.6, 1.4)
            elif tensor.ndim == 1 or name == "final_logits_bias":
                tensor.normal_(std=0.1)
            elif "relative_attention_bias" in name:
                tensor.normal_(std=1.0)
            elif any(part in name for part in ("shared", "embed", "lm_head")):
                tensor.normal_(std=0.1 if kind in OTHERS and "t5" not in kind else 0.3)
            else:  # T5 does not scale its attention scores
                tensor.normal_(std=(0.4 if name.endswith(".q.weight") else 1.4) / tensor.shape[1] ** 0.5)
    return model


@functools.cache
def sentencepiece_model(seed):
    draw, model = random.Random(seed), io.BytesIO()
    words = ["".join(draw.choices(string.ascii_lowercase + "東é", k=draw.randint(1, 5))) for _ in range(150)]
    lines = [" ".join(draw.choices(words, k=8)) + draw.choice(".,?!'") for _ in range(300)]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_writer=model, vocab_size=120, num_threads=1, minloglevel=2
    )
    return model.getvalue()


def sentencepiece_pieces(seed):
    model = sentencepiece.SentencePieceProcessor(model_proto=sentencepiece_model(seed))
    return [model.id_to_piece(index) for index in range(3, len(model))]


_SCRATCH = tempfile.TemporaryDirectory()


def _file(name, content):
    path = Path(_SCRATCH.name, name)
    if isinstance(content, list):
        content = json.dumps({piece: index for index, piece in enumerate(dict.fromkeys(content))}).encode()
    path.write_bytes(content)
    return str(path)


def _other_tokenizer(kind):
    fairseq, pieces = ["<s>", "<pad>", "</s>", "<unk>"], sentencepiece_pieces(0)
    source, target = _file("source.spm", sentencepiece_model(0)), _file("target.spm", sentencepiece_model(1))
    if "marian" in kind:
        first, fill = ["</s>", "<unk>", "<pad>"], [f"▁w{index}" for index in range(VOCAB)]
        shared = list(dict.fromkeys([*first, ">>fra<<", ">>deu<<", *pieces[::-1], *sentencepiece_pieces(1), *fill]))
        apart = _file("target_vocab.json", [*first, *sentencepiece_pieces(1), *fill][:200]) if "apart" in kind else None
        vocab = _file("marian.json", shared[:VOCAB])
        return transformers.MarianTokenizer(source, target, vocab, apart, "en", "fr", separate_vocabs=bool(apart))
    if kind == "m2m100":
        vocab = _file("m2m100.json", [*fairseq, *pieces[::-1], *(f"▁w{index}" for index in range(179))])
        codes = transformers.models.m2m_100.tokenization_m2m_100.FAIRSEQ_LANGUAGE_CODES["m2m100"]
        return transformers.M2M100Tokenizer(vocab, source, extra_special_tokens=[f"__{code}__" for code in codes])
    if kind == "nllb":
        merges = [("▁", "t"), ("h", "e"), ("▁t", "he")]
        vocab = [*fairseq, "▁", *string.ascii_letters, *string.punctuation, *map("".join, merges)]
        return transformers.NllbTokenizer(vocab={piece: index for index, piece in enumerate(vocab)}, merges=merges)
    if kind == "pegasus":
        special = ["<pad>", "</s>", "<mask_1>", "<mask_2>", "<unk>"]
        return transformers.PegasusTokenizer(vocab=[(piece, 0.0) for piece in special] + [(p, -3.0) for p in pieces])
    module = getattr(getattr(transformers.models, kind), f"tokenization_{kind}")
    vocab = (
        [(p, 0.0) for p in fairseq] + [(p, -3.0) for p in pieces] + [(p, 0.0) for p in module.FAIRSEQ_LANGUAGE_CODES]
    )
    return {"mbart": transformers.MBartTokenizer, "mbart50": transformers.MBart50Tokenizer}[kind](vocab=vocab)


def make_tokenizer(kind):
    if kind == "byt5":
        return transformers.ByT5Tokenizer()
    if kind in OTHERS and kind != "umt5":
        return _other_tokenizer(kind)
    if "t5" in kind:
        pieces = ["▁", *string.ascii_letters, *string.digits, *string.punctuation, "▁the", "▁is", "ing", "東", "é"]
        pieces += [f"▁{letter}" for letter in string.ascii_letters] + [
            a + b for a in "aeiou" for b in string.ascii_lowercase[:23]
        ]
        vocab = [("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0)] + [(piece, -3.0) for piece in pieces]
        return transformers.T5Tokenizer(vocab=vocab, extra_ids=0, clean_up_tokenization_spaces=True)
    merges = [("Ġ", "t"), ("h", "e"), ("Ġt", "he"), ("i", "n")]
    pieces = ["<s>", "<pad>", "</s>", "<unk>", *sorted(ByteLevel.alphabet()), *map("".join, merges), "<mask>"]
    return transformers.BartTokenizer(vocab={piece: index for index, piece in enumerate(pieces)}, merges=merges)


def text_of(kind, ids):
    """Decode as transformers does, but with U+FFFD for the unknown token, which transformers leaves out."""
    tokenizer = make_tokenizer(kind)
    hidden = set(tokenizer.all_special_ids) - {tokenizer.unk_token_id}
    return tokenizer.decode([token for token in ids if token not in hidden]).replace(tokenizer.unk_token, "\ufffd")


def save(model, kind, folder, **options):
    model.save_pretrained(folder, **options)
    make_tokenizer(kind).save_pretrained(folder)
    return folder


def sources(count, seed=0, longest=40):
    draw = random.Random(seed)
    return [[draw.randrange(4, VOCAB) for _ in range(draw.randint(1, longest))] for _ in range(count)]


def greedy(model, source, **options):
    ids = torch.tensor([source])
    options = {"num_beams": 1, "do_sample": False} | options
    return model.generate(ids, attention_mask=torch.ones_like(ids), **options)[0, 1:].tolist()


@torch.no_grad()
def logits(model, source, target):
    return model(input_ids=torch.tensor([source]), decoder_input_ids=torch.tensor([target])).logits[0]


AWKWARD = [
    "",
    " ",
    "東京は大きい",
    "🙂 👩‍👩‍👧",
    "a\u00a0b\u2003c  d\te\n",
    " leading",
    "é é ﬁ",
    "a </s> b",
    "x<added>y <added>",
]
