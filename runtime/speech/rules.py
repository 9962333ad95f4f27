"""Whisper's timestamp rules, on top of the usual generation rules."""

from collections.abc import Sequence

from specdec.engines.bundle.manifest import Manifest
from specdec.engines.verifier.logits import NO_BOUNDS, BoundedEdits, Bounds, Edits
from specdec.engines.verifier.slots import FRAMES_PER_POSITION
from specdec.runtime.loop.rules import Rules
from specdec.runtime.options import Options


class SpeechRules(Rules):
    """The rules for one window, whose history starts with the whole `prompt`.

    With timestamps, every segment of text starts and ends with one, and they never decrease.

    Whisper opens a segment and then stops if it guesses that the segment runs past the window. That would cost another
    window. So if a window is known to end in a pause, a segment that opens before the frame `last_word` must have text.

    Whisper can also choose a language's token for a foreign name, and then loses the rest of the window. transformers
    allows that, and `bans_specials` does not.
    """

    def __init__(
        self,
        options: Options,
        manifest: Manifest,
        prompt: Sequence[int],
        timestamps: bool,
        last_word: int = 0,
        bans_specials: bool = False,
    ) -> None:
        assert manifest.speech is not None
        super().__init__(options, manifest.limits.target_length, target_prefix=prompt[1:])
        self._start = len(prompt)
        self._speech = manifest.speech
        self._timestamps = timestamps
        self._is_bounded = timestamps or bans_specials
        self._text_stop = self._speech.no_timestamps
        if bans_specials:  # after the words come the end token, the start token, and then the other special tokens
            first_special = max([manifest.model.start_token, *(token + 1 for token in self.end_tokens)])
            self._text_stop = min(first_special, self._text_stop)
        self._last_word = self._speech.timestamps.start + last_word // FRAMES_PER_POSITION  # as a timestamp
        # Words that a fine-tune added come after the timestamps, where no graph looks for text. So the searches must
        # choose among the logits on the host, as they do for biases.
        self.has_added_words = self._is_bounded and manifest.model.vocab_size > self._speech.timestamps.stop
        self.has_biases |= self.has_added_words
        self._end_of_text = min(self.end_tokens, default=0)

    def edits(self, history: list[int]) -> Edits:
        edits = BoundedEdits(super().edits(history))
        edits.bounds = self._bounds(history)
        if self.has_added_words and edits.bounds.allow(0):  # any word may come next
            edits.first_added_word = self._speech.timestamps.stop
        return edits

    def edits_along(self, history: list[int], draft: Sequence[int]) -> list[Edits]:
        return [self.edits([*history, *draft[:count]]) for count in range(len(draft) + 1)]

    def allow_all(self, history: list[int], draft: Sequence[int]) -> bool:
        return max([history[-1], *draft]) < self._text_stop and super().allow_all(history, draft)

    def bans(self, history: list[int], token: int) -> bool:
        is_added_word = token >= self._speech.timestamps.stop  # which is allowed wherever the first word is
        return super().bans(history, token) or not self._bounds(history).allow(0 if is_added_word else token)

    def _bounds(self, history: list[int]) -> Bounds:
        if not self._is_bounded:
            return NO_BOUNDS
        speech = self._speech
        times = speech.timestamps
        if not self._timestamps:
            return Bounds(0, self._text_stop, times.stop, times.stop)
        output = history[self._start :]
        if not output:
            latest = times[-1] if speech.latest_start is None else times.start + speech.latest_start
            return Bounds(0, 0, times.start, latest + 1)
        if output[-1] not in times:  # within a segment, which must end later than it began
            began = next((token for token in reversed(output) if token in times), times.start - 1)
            return Bounds(0, self._text_stop, began + 1, times.stop)
        if len(output) == 1 or output[-2] in times:  # a segment has just begun
            must_go_on = len(output) > 1 and output[-1] < self._last_word and self._end_of_text > 0
            return Bounds(0, self._end_of_text if must_go_on else self._text_stop, times.stop, times.stop)
        return Bounds(self._end_of_text, self._text_stop, output[-1], times.stop)  # a segment has just ended
