"""The parts of training that exist for speed give what their plain counterparts give."""

import random
from collections import Counter
from itertools import islice

import pytest
import torch

from specdec.export.checkpoints.checkpoint import read_checkpoint
from specdec.export.checkpoints.load_options import LoadOptions
from specdec.export.drafters.attached import AttachedDesign
from specdec.export.drafters.batch import run_verifier
from specdec.export.drafters.head import _top
from specdec.export.model import int8_products
from specdec.export.model.eager import TORCH
from specdec.export.model.mixed import MixedOps
from specdec.export.model.transformer import Norm
from specdec.export.training.corpus import Corpus, Feed, FeedPosition, batched, padded_length
from specdec.export.training.optimizer import Optimizer


@pytest.mark.parametrize("columns", [12, 17, 100, 5152])
def test_the_quick_top_is_torchs(columns):
    scores = torch.randn(3, 7, columns, generator=torch.Generator().manual_seed(columns))
    torch.testing.assert_close(_top(scores, 12), tuple(scores.topk(12)))


def test_the_quick_norm_has_torchs_values_and_gradients():
    torch.manual_seed(0)
    mixed = MixedOps(torch.device("cpu"))
    mixed.dtype = torch.float32
    norm = Norm(torch.rand(32), None, 1e-6).requires_grad_()
    x = (100 * torch.randn(5, 32)).index_fill(0, torch.tensor(0), 0).requires_grad_()
    direction = torch.randn(5, 32)
    ours, theirs = (ops.norm(norm, x) for ops in (mixed, TORCH))
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(y, [x, norm.weight], direction) for y in (ours, theirs)))


@pytest.mark.skipif(not int8_products.is_available(), reason="needs the native kernels and OpenMP")
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 1, 1), (7, 33, 5), (300, 200, 70), (1100, 64, 96)])
def test_an_int8_layer_has_nearly_torchs_values_and_gradients(rows, inputs, outputs):
    """As in T5, the weights of one channel are up to a thousand times those of another."""
    torch.manual_seed(0)
    by_input, by_output = torch.logspace(0, 3, inputs), torch.logspace(0, 3, outputs)
    weight = (torch.randn(outputs, inputs) * by_input * by_output[:, None]).requires_grad_()
    x = (torch.randn(2, rows, inputs) / by_input).requires_grad_()
    direction = torch.randn(2, rows, outputs) / by_output
    linear = int8_products.Int8Linear()

    def at_unit_scale(y):
        for_x, for_weight = torch.autograd.grad(y, [x, weight], direction)
        return y / by_output, for_x / by_input, for_weight * by_input * by_output[:, None]

    for _ in range(2):
        for ours, theirs in zip(at_unit_scale(linear(x, weight)), at_unit_scale(x @ weight.T), strict=True):
            assert (ours - theirs).norm() <= 0.03 * theirs.norm()
        weight.data.neg_()
        linear.forget_trained_weights()


def test_a_batch_in_parts_has_the_states_of_the_whole(zoo):
    model = read_checkpoint(str(zoo.folder("t5")), LoadOptions()).model
    drafter = AttachedDesign(model, AttachedDesign.default_config("attached", model, 16), torch.arange(30), 0)
    batch = run_verifier(model, [([5 + row] * (row + 1), [9, 4 + row, 7][: row % 3 + 1]) for row in range(5)], 0)
    with torch.no_grad():
        drafter.initialize(model, [batch])
    drafter.trim(batch)
    assert [list(map(len, batch.split(parts))) for parts in (1, 2, 9)] == [[5], [2, 3], [1] * 5]
    torch.testing.assert_close(
        torch.cat([drafter.states(part, 3) for part in batch.split(2)]), drafter.states(batch, 3)
    )


def test_the_optimizer_beats_adam_at_any_rate_where_inputs_are_correlated():
    torch.manual_seed(0)
    mixing = torch.linalg.qr(torch.randn(32, 32)).Q * torch.logspace(0, -2, 32)
    inputs, wanted, first = torch.randn(256, 32) @ mixing.T, torch.randn(32, 32), torch.randn(32, 32)

    def error_after(rate, rotated):
        weight = first.clone().requires_grad_()
        ours, adam = Optimizer([weight], {}, torch.float32), torch.optim.Adam([weight], betas=(0.85, 0.98))
        for step in range(60):
            weight.grad = None
            loss = (inputs @ (weight - wanted).T).square().mean()
            loss.backward()
            adam.param_groups[0]["lr"] = rate * (1 - step / 60)
            ours.step(adam.param_groups[0]["lr"], discard=torch.tensor(False)) if rotated else adam.step()
        return loss.item()

    assert error_after(0.1, rotated=True) < 0.5 * min(error_after(rate, rotated=False) for rate in (0.03, 0.1, 0.3, 1))


def numbered_pairs(numbers):
    return [([number] * 3, [number] * random.Random(number).randint(1, 40)) for number in numbers]


def test_the_feed_distils_as_it_goes_and_repeats_only_when_nothing_is_new(tmp_path, monkeypatch):
    monkeypatch.setattr("specdec.export.training.corpus.POOL_SIZE", 100)
    corpus, position, traced = Corpus(tmp_path, {}), FeedPosition(), []
    corpus.extend("input", numbered_pairs(range(100)), max_held_out=100)

    def distil():
        corpus.extend("input", numbered_pairs(range(len(corpus), min(len(corpus) + 100, 300))), max_held_out=100)

    learnt = Counter()
    for batch in Feed(corpus, position, 120, lambda pairs: traced.append(pairs) or pairs, distil):
        if position.pools > 3:
            break
        assert len(corpus) == 100 * position.pools
        learnt.update(source[0] for source, _ in batch)
        position.step += 1
    held = {source[0] for source, _ in corpus.held_out()}
    assert len(held) == 30 and learnt == dict.fromkeys(set(range(300)) - held, 2)
    assert sum(map(len, traced[:-1])) == 270  # the verifier ran once for both uses
    assert position.pool == (0, 100)


def test_a_feed_goes_on_from_its_place(tmp_path, monkeypatch):
    monkeypatch.setattr("specdec.export.training.corpus.POOL_SIZE", 100)
    corpus = Corpus(tmp_path, {})
    corpus.extend("input", numbered_pairs(range(250)), max_held_out=100)

    def take(position, count):
        batches = []
        for batch in islice(Feed(corpus, position, 120, list, lambda: None), count):
            batches.append(batch)
            position.step += 1
        return batches

    position = FeedPosition()
    assert [batch for _ in range(20) for batch in take(position, 7)] == take(FeedPosition(), 140)
    assert position.texts > 250


def test_full_batches_are_all_of_one_size():
    pairs = numbered_pairs(range(2000))
    *full, _ = batches = batched(pairs, 720)
    assert sorted(pair for batch in batches for pair in batch) == pairs
    assert {len(batch) * padded_length(max(len(output) for _, output in batch), 720) for batch in full} == {720}
