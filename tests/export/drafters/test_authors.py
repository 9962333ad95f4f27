"""A pair trained and decoded by the SpecDec authors' own code, if $SPECDEC_FAIRSEQ_PAIR names its folder.

The folder holds verifier.pt, drafter.pt, their dictionaries, and that code's outputs in expected.jsonl.
"""

import json
import os
from pathlib import Path

import pytest

from specdec import runtime
from specdec.export import export

FOLDER = os.environ.get("SPECDEC_FAIRSEQ_PAIR")
END, BLOCK = 2, 6

pytestmark = pytest.mark.skipif(not FOLDER, reason="SPECDEC_FAIRSEQ_PAIR is not set")


@pytest.fixture(scope="module")
def expected():
    return [json.loads(line) for line in Path(FOLDER, "expected.jsonl").read_text(encoding="utf-8").splitlines()]


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    bundle = tmp_path_factory.mktemp("authors") / "bundle"
    export(Path(FOLDER, "verifier.pt"), bundle, drafter=Path(FOLDER, "drafter.pt"), engines="none")
    with runtime.Decoder(bundle, "cpu") as opened:
        yield opened


@pytest.mark.parametrize("length", [0, 3, "auto"])
def test_greedy_output(decoder, expected, length):
    results = decoder.generate_batch([line["source"] for line in expected], draft_length=length)
    assert [decoder.tokenize(line["source"]) for line in expected] == [line["source_ids"] for line in expected]
    assert [(r.token_ids, r.text) for r in results] == [
        ([*line["greedy_ids"], END], line["greedy_text"]) for line in expected
    ]


@pytest.mark.parametrize(("name", "beta", "tau"), [("beta1", 1, 0), ("beta3_tau1", 3, 1), ("beta5_tau3", 5, 3)])
def test_the_same_ids_and_the_same_tokens_in_each_step(decoder, expected, name, beta, tau):
    options, sources = {"draft_length": BLOCK, "beta": beta, "tau": tau}, [line["source"] for line in expected]
    for results in (
        [decoder.generate(source, **options) for source in sources],
        decoder.generate_batch(sources, **options),
    ):
        for result, line in zip(results, expected, strict=True):
            *earlier, last = line[name]["accepted"]  # the authors' code does not count the end token
            assert (result.token_ids, result.stats.tokens_by_step) == ([*line[name]["ids"], END], [*earlier, last + 1])


def test_beam_5(decoder, expected):
    results = decoder.generate_batch([line["source"] for line in expected], num_beams=5, early_stopping=True)
    assert [result.text for result in results] == [line["beam5"].replace("@@ ", "") for line in expected]
