"""Each drafter design learns a toy task, and its graphs draft what its torch model does."""

import functools
import json
import random
import shutil
from itertools import islice
from types import SimpleNamespace

import pytest
import torch
from support import tiny
from support.drafting import loop_of

from specdec import runtime
from specdec.engines.bundle.files import Bundle
from specdec.export import ExportError, export
from specdec.export.checkpoints.checkpoint import read_checkpoint
from specdec.export.drafters.batch import run_verifier
from specdec.export.drafters.pairing import load_drafter
from specdec.export.training import corpus, learner
from specdec.export.training.train import train

DESIGNS = ["attached", "independent", "heads"]
LIMITS = {"max_source_length": 64, "max_target_length": 32, "max_batch_size": 4, "draft_lengths": [4, 8]}
_draw = random.Random(0)
TEXTS = [" ".join(_draw.choices("abcdef", k=_draw.randint(3, 8))) + _draw.choice("?!") for _ in range(400)]
UNSEEN = ["f e d c b a f e d?", "a a a a a a a a a!", "c d c d c d c d c!", "b?", "e f!"]


def toy_model(kind, folder):
    """The toy task: count on from a number that the source's first letter decides. Nothing can be copied."""
    model, tokenizer = tiny.make_model(kind), tiny.make_tokenizer(kind)
    optimizer = torch.optim.Adam(model.parameters(), lr=1.5e-3)
    for step in range(100):
        texts = TEXTS[step % 25 :: 25]
        labels = torch.tensor([150 + 7 * "abcdef".index(text[0]) for text in texts])[:, None] + torch.arange(24)
        optimizer.zero_grad()
        model(**tokenizer(texts, padding=True, return_tensors="pt"), labels=labels).loss.backward()
        optimizer.step()
    model.generation_config.update(max_new_tokens=24, min_new_tokens=24)
    return tiny.save(model, kind, folder)


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    root = tmp_path_factory.mktemp("lab")
    (root / "texts").write_text("\n".join(TEXTS))
    model = functools.cache(lambda kind: toy_model(kind, root / kind))

    @functools.cache
    def drafter(kind, design):
        path = root / f"{kind}-{design}.pt"
        train(model(kind), root / "texts", path, design=design, max_steps=80, data=root / f"{kind}.data", device="cpu")
        return path

    @functools.cache
    def bundle(kind, design, precision):
        return export(
            drafter(kind, design), root / f"{kind}-{design}-{precision}", precision=precision, engines="none", **LIMITS
        )

    return SimpleNamespace(texts=root / "texts", model=model, drafter=drafter, bundle=bundle)


def ids(results):
    return [result.token_ids for result in results]


@pytest.mark.parametrize("precision", ["fp32", "int8"])
@pytest.mark.parametrize("kind", ["t5-v1.1", "bart"])
@pytest.mark.parametrize("design", DESIGNS)
def test_each_design_learns_and_changes_no_output(lab, kind, design, precision):
    with runtime.Decoder(lab.bundle(kind, design, precision), "cpu") as decoder:
        plain = ids(decoder.generate(text, draft_length=0) for text in UNSEEN)
        alone = [decoder.generate(text, draft_length=8) for text in UNSEEN]
        assert (
            ids(alone)
            == ids(decoder.generate_batch(UNSEEN))
            == ids(decoder.generate_batch(UNSEEN, draft_length=3))
            == plain
        )
    assert len({token for output in plain for token in output}) > 30  # the verifier has learned to count
    assert sum(map(len, plain)) / sum(result.stats.steps for result in alone) > 3  # copying gets about 1


