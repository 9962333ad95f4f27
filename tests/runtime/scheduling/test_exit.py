"""A program may end while a daemon thread is inside a back end."""

import subprocess
import sys

import pytest

# The main thread ends during a step. The step reports when it returns, which is long after Python would have exited.
PROGRAM = """
import asyncio, atexit, os, sys, threading, time

def last_words():  # registered first, so that it runs after any plain handler of the runtime's
    print(len(asyncio.run(decoder.agenerate([5, 1], max_new_tokens=1)).token_ids), flush=True)
    slow.set()
    started.wait()

class Owner:
    def __del__(self):
        self.decoder.close()

atexit.register(last_words)
import specdec.runtime

owner = Owner()
cores = specdec.runtime.SharedCores()
owner.decoder = decoder = specdec.Decoder(sys.argv[1], "cpu", 1, cores=cores)
other = specdec.Decoder(sys.argv[1], "cpu", 1, cores=cores)
slow, started = threading.Event(), threading.Event()

def step(size):
    if slow.is_set():
        started.set()
        time.sleep(0.5)
        os.write(1, b"returned\\n")

decoder.watch_steps(step)
endless = {"source": "a\\n" * 9000, "split": "sentences", "min_new_tokens": 300}
if sys.argv[2] == "coroutine":
    work = lambda each: asyncio.run(each.agenerate(**endless))
else:
    work = lambda each: each.generate(**endless)
for each in (decoder, other):
    threading.Thread(target=work, args=[each], daemon=True).start()
while not decoder.status.active:
    time.sleep(0.01)
"""


@pytest.mark.parametrize("caller", ["coroutine", "thread"])
def test_the_exit_waits_for_one_step_and_comes_after_the_programs_own_handlers(zoo, caller):
    command = [sys.executable, "-P", "-c", PROGRAM, zoo.bundle("t5-v1.1", "int8"), caller]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.split()[:2] == ["1", "returned"]
