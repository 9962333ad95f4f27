"""One drafter and its optimizer: a training step, and tokens a step on held-out text."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from specdec.export.checkpoints.checkpoint import Checkpoint
from specdec.export.drafters.batch import NO_TOKEN, Pair, run_verifier
from specdec.export.drafters.designs import TRAINED
from specdec.export.drafters.trained import DrafterConfig, TrainedDesign
from specdec.export.training.corpus import Corpus, batched

_RATE = 0.012  # of each tensor's own size, since those of one T5 layer differ a thousandfold
_WARM_UP = 0.03  # of the time
_FADE = 0.75  # a draft position counts this much less than the one before, as it is reached less often
_LENGTHS = (3, 3, 4, 3, 3, 5, 3, 8)  # of drafts, in turn: short ones teach most for their cost
_LONGEST_SHORTLIST = 5120
_COVERAGE = 0.995  # of the output's tokens, at which the shortlist ends sooner
_MOST_EXTRAS = 128
_STARTING_TOKENS = 12_000  # that the first weights are fitted to


class Learner:
    def __init__(
        self, checkpoint: Checkpoint, drafter: TrainedDesign, device: torch.device, sizes: Mapping[Tensor, float]
    ):
        """`sizes` holds the natural size of those weights whose values do not show it."""
        self.drafter = drafter
        self.device = device
        self._verifier = checkpoint.model
        self._start_token = checkpoint.info.start_token
        self._trained = [parameter for parameter in drafter.parameters() if parameter.requires_grad]
        groups = [{"params": [each], "size": sizes.get(each) or _size(each)} for each in self._trained]
        self._optimizer = torch.optim.Adam(groups, betas=(0.9, 0.98), eps=1e-12, fused=True)
        self._precision = torch.bfloat16 if _has_bf16(device) else None
        self.steps = 0

    @classmethod
    def new(cls, checkpoint: Checkpoint, design: str, corpus: Corpus, device: torch.device) -> "Learner":
        torch.manual_seed(0)
        start = checkpoint.info.start_token
        shortlist, extras = choose_tokens(corpus)
        drafter = TRAINED[design](checkpoint.model, DrafterConfig(design, extras), torch.tensor(shortlist), start)
        checkpoint.model.to(device)
        drafter.to(device)
        with torch.no_grad():
            first_pairs = islice(corpus.batches(500), _STARTING_TOKENS // 500)
            batches = [run_verifier(checkpoint.model, pairs, start) for pairs in first_pairs]
            sizes = drafter.initialize(checkpoint.model, batches)
        return cls(checkpoint, drafter, device, sizes)

    def state(self) -> dict[str, Any]:
        return {"optimizer": self._optimizer.state_dict(), "steps": self.steps}

    def resume(self, state: Mapping[str, Any]) -> None:
        self._optimizer.load_state_dict(state["optimizer"])
        self.steps = state["steps"]

    def step(self, pairs: Sequence[Pair], progress: float) -> None:
        """`progress` runs from 0 to 1 over the time that training has."""
        length = min(_LENGTHS[self.steps % len(_LENGTHS)], self.drafter.config.block)
        with torch.autocast(self.device.type, self._precision, enabled=self._precision is not None):
            batch = run_verifier(self._verifier, pairs, self._start_token)
            loss = self.drafter.loss(batch, self._position_weights(length), progress)
        self._optimizer.zero_grad()
        loss.backward()
        self.steps += 1
        if loss.isfinite():
            warm_up = min((progress + 1e-3) / _WARM_UP, 1.0)
            decay = min(1.5 * (1.01 - progress), 1.0)  # to nearly nothing, over the last two thirds
            rate = _RATE * warm_up * decay
            for group in self._optimizer.param_groups:
                group["lr"] = rate * group["size"]
            self._optimizer.step()

    def _position_weights(self, length: int) -> Tensor:
        return _FADE ** torch.arange(length, device=self.device)

    @torch.no_grad()
    def tokens_per_step(self, pairs: Iterable[Pair]) -> float:
        """What lossless decoding would reach with whole blocks drafted at every step."""
        tokens = steps = 0
        for group in batched(list(pairs), 300):
            batch = run_verifier(self._verifier, group, self._start_token)
            right = self.drafter.evaluate(batch, self._position_weights(self.drafter.config.block)).right
            lengths = (batch.targets != NO_TOKEN).sum(dim=1).tolist()
            accepted_by_anchor = right.int().cumprod(dim=-1).sum(dim=-1).tolist()
            for accepted, length in zip(accepted_by_anchor, lengths, strict=True):
                anchor = 0
                while anchor < length:
                    anchor += accepted[anchor] + 1
                    steps += 1
                tokens += length
        return tokens / steps


def _has_bf16(device: torch.device) -> bool:
    """In hardware, where it about doubles the speed of training. Emulated, it is slower than fp32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    features: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    return bool(features.get("avx512_bf16") or features.get("amx_bf16"))


def _size(parameter: Tensor) -> float:
    return max(float(parameter.detach().square().mean().sqrt()), 1e-3)


def choose_tokens(corpus: Corpus) -> tuple[list[int], int]:
    """The shortlist, and how many places for other tokens are enough for most sources."""
    counts: Counter[int] = Counter()
    for source, output in corpus:
        present = set(source)
        for token in output:
            counts[token] += 1 if token in present else 4  # one that the source holds can be drafted from there
    shortlist = []
    left = _COVERAGE * counts.total()
    for token, count in counts.most_common(_LONGEST_SHORTLIST):
        if left > 0:
            shortlist.append(token)
        left -= count
    listed = set(shortlist)
    needs = sorted(len(set(source) - listed) for source, _ in islice(corpus, 2000))
    enough_for_most = needs[int(0.9 * len(needs))]
    return sorted(shortlist), min(max(enough_for_most, 1), _MOST_EXTRAS)