def torch_drafts(path, source, output):
    """The torch model's draft at every anchor, written out plainly."""
    checkpoint = read_checkpoint(str(path))
    drafter, length = load_drafter(str(path), checkpoint), 8
    head, batch = drafter.head, run_verifier(checkpoint.model, [(source, output)], checkpoint.info.start_token)
    states, extra = drafter.states(batch, length), head.extra_ids(batch)
    tokens, chances = torch.cat([head.shortlist, extra[0]]), head.logits(states, extra)[0].log_softmax(-1)
    drafts = []
    for anchor, last in enumerate(batch.last[0].tolist()):
        drafts.append([last])
        for at in range(anchor * length, (anchor + 1) * length):
            top, columns = chances[at].topk(min(12, len(tokens)))
            if head.link:
                context, rows = (
                    head.link.context.weight @ states[0, at] + head.link.context.bias,
                    head.vocabulary.weight,
                )
                top = top + head.link(context[None], rows[drafts[-1][-1]][None], rows[tokens[columns]][None])[0]
            drafts[-1].append(int(tokens[columns[top.argmax()]]))
    return [draft[1:] for draft in drafts]


def record_drafts(monkeypatch):
    """What the graph drafts for each request and position, before the rules and the copy drafter have their say."""
    from specdec.runtime.drafters import neural

    seen, allowed = {}, neural._allowed

    def spy(request, guesses):
        seen[tuple(request.source), request.position] = [token for token, _ in guesses]
        return allowed(request, guesses)

    monkeypatch.setattr(neural, "_allowed", spy)
    return seen


@pytest.mark.parametrize("backend", ["onnxruntime-cpu", "tensorrt", "onnxruntime-cuda"])
@pytest.mark.parametrize("kind", ["t5-v1.1", "bart"])
@pytest.mark.parametrize("design", DESIGNS)
def test_exported_drafts_equal_the_torch_models(lab, tmp_path, monkeypatch, request, kind, design, backend):
    bundle = lab.bundle(kind, design, "fp32")
    if backend != "onnxruntime-cpu":
        bundle = shutil.copytree(bundle, tmp_path / "bundle")
        request.getfixturevalue("machine").add_engines(bundle, "tensorrt")
    with runtime.Decoder(bundle, backend=backend) as decoder:
        seen = record_drafts(monkeypatch)
        results = decoder.generate_batch(UNSEEN, draft_length=8)  # five texts in four slots, so rows move
        sources = [tuple(decoder.tokenize(text)) for text in UNSEEN]
    expected = {
        s: torch_drafts(lab.drafter(kind, design), s, r.token_ids) for s, r in zip(sources, results, strict=True)
    }
    assert len(seen) > 12
    for (source, position), draft in seen.items():
        assert draft == expected[source][position][: len(draft)]


@pytest.mark.parametrize(("design", "precision"), [("attached", "int8"), ("independent", "fp16"), ("heads", "bf16")])
def test_a_drafters_engines_build_with_draft_length_profiles(lab, tmp_path, cli, design, precision):
    pytest.importorskip("tensorrt_rtx")
    bundle = shutil.copytree(lab.bundle("t5-v1.1", design, precision), tmp_path / "bundle")
    done = cli("build", bundle, "--engines", "tensorrt-rtx", "--compute-capability", "8.9")
    assert done.status == 0, done.err
    engine = Bundle.open(bundle).manifest.engines[0].engines["drafter"]
    assert [profile["width"].max for profile in engine.profiles] == [1, 5, 9]
    assert cli("profile", bundle, "-o", tmp_path / "profile").status == 0
    assert (tmp_path / "profile/drafter.2/inputs.py").exists()


@pytest.mark.parametrize("design", ["independent", "attached"])
def test_a_drafter_that_sat_out_some_steps_catches_up(lab, monkeypatch, design):
    with runtime.Decoder(lab.bundle("bart", design, "fp32"), "cpu") as decoder:
        loop, seen = loop_of(decoder), record_drafts(monkeypatch)
        request = decoder._request(UNSEEN[0], decoder._options({"draft_length": 8}))
        drafter, loop.drafter = loop.drafter, None
        loop.join([request])
        for _ in range(20):
            loop.step()
        loop.drafter = drafter
        loop.finish([])
    expected = torch_drafts(lab.drafter("bart", design), request.source, request.history[1:])
    assert seen[tuple(request.source), 20] == expected[20][:3]


