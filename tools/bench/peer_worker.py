"""One system under test, which peers.py runs as a script. It answers each line, a JSON list of texts, with one line.

For speech the texts are paths. Timings include tokenizing and reading the audio. Each library is imported only in its
own process, so that each peak memory is measured separately.
"""

import importlib
import json
import shutil
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

WorkerJob = dict[str, Any]
Decode = Callable[[list[str]], list[dict[str, Any]]]


def specdec(job: WorkerJob) -> Decode:
    from specdec import runtime

    decoder = runtime.Decoder(
        job["bundle"], job["device"], job["threads"], backend=job["backend"], max_batch_size=job["slots"], warm_up=True
    )

    def output(result: runtime.Result) -> dict[str, Any]:
        stats = result.stats
        tokens = len(result.token_ids)
        return {"text": result.text, "tokens": tokens, "steps": stats.steps, "encode": stats.encode_seconds}

    def transcribe(path: str) -> dict[str, Any]:
        # Voice detection would skip the short sound, and the model would not run.
        options = job["options"] if path else job["options"] | {"vad_filter": False}
        transcript = decoder.transcribe(path or _short_sound(), **options)
        return output(transcript.as_result()) | {"words": _words(transcript.segments)}

    def decode(texts: list[str]) -> list[dict[str, Any]]:
        if "speech" in job:
            return list(map(transcribe, texts))
        return list(map(output, decoder.generate_batch(texts, **job["options"] | {"truncate": True})))

    return decode


class _OriginalTokenizer:
    """Gives transformers' tokenizer the interface of `tokenizers`, for models that have no plain tokenizer.json."""

    def __init__(self, job: WorkerJob) -> None:
        self._inner = _load_tokenizer(job)
        self._limit = job["source_length"]
        self.id_to_token = self._inner.convert_ids_to_tokens
        self.token_to_id = (getattr(self._inner, "target_encoder", None) or self._inner.get_vocab()).get

    def encode(self, text: str) -> SimpleNamespace:
        ids = self._inner.encode(text, truncation=True, max_length=self._limit)
        return SimpleNamespace(tokens=self.id_to_token(ids))

    def decode(self, ids: list[int]) -> str:
        return str(self._inner.decode(ids, skip_special_tokens=True))


def _load_tokenizer(job: WorkerJob) -> Any:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(job["original"], trust_remote_code=False)
    if job["source_lang"]:
        tokenizer.src_lang = job["source_lang"]
    return tokenizer


