"""Measure what voice detection keeps out of a transcript, what it loses, and what it costs.

DATA is a folder with dev.jsonl, long.opus and long.txt. Only the English clips are used. All sounds are seeded.
Run nothing else during the part named time.
"""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import NamedTuple

import jiwer
import numpy as np
from transformers.models.whisper.english_normalizer import EnglishTextNormalizer
from wer import word_error_rate

from specdec.engines.backends.contract import Array
from specdec.runtime import Decoder, Transcript
from specdec.runtime.speech.audio import read_samples
from specdec.runtime.speech.features import SAMPLE_RATE


class Clip(NamedTuple):
    samples: Array
    reference: str


def in_16_bits(samples: Array) -> Array:
    return (np.round(samples * 32767) / 32767).astype(np.float32)


def dither(seconds: float, draw: np.random.Generator) -> Array:
    return (draw.integers(-1, 2, int(seconds * SAMPLE_RATE)) / 32767).astype(np.float32)


def tone(seconds: float, pitch: float, harmonics: int, decay: float = 0.0) -> Array:
    time = np.arange(int(seconds * SAMPLE_RATE)) / SAMPLE_RATE
    wave = sum(np.sin(2 * np.pi * pitch * number * time) / number for number in range(1, harmonics + 1))
    return wave * np.exp(-decay * time)


def music(seconds: float, draw: np.random.Generator) -> Array:
    """Make major chords, or a melody, on random degrees of a scale."""
    intervals = (1, 1.26, 1.5) if draw.random() < 0.5 else (1,)
    length, harmonics, decay = draw.choice([0.25, 0.5, 1]), draw.integers(2, 9), draw.uniform(0, 4)
    roots = 220 * 2 ** (draw.choice([0, 2, 4, 5, 7, 9], int(seconds / length)) / 12)
    notes = [sum(tone(length, root * interval, harmonics, decay) for interval in intervals) for root in roots]
    return 0.05 * np.concatenate(notes)


def in_noise(samples: Array, decibels: float) -> Array:
    """Add white noise that is this much quieter."""
    noise = np.random.default_rng(len(samples)).normal(0, samples.std() * 10 ** (-decibels / 20), len(samples))
    return in_16_bits(samples + noise)


def distant(samples: Array) -> Array:
    """Imitate the far end of a hall: an echo that is 6 dB above the direct sound and lasts 0.9 s, 20 dB quieter."""
    time = np.arange(int(0.9 * SAMPLE_RATE)) / SAMPLE_RATE
    echo = np.random.default_rng(0).normal(size=len(time)) * 10 ** (-3 * time / 0.9)
    echo /= np.linalg.norm(echo)
    echo[0] = 0.5
    size = 1 << (len(samples) + len(echo)).bit_length()
    return in_noise(np.fft.irfft(np.fft.rfft(samples, size) * np.fft.rfft(echo, size))[: len(samples)] / 10, 20)


CONDITIONS: dict[str, Callable[[Array], Array]] = {
    "clean": lambda samples: samples,
    "30 dB quieter": lambda samples: in_16_bits(samples * 10 ** (-30 / 20)),
    "in noise at 5 dB": lambda samples: in_noise(samples, 5),
    "distant": distant,
}


def without_speech(decoder: Decoder, clips: list[Clip], long: Clip, data: Path) -> None:
    draw = np.random.default_rng(0)
    parts = []
    for _ in range(10):
        hum = draw.uniform(0.002, 0.05) * tone(10, draw.choice([50, 60]), 7)
        parts += [np.zeros(10 * SAMPLE_RATE), dither(10, draw), hum, music(15, draw), music(15, draw)]
    samples = in_16_bits(np.concatenate(parts))
    for vad_filter in (False, True):
        words = len(decoder.transcribe(samples, vad_filter=vad_filter).text.split())
        print(f"{len(samples) / SAMPLE_RATE:.0f} s without speech, {vad_filter=}: {words} words", flush=True)