def test_a_long_match_in_the_source_is_copied_and_plain_decoding_drafts_nothing(lab, monkeypatch):
    with runtime.Decoder(lab.bundle("t5-v1.1", "attached", "fp32"), "cpu") as decoder:
        seen = record_drafts(monkeypatch)
        decoder.generate(UNSEEN[0], draft_length=0)
        request = decoder._request(list(range(100, 160)), decoder._options({"draft_length": 8}))
        request.history += range(100, 115)
        (draft,) = loop_of(decoder).drafter.draft([request], [8])
    assert (draft.tokens, seen) == (list(range(115, 123)), {})


def test_relaxed_output_does_not_depend_on_the_batch_or_on_earlier_requests(lab):
    with runtime.Decoder(lab.bundle("t5-v1.1", "attached", "int8"), "cpu") as decoder:
        alone = ids(decoder.generate(text, beta=5, tau=3.0) for text in UNSEEN)
        assert ids(decoder.generate_batch(UNSEEN, beta=5, tau=3.0)) == alone != ids(decoder.generate_batch(UNSEEN))


def test_the_verifier_as_its_own_drafter_has_every_draft_accepted(zoo, tmp_path):
    bundle = export(zoo.folder("t5-v1.1"), tmp_path / "bundle", drafter=zoo.folder("t5-v1.1"), max_batch_size=2)
    sources = tiny.sources(3)
    with runtime.Decoder(bundle, "cpu") as decoder:
        results = decoder.generate_batch(sources, draft_length=5, max_new_tokens=30, eos_token_id=None)
    assert ids(results) == [tiny.greedy(zoo.model("t5-v1.1"), s, max_new_tokens=30, eos_token_id=None) for s in sources]
    assert [result.stats.tokens_by_step for result in results] == [[6] * 5] * 3


def test_a_smaller_model_drafts_for_a_larger_one(zoo, tmp_path):
    small = tiny.save(tiny.make_model("t5", d_model=32, num_heads=2, num_decoder_layers=1), "t5", tmp_path / "small")
    bundle = export(zoo.folder("t5-v1.1"), tmp_path / "bundle", drafter=small, precision="int8")
    with runtime.Decoder(bundle, "cpu") as decoder:
        found = [decoder.generate_batch(UNSEEN, max_new_tokens=20, draft_length=n) for n in (0, 4, "auto")]
    assert ids(found[0]) == ids(found[1]) == ids(found[2]) and found[1][0].stats.drafted > 0


def test_a_drafter_for_another_model_is_refused(lab, zoo, tmp_path):
    with pytest.raises(ExportError, match="was trained for .*not the ones that it saw"):  # noqa: RUF043
        export(zoo.folder("t5-v1.1"), tmp_path / "bundle", drafter=lab.drafter("t5-v1.1", "attached"))
    swapped = shutil.copytree(zoo.folder("t5"), tmp_path / "swapped")  # as many tokens, two of them exchanged
    definition = json.loads((swapped / "tokenizer.json").read_text())
    vocab = definition["model"]["vocab"]
    vocab[4], vocab[5] = vocab[5], vocab[4]
    (swapped / "tokenizer.json").write_text(json.dumps(definition))
    with pytest.raises(ExportError, match="other tokens.*'a' is 5 there and 4 here"):  # noqa: RUF043
        export(zoo.folder("t5"), tmp_path / "bundle", drafter=swapped)


def test_the_file_is_plain_versioned_and_names_its_verifier(lab, tmp_path, cli):
    path = lab.drafter("bart", "attached")
    content = torch.load(path, weights_only=True)
    assert (content["format_version"], content["verifier"]["name"]) == (1, "bart")
    assert cli("export", lab.model("bart"), "--drafter", path, "-o", tmp_path / "both").status == 0
    assert cli("verify", tmp_path / "both", "--against", path, "-i", lab.texts, "--limit", 2).status == 0
    for change, message in (
        ({}, "which is gone.*--drafter"),
        ({"format_version": 2}, "drafter format 2.*Upgrade"),
        ({"config": 5}, "damaged"),
    ):
        torch.save(content | change, tmp_path / "model.pt")
        with pytest.raises(ExportError, match=message):
            export(tmp_path / "model.pt", tmp_path / "bundle")
    torch.save(content | {"tensors": dict(islice(content["tensors"].items(), 3))}, tmp_path / "model.pt")
    with pytest.raises(ExportError, match="damaged"):
        export(lab.model("bart"), tmp_path / "bundle", drafter=tmp_path / "model.pt")