def ctranslate2(job: WorkerJob) -> Decode:
    if job["tokenizer"] is None:
        tokenizer: Any = _OriginalTokenizer(job)
    else:
        # CTranslate2 imports these for its converters if they are installed. They would add to its memory unfairly.
        sys.modules.update(dict.fromkeys(("torch", "transformers")))  # type: ignore[arg-type]
        tokenizer = importlib.import_module("tokenizers").Tokenizer.from_file(job["tokenizer"])
        tokenizer.no_padding()
        tokenizer.enable_truncation(job["source_length"])
    device, _, index = job["device"].partition(":")
    threads = {"inter_threads": job["replicas"], "intra_threads": job["threads"] // job["replicas"]}
    translator = importlib.import_module("ctranslate2").Translator(
        job["model"], device, device_index=int(index or 0), compute_type=job["type"], **threads
    )
    rules = job["settings"]
    first = rules["forced_bos_token_id"]
    banned = [*rules["bad_words_ids"], *([token] for token in rules["suppress_tokens"])]
    forced_at_end = 0 if rules["forced_eos_token_id"] == [] else 1  # which CTranslate2's length does not count

    def decode(texts: list[str], start: Sequence[int] = ()) -> list[dict[str, Any]]:
        """Force each output to begin with `start`, which includes any forced first token."""
        opening = [tokenizer.id_to_token(token) for token in start or ([] if first is None else [first])]
        results = translator.translate_batch(
            [tokenizer.encode(job["prefix"] + text).tokens for text in texts],
            target_prefix=[opening] * len(texts) if opening else None,
            beam_size=rules["num_beams"],
            length_penalty=rules.get("length_penalty", 1),
            max_batch_size=job["batch_size"],
            max_input_length=0,
            max_decoding_length=rules["max_new_tokens"] - forced_at_end,
            min_decoding_length=rules["min_new_tokens"],
            no_repeat_ngram_size=rules["no_repeat_ngram_size"],
            repetition_penalty=rules["repetition_penalty"],
            suppress_sequences=[[tokenizer.id_to_token(token) for token in tokens] for tokens in banned] or None,
        )
        outputs = [[tokenizer.token_to_id(token) for token in result.hypotheses[0]] for result in results]
        known = ([token for token in ids if token is not None] for ids in outputs)
        return [{"text": tokenizer.decode(ids), "tokens": len(ids) + 1, "ids": ids} for ids in known]

    return decode


def transformers(job: WorkerJob) -> Decode:
    import torch
    from transformers import AutoModelForSeq2SeqLM

    torch.set_num_threads(job["threads"])
    torch.backends.cuda.enable_cudnn_sdp(False)  # it would build a plan for each new length, inside the timed turns
    name = job["type"]
    if name == "int8":  # which transformers lacks
        name = "float32" if job["device"] == "cpu" else "float16"
    tokenizer = _load_tokenizer(job)
    model = AutoModelForSeq2SeqLM.from_pretrained(job["model"], dtype=getattr(torch, name), trust_remote_code=False)
    model.to(job["device"]).eval()
    settings = {key: None if value == [] else value for key, value in job["settings"].items()}

    def decode(texts: list[str]) -> list[dict[str, Any]]:
        outputs = []
        for start in range(0, len(texts), job["batch_size"]):
            batch = [job["prefix"] + text for text in texts[start : start + job["batch_size"]]]
            inputs = tokenizer(
                batch, padding=True, truncation=True, max_length=job["source_length"], return_tensors="pt"
            )
            outputs += model.generate(**inputs.to(job["device"]), **settings, do_sample=False)[:, 1:].tolist()
        kept = ([token for token in ids if token != tokenizer.pad_token_id] for ids in outputs)
        return [{"text": tokenizer.decode(ids, skip_special_tokens=True), "tokens": len(ids)} for ids in kept]

    return decode


def faster_whisper(job: WorkerJob) -> Decode:
    sys.modules.update(dict.fromkeys(("torch", "transformers")))  # type: ignore[arg-type]
    shutil.copy(job["tokenizer"], Path(job["model"], "tokenizer.json"))  # or faster-whisper would download one
    if (features := Path(job["original"], "preprocessor_config.json")).is_file():
        shutil.copy(features, job["model"])
    device, _, index = job["device"].partition(":")
    model = importlib.import_module("faster_whisper").WhisperModel(
        job["model"], device, int(index or 0), compute_type=job["type"], cpu_threads=job["threads"]
    )
    rules = job["settings"]
    settings = {name: rules[name] for name in ("language", "task", "temperature", "no_speech_threshold")}
    settings |= {name: rules[name] for name in ("length_penalty", "repetition_penalty", "no_repeat_ngram_size")}
    settings |= {name: rules[name] for name in ("word_timestamps", "multilingual")}
    if job["window_batch"] > 1:
        model = importlib.import_module("faster_whisper").BatchedInferencePipeline(model)
        settings["batch_size"] = job["window_batch"]

    def transcribe(path: str) -> dict[str, Any]:
        segments, _ = model.transcribe(
            path or _short_sound(),
            beam_size=rules["num_beams"],
            best_of=1,  # the number of samples at each fallback temperature
            max_new_tokens=rules["max_new_tokens"],
            without_timestamps=not rules["timestamps"],
            initial_prompt=rules["prompt"] or None,
            condition_on_previous_text=rules["condition_on_prev_tokens"],
            compression_ratio_threshold=rules["compression_ratio_threshold"],
            log_prob_threshold=rules["logprob_threshold"],
            **settings,
        )
        found = list(segments)
        text = "".join(each.text for each in found)
        return {"text": text, "tokens": sum(len(each.tokens) for each in found), "words": _words(found)}

    return lambda paths: list(map(transcribe, paths))


def _words(segments: Sequence[Any]) -> list[tuple[str, float, float]]:
    return [(word.word, word.start, word.end) for segment in segments for word in segment.words or ()]


def _short_sound() -> Any:
    """Make a second of sound to warm up on, since a real recording may take minutes."""
    numpy = importlib.import_module("numpy")
    return numpy.sin(numpy.arange(16_000, dtype="float32") / 5) / 4


def main() -> None:
    job = json.loads(sys.argv[1])
    systems = {system.__name__: system for system in (specdec, ctranslate2, transformers, faster_whisper)}
    decode = systems[job["system"].replace("-", "_")](job)
    for line in sys.stdin:
        start = time.perf_counter()
        outputs = decode(json.loads(line))
        seconds = time.perf_counter() - start
        print(json.dumps({"seconds": seconds, "outputs": outputs, "peak_mb": _peak_mb()}), flush=True)


def _peak_mb() -> float | None:
    """Read the peak memory, on Linux only. getrusage would include the parent's memory at the fork."""
    status = Path("/proc/self/status")
    lines = status.read_text().splitlines() if status.exists() else []
    return next((int(line.split()[1]) / 1024 for line in lines if line.startswith("VmHWM")), None)


if __name__ == "__main__":
    main()
