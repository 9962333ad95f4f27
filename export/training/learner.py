"""A drafter in training: its shortlist of tokens, its updates, and its score on held-out pairs."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, islice

import msgspec
import torch
from torch import Tensor

from specdec.engines.backends.contract import Array
from specdec.export.checkpoints.checkpoint import Checkpoint
from specdec.export.drafters.batch import NO_TOKEN, Batch, Pair, run_verifier, send
from specdec.export.drafters.designs import TRAINED
from specdec.export.drafters.trained import TrainedDesign
from specdec.export.model.mixed import MixedOps
from specdec.export.training.corpus import Corpus, batched, padded_length
from specdec.export.training.optimizer import Optimizer

# Output tokens per batch. Each number has many divisors, because outputs are padded to a divisor. A GPU gets as many
# as its memory allows: an update is about a thousand kernels, and with a small batch the GPU would wait for launches.
_CPU_BATCH_TOKENS = 720
_GPU_BATCH_TOKENS = {64: 20160, 30: 10080, 14: 5040, 7: 2520, 0: 1260}  # minimum GiB of GPU memory -> tokens
_REFERENCE_WIDTH = 512  # those numbers are for a model of this width. A wider model takes proportionally more memory
_SPEECH_COST = 2  # with its long source, a speech token takes as long as this many text tokens
_CPU_POSITIONS_AT_ONCE = 1100  # draft positions. With more, a part's tensors leave the CPU's cache and fragment memory
_LEARNING_RATE = 0.011  # relative to each weight's own size
# The rate also falls with the updates of all runs so far, so that a short run does not undo the work of a long one.
_DECAY_POWER = 0.35
_DECAY_UPDATES = 300
_WARM_UP = 0.02  # share of the run
_DRAFT_LENGTHS = (3, 4, 3, 5, 3, 4, 3, 8)  # used in turn. Short drafts teach the most for their cost
_INIT_BATCHES = 12  # the initial weights are fitted to this many batches

# A drafter scores only a shortlist of common tokens, plus some extra tokens from each source.
_MAX_SHORTLIST = 5120
_MAX_SPEECH_SHORTLIST = 16_000
_COVERAGE = 0.995  # the shortlist ends early once it covers this share of the output tokens
_NOT_IN_SOURCE_WEIGHT = 4  # an output token counts this many times if it cannot be drafted as an extra
_EARLIER_WEIGHT = 6  # the count that a token gets for being in the earlier drafter's shortlist
_MAX_EXTRAS = 128
_EXTRAS_MULTIPLE = 16  # with a multiple of this, training need not pad the logits


class Learner:
    def __init__(
        self,
        checkpoint: Checkpoint,
        drafter: TrainedDesign,
        device: torch.device,
        pairs: Sequence[Pair],
        read_states: Callable[[Sequence[Pair]], Array] | None = None,
    ) -> None:
        """Move both models to the device, and fit the drafter's initial weights to some of the `pairs`.

        For a speech model, `read_states` gives the stored encoder states of some pairs.
        """
        self.drafter = drafter.to(device)
        self.device = device
        token_cost = 1 if checkpoint.speech is None else _SPEECH_COST
        self.batch_tokens = _batch_tokens(device, checkpoint.model.width) // token_cost
        self.steps = 0  # in this run
        self.earlier_steps = 0  # of the drafters that it started from
        self._verifier = checkpoint.model.to(device)
        self._start_token = checkpoint.info.start_token
        self._read_states = read_states
        self._ops = MixedOps(device)

        batches = batched(pairs, self.batch_tokens)
        spaced = batches[:: -(-len(batches) // _INIT_BATCHES)]
        with torch.no_grad():
            sizes = drafter.initialize(self._verifier, [self._run_verifier(each) for each in spaced])
        trained = [parameter for parameter in drafter.parameters() if parameter.requires_grad]
        self.optimizer = Optimizer(trained, sizes, self._ops.dtype)

    @classmethod
    def create(
        cls,
        checkpoint: Checkpoint,
        design: str,
        corpus: Corpus,
        device: torch.device,
        earlier: TrainedDesign | None = None,
        keep_shortlist: bool = False,
    ) -> "Learner":
        """Make a drafter for this corpus. It takes its sizes and weights from the `earlier` drafter, if given."""
        if earlier is None:
            shortlist = _choose_shortlist(checkpoint, corpus, [])
            config = TRAINED[design].default_config(design, checkpoint.model, _count_extras(corpus, shortlist))
        else:
            config, shortlist = earlier.config, earlier.head.shortlist.tolist()
            if not keep_shortlist:
                shortlist = _choose_shortlist(checkpoint, corpus, shortlist)
                config = msgspec.structs.replace(config, extras=max(config.extras, _count_extras(corpus, shortlist)))
        torch.manual_seed(0)
        drafter = TRAINED[design](checkpoint.model, config, torch.tensor(shortlist), checkpoint.info.start_token)
        learner = cls(checkpoint, drafter, device, corpus.sample(), corpus.read_states if checkpoint.speech else None)
        if earlier is not None:
            with torch.no_grad():
                learner.drafter.adopt(earlier)
        return learner

    def trace(self, pairs: Sequence[Pair]) -> Batch:
        """Run the verifier over the pairs, and keep what the drafter needs from that pass."""
        batch = self._run_verifier(pairs)
        self.drafter.trim(batch)
        return batch

    def _run_verifier(self, pairs: Sequence[Pair]) -> Batch:
        anchors = max(len(output) for _, output in pairs)
        # Speech outputs are long, so padding them is costly. It only pays in bfloat16.
        if not self._verifier.is_speech or self._ops.dtype != torch.float32:
            anchors = padded_length(anchors, self.batch_tokens)
        states = None
        if self._read_states is not None:
            states = send(torch.from_numpy(self._read_states(pairs)), self.device).to(self._ops.dtype)
        return run_verifier(self._verifier, pairs, self._start_token, self._ops, anchors, states)

    def step(self, batch: Batch, progress: float) -> None:
        """Make one update. `progress` goes from 0 to 1 over the run.

        The host waits for a GPU only in the few steps in which the optimizer recomputes its axes.
        """
        length = min(_DRAFT_LENGTHS[self.steps % len(_DRAFT_LENGTHS)], self.drafter.config.block)
        loss = torch.zeros((), device=self.device)
        for part in batch.split(self._count_parts(batch, length)):
            share = self.drafter.loss(part, length, progress, self._ops) * (len(part) / len(batch))
            torch.autograd.backward(share)
            loss += share.detach()
        warm_up = min((progress + 2e-3) / _WARM_UP, 1.0)
        decay = 1.01 - progress
        age = 1 + (self.earlier_steps + self.steps) / _DECAY_UPDATES
        self.optimizer.step(_LEARNING_RATE * age**-_DECAY_POWER * warm_up * decay, discard=~loss.isfinite())
        self._ops.note_update()
        self.steps += 1

    def _count_parts(self, batch: Batch, length: int) -> int:
        """Count the parts that a batch is computed in. With bfloat16 it is whole, since each new size is costly.

        Each part averages its own loss. A batch's rows are of similar length, so that hardly changes the gradient.
        """
        if self.device.type != "cpu" or self._ops.dtype != torch.float32:
            return 1
        return math.ceil(batch.targets.numel() * length / _CPU_POSITIONS_AT_ONCE)

    @torch.no_grad()
    def tokens_per_step(self, batches: Sequence[Batch]) -> float:
        """Compute the tokens per step that lossless decoding would reach if every step drafted a whole block."""
        tokens = steps = 0
        block = self.drafter.config.block
        for batch in (part for whole in batches for part in whole.split(self._count_parts(whole, block))):
            right: Tensor = self.drafter.evaluate(batch, block, self._ops).right
            lengths = (batch.targets != NO_TOKEN).sum(dim=1).tolist()
            accepted_by_anchor = right.int().cumprod(dim=-1).sum(dim=-1).tolist()
            for accepted, length in zip(accepted_by_anchor, lengths, strict=True):
                anchor = 0
                while anchor < length:
                    anchor += accepted[anchor] + 1
                    steps += 1
                tokens += length
        return tokens / steps


def _batch_tokens(device: torch.device, width: int) -> int:
    if device.type == "cpu":
        return _CPU_BATCH_TOKENS
    gibibytes = torch.cuda.get_device_properties(device).total_memory / 2**30
    gibibytes /= max(width / _REFERENCE_WIDTH, 1)
    return next(tokens for minimum, tokens in _GPU_BATCH_TOKENS.items() if gibibytes >= minimum)


def _choose_shortlist(checkpoint: Checkpoint, corpus: Corpus, earlier: list[int]) -> list[int]:
    if checkpoint.speech is not None:
        return _choose_speech_shortlist(checkpoint, corpus, earlier)
    counts = Counter(dict.fromkeys(earlier, _EARLIER_WEIGHT))
    for source, output in corpus:
        present = set(source)
        for token in output:
            counts[token] += 1 if token in present else _NOT_IN_SOURCE_WEIGHT
    shortlist = []
    left = _COVERAGE * counts.total()
    for token, count in counts.most_common(_MAX_SHORTLIST):
        if left > 0:
            shortlist.append(token)
        left -= count
    return sorted(shortlist)


def _choose_speech_shortlist(checkpoint: Checkpoint, corpus: Corpus, earlier: list[int]) -> list[int]:
    """List the timestamps, the corpus's tokens, and then other tokens in the same script.

    Hours of speech hold few distinct tokens, and a drafter can draft a word that it hears but has never seen. Tokens
    with low ids come first, because BPE merged them first and they are the most common.
    """
    assert checkpoint.speech is not None and checkpoint.tokenizer is not None
    pieces = {token: piece for piece, token in checkpoint.tokenizer.tokens.items()}
    counts = Counter(token for _, output in corpus for token in output)
    text = range(checkpoint.info.start_token)
    script = {character for token in counts if token in text for character in pieces.get(token, "")}
    by_priority = chain(
        range(checkpoint.speech.timestamps.start, checkpoint.info.vocab_size),
        (token for token, _ in counts.most_common()),
        earlier,
        (token for token in text if script.issuperset(pieces.get(token, ""))),
    )
    return sorted(list(dict.fromkeys(by_priority))[:_MAX_SPEECH_SHORTLIST])


def _count_extras(corpus: Corpus, shortlist: Iterable[int]) -> int:
    """Count the extra tokens that are enough for 90% of the sources."""
    listed = set(shortlist)
    needs = sorted(len(set(source) - listed) for source, _ in islice(corpus, 2000))
    enough_for_most = needs[int(0.9 * len(needs))]
    return min(enough_for_most // _EXTRAS_MULTIPLE * _EXTRAS_MULTIPLE + _EXTRAS_MULTIPLE, _MAX_EXTRAS)
