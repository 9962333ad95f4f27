"""Measure what a translation keeps by default, and what that costs, against split="none" and protect=False.

BUNDLE translates from English. The input has one sentence on each line.
"""

import argparse
import logging
import random
import re
from collections.abc import Mapping
from statistics import median
from time import perf_counter
from typing import Any

import sacrebleu

from specdec import runtime
from specdec.runtime.options.schema import AS_IN_TRANSFORMERS
from specdec.runtime.records.files import read_with_references
from specdec.tools.bench.timing import rotated
from specdec.tools.tables import FigureTable

WAYS: dict[str, Mapping[str, Any]] = {"Off": AS_IN_TRANSFORMERS, "Default": {}}
METRICS = {"BLEU": sacrebleu.corpus_bleu, "chrF": sacrebleu.corpus_chrf}
PARAGRAPHS = 50
STRINGS = 500

# In a template, NAME, COUNT, AMOUNT, CODE, PATH and URL take a filler, and a tag goes around «these words».
FILLERS = {
    "NAME": ["{name}", "{{user}}", "%s", "%(owner)s", "${author}", "{0}", "%1$s", "Łukasz", "Søren", "{user.name}"],
    "COUNT": ["{count}", "%d", "{{ total }}", "{n}", "%2$d", "{1}", "≥10", "~20", "%(number)d"],
    "AMOUNT": ["5 µm", "±2 mm", "≤ 25 °C", "20 × 30 cm", "12 m²", "47 Ω", "½ inch", "¥500", "10³ litres"],
    "CODE": ["`git push origin main`", "`npm install`", "<code>make test</code>", "`--force`", "<kbd>Ctrl+C</kbd>"],
    "PATH": ["C:\\Users\\Public", "/etc/app/config.yaml", "~/notes.txt", "./build/out", "src/main.py", "{path}"],
    "URL": ["https://example.org/help?Topic=Login", "www.example.com/terms", "help@example.org", "{{link}}"],
}
TAGS = [("<b>", "</b>"), ("<i>", "</i>"), ('<a href="/help">', "</a>"), ("<strong>", "</strong>"), ("<0>", "</0>")]
TEMPLATES = """\
Hello NAME, welcome back!
NAME has invited you to a meeting.
NAME commented on your photo.
Your message to NAME could not be delivered.
Do you really want to remove NAME from the team?
This document was last edited by NAME.
Thank you for your order, NAME.
NAME and COUNT other people like this.
NAME has shared COUNT files with you.
You have COUNT new messages.
COUNT items were moved to the trash.
Your trial ends in COUNT days.
The password must have at least COUNT characters.
We found COUNT results for your search.
Only COUNT seats are left at this price.
Please try again in COUNT minutes.
The filter removes particles down to AMOUNT.
The measured value was AMOUNT.
A limit of AMOUNT applies to this model.
Do not exceed AMOUNT during the test.
The label on the box says AMOUNT.
Run CODE to publish your changes.
If CODE fails, check your connection.
Use CODE only when you are sure.
The command CODE may take several minutes.
Type CODE and wait for the answer.
Open the folder PATH.
The settings are stored in PATH.
The file PATH could not be found.
Copy PATH to the new computer before you start.
NAME does not have permission to read PATH.
Run CODE in PATH.
You can find more information at URL.
Contact us at URL if the problem continues.
Go to URL and sign in with your account.
The address URL is no longer valid.
Click «Save» to continue.
Read our «terms of service» before you sign up.
«Warning:» this action cannot be undone.
Your order has been «cancelled».
Never share your «password» with anyone.
Choose «Settings» and then «Privacy».
«Where is my ticket?»
Delivery is «free» for orders of COUNT items.
«NAME» has joined the group.
Press the «red button» to stop the machine.
Hello NAME, your «invoice» is ready at URL.
Great work, everyone 🎉
We ❤️ our customers.
Go to Settings → Account to change your name.
""".splitlines()


