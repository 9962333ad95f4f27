"""A toy task that tiny models and their drafters learn in seconds."""

import random

import torch
from support import tiny

from specdec.export.checkpoints.checkpoint import read_checkpoint
from specdec.export.checkpoints.load_options import LoadOptions
from specdec.export.drafters.batch import run_verifier
from specdec.export.drafters.file import follow_drafter, load_drafter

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


def torch_drafts(path, source, output):
    """The torch model's draft at every anchor, written out plainly."""
    checkpoint = read_checkpoint(*follow_drafter(str(path), LoadOptions()))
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