def with_pauses(decoder: Decoder, clips: list[Clip], long: Clip, data: Path) -> None:
    references = [clip.reference for clip in clips]
    alone = word_error_rate(references, [decoder.transcribe(clip.samples).text for clip in clips])
    print(f"The clips one by one: {alone:.2f}%")
    for longest, vad_filter in ((40, False), (40, True), (5, True)):
        draw = np.random.default_rng(0)
        parts = [part for clip in clips for part in (dither(draw.uniform(0, longest), draw), clip.samples)]
        edges = np.cumsum([len(part) for part in parts]).reshape(-1, 2) / SAMPLE_RATE
        transcript = decoder.transcribe(np.concatenate(parts), vad_filter=vad_filter)
        rate = word_error_rate([" ".join(references)], [transcript.text])
        misplaced = f"{count_misplaced(transcript, references, edges)} of {len(transcript.segments)} segments misplaced"
        print(f"Pauses of 0 to {longest} s, {vad_filter=}: {rate:.2f}%, {misplaced}", flush=True)


def count_misplaced(transcript: Transcript, references: list[str], edges: Array) -> int:
    """Count the segments that start or end more than 1 s outside the clips that their words are from."""
    normalize = EnglishTextNormalizer({})
    said = [(word, clip) for clip, text in enumerate(references) for word in normalize(text).split()]
    written = [(word, each) for each in transcript.segments for word in normalize(each.text).split()]
    (chunks,) = jiwer.process_words(*(" ".join(word for word, _ in side) for side in (said, written))).alignments
    sources: dict[int, list[int]] = {}
    for chunk in (chunk for chunk in chunks if chunk.type == "equal"):
        for offset in range(chunk.ref_end_idx - chunk.ref_start_idx):
            segment = written[chunk.hyp_start_idx + offset][1]
            sources.setdefault(id(segment), []).append(said[chunk.ref_start_idx + offset][1])
    count = 0
    for segment in transcript.segments:
        # A segment without any correct word may lie in any clip.
        clips = sources.get(id(segment)) or [int(np.abs(edges.mean(axis=1) - segment.start).argmin())]
        count += segment.start < edges[clips[0], 0] - 1 or segment.end > edges[clips[-1], 1] + 1
    return count


def hard_voices(decoder: Decoder, clips: list[Clip], long: Clip, data: Path) -> None:
    for name, change in CONDITIONS.items():
        for label, recordings in (("clips", clips), ("long", [long])):
            changed = [change(each.samples) for each in recordings]
            rates = []
            for vad_filter in (False, True):
                texts = [decoder.transcribe(samples, vad_filter=vad_filter).text for samples in changed]
                rates.append(word_error_rate([each.reference for each in recordings], texts))
            print(f"{label}, {name}: {rates[0]:.2f}% without voice detection, {rates[1]:.2f}% with it", flush=True)


def cost(decoder: Decoder, clips: list[Clip], long: Clip, data: Path) -> None:
    ratios = []
    for _ in range(7):
        seconds = []
        for vad_filter in (False, True):
            start = perf_counter()
            decoder.transcribe(data / "long.opus", vad_filter=vad_filter)
            seconds.append(perf_counter() - start)
        ratios.append(seconds[1] / seconds[0])
    print(f"Time with voice detection: {median(ratios):.3f}x ({min(ratios):.3f} to {max(ratios):.3f})")


PARTS = {"silence": without_speech, "pauses": with_pauses, "voices": hard_voices, "time": cost}


def read_clip(path: Path, reference: str) -> Clip:
    return Clip(np.concatenate(list(read_samples(path))), reference)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", metavar="BUNDLE")
    parser.add_argument("data", metavar="DATA", type=Path)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    records = map(json.loads, (args.data / "dev.jsonl").read_text(encoding="utf-8").splitlines())
    clips = [read_clip(args.data / each["audio"], each["reference"]) for each in records if each["language"] == "en"]
    long = read_clip(args.data / "long.opus", (args.data / "long.txt").read_text(encoding="utf-8"))
    with Decoder(args.bundle, "cpu", args.threads) as decoder:
        for part in args.parts:
            PARTS[part](decoder, clips, long, args.data)


if __name__ == "__main__":
    main()
