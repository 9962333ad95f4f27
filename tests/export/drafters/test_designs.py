"""The drafter designs in a bundle: their engines, and how they draft beside the copy drafter."""

import json
import shutil

import pytest
from support import tiny, toy
from support.drafting import batch_of, fix_costs, record_guesses, request_for
from support.toy import UNSEEN, torch_drafts

from specdec import runtime
from specdec.engines.bundle import Bundle
from specdec.export import ExportError, export
from specdec.export.drafters.designs import TRAINED
from specdec.export.drafters.heads import HeadsDesign


def ids(results):
    return [result.token_ids for result in results]


@pytest.mark.parametrize("batch", [1, 4])
@pytest.mark.parametrize("design", toy.DESIGNS)
def test_under_auto_the_neural_drafter_drafts(lab, monkeypatch, design, batch):
    """The costs are fixed so that drafting pays on any machine. In the toy task nothing can be copied."""
    with runtime.Decoder(lab.bundle("t5-v1.1", design, "int8"), "cpu", max_batch_size=batch) as decoder:
        plain = decoder.generate_batch(UNSEEN, draft_length=0)
        fix_costs(monkeypatch, batch_of(decoder).planner, lambda width: 100 + width)
        results = decoder.generate_batch(UNSEEN)
    assert ids(results) == ids(plain)
    assert sum(result.stats.steps for result in plain) > 2.5 * sum(result.stats.steps for result in results)


def test_a_new_design_is_a_class_and_a_line_in_the_table(lab, tmp_path, monkeypatch, cli):
    class GeluHeads(HeadsDesign):
        def forward(self, ops, step):
            final = step.verifier_state(self.width)
            hidden = ops.activate("gelu", ops.linear(self.up, ops.norm(self.input_norm, final)))
            changes = step.spread_parts(ops.linear(self.down, hidden), self.config.block, self.width)
            return ops.add(step.spread(final), changes)

    monkeypatch.setitem(TRAINED, "gelu-heads", GeluHeads)
    flags = "--design", "gelu-heads", "--max-steps", 80, "--device", "cpu"
    assert cli("train", lab.model("bart"), "-i", lab.texts, "-o", tmp_path / "model.pt", *flags).status == 0
    bundle = export(tmp_path / "model.pt", tmp_path / "bundle", precision="int8")
    assert b"Gelu" in (bundle / "drafter.onnx").read_bytes()
    with runtime.Decoder(bundle, "cpu") as decoder:
        assert decoder.generate(UNSEEN[0], draft_length=8).stats.tokens_per_step > 2
    monkeypatch.delitem(TRAINED, "gelu-heads")
    with pytest.raises(ExportError, match=r"no drafter design 'gelu-heads'.*Upgrade"):
        export(tmp_path / "model.pt", tmp_path / "other")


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
        batch, seen = batch_of(decoder), record_guesses(monkeypatch)
        request = request_for(decoder, UNSEEN[0], draft_length=8)
        batch.join([request])
        with monkeypatch.context() as resting:
            resting.setattr(batch.planner, "neural", None)
            resting.setattr(batch.planner, "copier", None)
            for _ in range(20):
                batch.step()
        batch.run([])
    source = tuple(request.source.inputs)
    expected = torch_drafts(lab.drafter("bart", design), source, request.search.outputs[0].token_ids)
    assert seen[source, 20] == expected[20][:3]


def test_a_long_match_in_the_source_is_copied_and_plain_decoding_drafts_nothing(lab, monkeypatch):
    with runtime.Decoder(lab.bundle("t5-v1.1", "attached", "fp32"), "cpu") as decoder:
        seen = record_guesses(monkeypatch)
        decoder.generate(UNSEEN[0], draft_length=0)
        (hypothesis,) = request_for(decoder, list(range(100, 160)), draft_length=8).search.hypotheses
        hypothesis.history += range(100, 115)
        (draft,) = batch_of(decoder).planner.draft([hypothesis])
    assert (draft, seen) == (list(range(115, 123)), {})


def test_relaxed_output_does_not_depend_on_the_batch_or_on_earlier_requests(lab):
    with runtime.Decoder(lab.bundle("t5-v1.1", "attached", "int8"), "cpu") as decoder:
        alone = ids(decoder.generate(text, beta=5, tau=3.0) for text in UNSEEN)
        assert ids(decoder.generate_batch(UNSEEN, beta=5, tau=3.0)) == alone != ids(decoder.generate_batch(UNSEEN))


def test_a_smaller_model_drafts_for_a_larger_one(zoo, tmp_path):
    small = tiny.save(tiny.make_model("t5", d_model=32, num_heads=2, num_decoder_layers=1), "t5", tmp_path / "small")
    bundle = export(zoo.folder("t5-v1.1"), tmp_path / "bundle", drafter=small, precision="int8")
    with runtime.Decoder(bundle, "cpu") as decoder:
        found = [decoder.generate_batch(UNSEEN, max_new_tokens=20, draft_length=n) for n in (0, 4, "auto")]
    assert ids(found[0]) == ids(found[1]) == ids(found[2]) and found[1][0].stats.drafted > 0


def test_an_unsure_smaller_model_stops_after_one_pass_even_beside_beams(zoo, tmp_path, monkeypatch):
    unsure = tiny.make_model("t5-v1.1")
    unsure.lm_head.weight.data *= 0.01
    bundle = export(zoo.folder("t5"), tmp_path / "bundle", drafter=tiny.save(unsure, "t5", tmp_path / "unsure"))
    with runtime.Decoder(bundle, "cpu") as decoder:
        batch, seen = batch_of(decoder), record_guesses(monkeypatch)
        fix_costs(monkeypatch, batch.planner, lambda width: 100.0)  # so that the planner asks for a long draft
        batch.join([request_for(decoder, [5, 6]), request_for(decoder, [7, 8], num_beams=2)])
        batch.step()
    assert len(seen[(5, 6), 0]) == 1


def test_a_drafter_for_another_model_is_refused(lab, zoo, tmp_path):
    with pytest.raises(ExportError, match="was trained for .*not the ones that it saw"):  # noqa: RUF043
        export(zoo.folder("t5-v1.1"), tmp_path / "bundle", drafter=lab.drafter("t5-v1.1", "attached"))
    swapped = shutil.copytree(zoo.folder("t5"), tmp_path / "swapped")  # as many tokens, two of them exchanged
    definition = json.loads((swapped / "tokenizer.json").read_text())
    vocab = definition["model"]["vocab"]
    vocab[4], vocab[5] = vocab[5], vocab[4]
    (swapped / "tokenizer.json").write_text(json.dumps(definition))
    with pytest.raises(ExportError, match="other tokens.*'a' is 5 in the drafter and 4 in the model"):  # noqa: RUF043
        export(zoo.folder("t5"), tmp_path / "bundle", drafter=swapped)
