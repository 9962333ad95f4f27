"""Tiny random Whisper checkpoints, made and decoded by transformers, and sounds for them to transcribe."""

import fractions
import io
from pathlib import Path

import numpy as np
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel
from transformers.models.whisper.tokenization_whisper import LANGUAGES

RATE = 16_000
WINDOW = 2  # seconds, in place of 30
POSITIONS = 64  # of the decoder

# eSpeak NG synthesized both recordings.
SPOKEN = {code: Path(__file__).with_name(f"spoken_{code}.opus") for code in ("en", "de")}

# For each kind, the number of text tokens, languages, mel bins and timestamps. All but "small" match a real model.
KINDS = {
    "small": (256, 99, 80, 50 * WINDOW + 1),
    "en": (50256, 99, 80, 1501),
    "99": (50257, 99, 80, 1501),
    "v3": (50257, 100, 128, 1501),
}


def make_tokenizer(kind):
    texts, languages, _, timestamps = KINDS[kind]
    letters = sorted(ByteLevel.alphabet())
    pieces = [*letters, *(first + second for first in letters for second in letters)][:texts]
    special = ["endoftext", "startoftranscript", *list(LANGUAGES)[:languages], "translate", "transcribe"]
    special += ["startoflm", "startofprev", "nocaptions" if kind == "en" else "nospeech", "notimestamps"]
    special = [f"<|{name}|>" for name in special]
    vocab = {piece: index for index, piece in enumerate([*pieces, special[0]])}
    tokenizer = transformers.WhisperTokenizer(vocab=vocab, merges=[], extra_special_tokens=special[1:])
    tokenizer.add_tokens([f"<|{index / 50:.2f}|>" for index in range(timestamps)])
    return tokenizer


def make_model(kind="small", seed=0, **extra):
    """Make a random Whisper whose output depends on the sound, and has text, timestamps and the end token."""
    texts, languages, bins, timestamps = KINDS[kind]
    end, start, translate = texts, texts + 1, texts + 2 + languages
    no_timestamps = translate + 5
    tokens = {"pad_token_id": end, "bos_token_id": end, "eos_token_id": end, "decoder_start_token_id": start}
    sizes = {"d_model": 48, "encoder_attention_heads": 2, "decoder_attention_heads": 3, "num_mel_bins": bins}
    sizes |= {"encoder_layers": 2, "decoder_layers": 2, "encoder_ffn_dim": 64, "decoder_ffn_dim": 80}
    sizes |= {"max_source_positions": 50 * WINDOW, "max_target_positions": POSITIONS}
    config = transformers.WhisperConfig(vocab_size=no_timestamps + 1 + timestamps, **tokens | sizes | extra)
    torch.manual_seed(seed)
    model = transformers.WhisperForConditionalGeneration(config).eval()
    with torch.no_grad():
        for name, tensor in model.named_parameters():
            if "norm" in name and name.endswith("weight"):
                tensor.uniform_(0.6, 1.4)
            elif tensor.ndim == 1:
                tensor.normal_(std=0.1)
            elif "embed" in name or "proj_out" in name:
                tensor.normal_(std=0.35)
            else:
                tensor.normal_(std=2 / tensor[0].numel() ** 0.5)
        model.proj_out.weight[no_timestamps + 1 :] *= 0.8
        model.proj_out.weight[end] *= 1.6
    model.generation_config = transformers.GenerationConfig(
        **tokens,
        max_length=POSITIONS,
        suppress_tokens=[7, 8, *range(start, no_timestamps)],
        begin_suppress_tokens=[220, end],
        no_timestamps_token_id=no_timestamps,
        prev_sot_token_id=no_timestamps - 2,
        max_initial_timestamp_index=10,
        is_multilingual=kind != "en",
    )
    if kind != "en":
        codes = list(LANGUAGES)[:languages]
        model.generation_config.lang_to_id = {f"<|{code}|>": start + 1 + index for index, code in enumerate(codes)}
        model.generation_config.task_to_id = {"translate": translate, "transcribe": translate + 1}
        model.generation_config.forced_decoder_ids = [[1, None], [2, translate + 1]]
    return model


def save(model, kind, folder):
    model.save_pretrained(folder)
    make_tokenizer(kind).save_pretrained(folder)
    return folder


def sound(seconds, seed=0, rate=RATE):
    """Synthesize a new chord below 4 kHz every tenth of a second. A seed gives the same sound at any sample rate."""
    draw = np.random.default_rng(seed)
    times = np.arange(round(seconds * rate)) / rate
    chords = draw.uniform(100, 3900, (int(10 * seconds) + 1, 6))
    loudness = draw.uniform(0.01, 0.1, chords.shape)
    now = (10 * times).astype(int)
    waves = loudness[now] * np.sin(2 * np.pi * chords[now] * times[:, None])
    return (waves.sum(axis=1) * np.sin(10 * np.pi * times) ** 2).astype(np.float32)


def hum(seconds):
    times = np.arange(round(seconds * RATE)) / RATE
    return (0.02 * sum(np.sin(2 * np.pi * 50 * number * times) / number for number in range(1, 8))).astype(np.float32)


def write_audio(path, samples, codec="pcm_f32le", rate=RATE, layout="mono", **settings):
    """Write an audio file with the same samples in every channel."""
    import av  # only here, so that the other tests run on a machine that lacks it

    with av.open(str(path), "w", **settings) as container:
        stream = container.add_stream(codec, rate=rate, layout=layout)
        channels = np.repeat(samples, av.AudioLayout(layout).nb_channels)
        frame = av.AudioFrame.from_ndarray(channels[None], format="flt", layout=layout)
        frame.sample_rate, frame.time_base, frame.pts = rate, fractions.Fraction(1, rate), 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return path


class Unseekable(io.RawIOBase):
    """Bytes that can be read only once, as from a pipe."""

    def __init__(self, content):
        self.readinto = io.BytesIO(content).readinto

    def readable(self):
        return True


def features(model, samples):
    extractor = transformers.WhisperFeatureExtractor(model.config.num_mel_bins)
    length = max(len(samples), 320 * model.config.max_source_positions)
    return extractor(samples, sampling_rate=RATE, max_length=length, return_tensors="pt")["input_features"]


def segments(model, samples, **options):
    """Transcribe with transformers, and return its segments."""
    options = {"return_timestamps": True} | options
    return model.generate(features(model, samples), return_segments=True, **options)["segments"][0]


def ids(model, samples, **options):
    return [token for segment in segments(model, samples, **options) for token in segment["tokens"].tolist()]


ONE_ATTEMPT = {"temperature": 0, "no_speech_threshold": None, "vad_filter": False}  # as transformers does by default