def interrupt(monkeypatch, owner, method, at):
    original, calls = getattr(owner, method), iter(range(10**9))

    def stopping(*arguments, **options):
        if next(calls) == at:
            raise KeyboardInterrupt
        return original(*arguments, **options)

    monkeypatch.setattr(owner, method, stopping)


def test_a_stopped_run_resumes_to_the_same_weights(lab, tmp_path, cli, monkeypatch):
    command = ("train", lab.model("bart"), "-i", lab.texts, "--max-steps", 12, "--prefix", "go: ", "--device", "cpu")
    assert cli(*command, "-o", tmp_path / "whole.pt").status == 0
    interrupt(monkeypatch, runtime.Decoder, "tokenize", at=300)
    interrupt(monkeypatch, learner.Learner, "step", at=7)
    assert cli(*command, "-o", tmp_path / "model.pt").status == 130  # while distilling
    with (tmp_path / "model.pt.data/pairs.bin").open("ab") as file:
        file.write(b"half a record, as a kill leaves")
    assert cli(*command, "-o", tmp_path / "model.pt").status == 130  # while learning
    assert "had another design" in cli(*command, "-o", tmp_path / "model.pt", "--design", "heads").err
    done = cli(*command, "-o", tmp_path / "model.pt")
    assert done.status == 0 and "Resuming" in done.err and "Distil" not in done.err

    whole, resumed = (torch.load(tmp_path / name)["tensors"] for name in ("whole.pt", "model.pt"))
    torch.testing.assert_close(resumed, whole)
    assert "--force" in cli(*command, "-o", tmp_path / "model.pt").err
    assert Bundle.open(export(tmp_path / "model.pt", tmp_path / "bundle")).manifest.generation["prefix"] == "go: "


def test_training_fits_itself_to_the_time(lab, tmp_path, monkeypatch):
    """On a clock that only training steps move."""
    from specdec.export.training import train as training

    clock, progress, step = [0.0], [], learner.Learner.step

    def timed(self, pairs, done):
        clock[0] += 10
        progress.append(done)
        step(self, pairs, done)

    monkeypatch.setattr(training, "monotonic", lambda: clock[0])
    monkeypatch.setattr(learner.Learner, "step", timed)
    assert train(lab.model("bart"), lab.texts, tmp_path / "model.pt", minutes=2, device="cpu").minutes == 2
    assert progress == pytest.approx([n / 12 for n in range(12)])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"one\ntwo\n", "2 distinct texts"),
        (b"same\n" * 999, "1 distinct"),
        (b"...\n---\n", "0 distinct"),
        (b"a\n\xff", "line 2"),
    ],
)
def test_unusable_text_is_refused_before_the_model_is_read(cli, tmp_path, text, message):
    done = cli("train", "./no-such-model", "-i", "-", "-o", tmp_path / "model.pt", stdin=text)
    assert (done.status, done.err.count("\n")) == (1, 1) and message in done.err
    assert not list(tmp_path.iterdir())


def test_training_overwrites_no_checkpoint_and_mixes_no_data(lab, cli, tmp_path):
    torch.save({"weight": torch.ones(1)}, tmp_path / "model.pt")
    command = ("train", lab.model("bart"), "-i", lab.texts)
    assert "not a drafter" in cli(*command, "-o", tmp_path / "model.pt", "--force").err
    data = lab.drafter("t5-v1.1", "heads").with_name("t5-v1.1.data")
    assert "data for another model" in cli(*command, "-o", tmp_path / "new.pt", "--data", data).err


def test_held_out_text_is_never_trained_on(lab):
    folder = lab.drafter("bart", "heads").with_name("bart.data")
    pairs = corpus.Corpus(folder, json.loads((folder / "corpus.json").read_text())["identity"])
    held = {tuple(source) for source, _ in islice(pairs, pairs.held_out)}
    trained = {tuple(source) for batch in islice(pairs.batches(320), 100) for source, _ in batch}
    assert len(held) > 30 and len(trained) > 250 and not held & trained
