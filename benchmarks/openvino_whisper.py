"""OpenVINO GenAI's Whisper, as a worker for `speech.py --openvino PYTHON MODEL`. It needs an environment of its own:

    python -m venv ov && ov/bin/pip install openvino-genai optimum-intel nncf av
    ov/bin/opt_in_out --opt_out
    ov/bin/optimum-cli export openvino --model openai/whisper-base --weight-format int8 MODEL

The second command switches OpenVINO's telemetry off.
"""

import json
import sys
import time
from pathlib import Path

import av
import numpy as np
import openvino_genai

SAMPLE_RATE = 16_000


def read(path: str) -> np.ndarray:
    if not path:  # a sound to warm up on
        return np.sin(np.arange(SAMPLE_RATE, dtype="float32") / 5) / 4
    resampler = av.AudioResampler("flt", "mono", SAMPLE_RATE)
    with av.open(path) as container:
        frames = [each for frame in container.decode(audio=0) for each in resampler.resample(frame)]
    return np.concatenate([frame.to_ndarray()[0] for frame in frames])


def main() -> None:
    job = json.loads(sys.argv[2])
    pipeline = openvino_genai.WhisperPipeline(sys.argv[1], "CPU", INFERENCE_NUM_THREADS=job["threads"])
    for line in sys.stdin:
        start = time.perf_counter()
        results = [pipeline.generate(read(path), return_timestamps=True) for path in json.loads(line)]
        seconds = time.perf_counter() - start
        outputs = [{"text": each.texts[0], "tokens": each.perf_metrics.get_num_generated_tokens()} for each in results]
        peak_kb = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
        print(json.dumps({"seconds": seconds, "outputs": outputs, "peak_mb": int(peak_kb) / 1024}), flush=True)


if __name__ == "__main__":
    main()