def make_strings() -> list[tuple[str, list[str]]]:
    """Fill each template equally often. Each string comes with the spans that its translation must keep."""
    draw = random.Random(0)

    def fill(template: str) -> tuple[str, list[str]]:
        spans = re.findall("🎉|❤️|→", template)

        def filler(slot: re.Match[str]) -> str:
            chosen = draw.choice(FILLERS[slot[0]])
            # Of an amount, only the word with the symbol must be kept. The model may translate the rest.
            spans.extend([word for word in chosen.split() if not word.isascii()] if slot[0] == "AMOUNT" else [chosen])
            return chosen

        def tagged(words: re.Match[str]) -> str:
            spans.extend(draw.choice(TAGS))
            return words[1].join(spans[-2:])

        return re.sub("«(.*?)»", tagged, re.sub("|".join(FILLERS), filler, template)), spans

    strings: dict[str, list[str]] = {}
    while len(strings) < STRINGS:
        strings.update(fill(template) for template in TEMPLATES)
    return list(strings.items())[:STRINGS]


def count_kept(decoder: runtime.Decoder, options: Mapping[str, Any], show: bool) -> tuple[int, int]:
    """Count the strings that keep all their spans, and those of them that were decoded as one sequence."""
    strings = make_strings()
    end_token = decoder.defaults["eos_token_id"]
    kept = whole = 0
    results = decoder.generate_batch([text for text, _ in strings], **options)
    for (text, spans), result in zip(strings, results, strict=True):
        is_kept = all(result.text.count(span) == text.count(span) for span in spans)
        is_whole = is_kept and result.token_ids.count(end_token) == 1
        kept += is_kept
        whole += is_whole
        if show:
            print("whole " if is_whole else "pieces" if is_kept else "LOST  ", text, "=>", result.text)
    return kept, whole


def count_short_paragraphs(decoder: runtime.Decoder, lines: list[str], options: Mapping[str, Any]) -> int:
    """Count the paragraphs of three sentences whose translation is under 75% as long as those of the sentences."""
    sentences = [line for line in lines if re.search(r"""[.?!]["”]?$""", line)][: 3 * PARAGRAPHS]
    alone = [result.text for result in decoder.generate_batch(sentences, **WAYS["Off"])]
    starts = range(0, len(sentences), 3)
    together = decoder.generate_batch([" ".join(sentences[start : start + 3]) for start in starts], **options)
    return sum(
        len(result.text) < 0.75 * len(" ".join(alone[start : start + 3]))
        for start, result in zip(starts, together, strict=True)
    )


def time_ratio(decoder: runtime.Decoder, lines: list[str], batch_size: int, rounds: int) -> str:
    """Time the default against both off. They take turns, batch by batch."""
    ratios = []
    for number in range(rounds):
        seconds = dict.fromkeys(WAYS, 0.0)
        for turn, start in enumerate(range(0, len(lines), batch_size), number):
            for name in rotated(list(WAYS), turn):
                started = perf_counter()
                decoder.generate_batch(lines[start : start + batch_size], **WAYS[name])
                seconds[name] += perf_counter() - started
        ratios.append(seconds["Default"] / seconds["Off"])
    return f"{median(ratios):.3f}x ({min(ratios):.3f} to {max(ratios):.3f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", metavar="BUNDLE")
    parser.add_argument("-i", "--input", required=True)
    parser.add_argument("--references", required=True)
    parser.add_argument("--rounds", type=int, default=3, help="of timing; 0 for none")
    parser.add_argument("--show", action="store_true", help="print each string with its translation")
    args = parser.parse_args()
    logging.getLogger("specdec").setLevel(logging.ERROR)
    records = read_with_references(args.input, "text", None, args.references)
    lines = [record.text for record in records]
    references = [record.reference or "" for record in records]

    with runtime.Decoder(args.bundle, "cpu", 2) as decoder:
        rows = []
        ids = {}
        for name, options in WAYS.items():
            results = decoder.generate_batch(lines, **options)
            ids[name] = [result.token_ids for result in results]
            texts = [result.text for result in results]
            scores = [f"{metric(texts, [references]).score:.2f}" for metric in METRICS.values()]
            kept = count_kept(decoder, options, args.show and name == "Default")
            rows.append([name, count_short_paragraphs(decoder, lines, options), *kept, *scores])
        heads = ["", f"Short, of {PARAGRAPHS} paragraphs", f"Kept, of {STRINGS} strings", "In a whole sentence"]
        print(FigureTable([*heads, *METRICS], rows).as_markdown())
        print(f"Same ids on {sum(a == b for a, b in zip(*ids.values(), strict=True))} of {len(lines)} lines.")
        for batch_size in (1, 256) if args.rounds else ():
            print(f"Time with {batch_size} in a call: {time_ratio(decoder, lines, batch_size, args.rounds)}")


if __name__ == "__main__":
    main()
