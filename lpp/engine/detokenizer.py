"""The one place where tokens become text, and where stop strings are found."""

from collections.abc import Sequence

from lpp.model.tokenizer import Tokenizer

_UNFINISHED = "\ufffd"  # what the first bytes of a character decode to
_MOST_TOKENS = 256  # with no whole character at their end; past it, they are taken for noise


class Detokenizer:
    """A response's text, a token at a time. It ends before the first stop string.

    Control tokens are left out of the text, but a stop string that has one in it still finds them.
    """

    def __init__(self, tokenizer: Tokenizer, stop: Sequence[str] = (), min_tokens: int = 0) -> None:
        """A stop string counts only if it ends after the first `min_tokens` tokens."""
        self._immune = min_tokens
        self._tokenizer, self._stops = tokenizer, stop
        self._control_stops = [text for text in stop if tokenizer.has_control(text)]
        self._held = max(map(len, stop), default=1) - 1  # characters that may begin a stop string
        self.text, self.stopped = "", False
        self._given = 0  # characters that `add` has returned
        self._window: list[int] = []  # the tokens since the last whole character
        self._taken = 0  # characters of the window that the text has
        self._started = False
        # With control tokens: the latest characters, each with its place in the text.
        self._recent: list[tuple[str, int]] = []

    def add(self, token: int) -> str:
        """The text that is now certain. With `finish`, these pieces make up the whole."""
        if self.stopped:
            return ""
        self._immune -= 1
        if control := self._tokenizer.control_text(token):
            self._find_controls([(char, len(self.text)) for char in control])
        else:
            self._window.append(token)
            self._decode(final=len(self._window) >= _MOST_TOKENS)
        return self._give(len(self.text) - (0 if self.stopped else self._held))

    def finish(self) -> str:
        """What was held back, and the mark of a character that was cut."""
        if self._window and not self.stopped:
            self._decode(final=True)
        return self._give(len(self.text))

    def _decode(self, final: bool) -> None:
        text = self._tokenizer.decode(self._window, midway=self._started)
        whole = text if final else text.rstrip(_UNFINISHED)
        new, self._taken = whole[self._taken :], max(self._taken, len(whole))
        if whole == text:
            self._window, self._taken, self._started = [], 0, True
        before = len(self.text)
        self.text += new
        found = (self.text.find(stop, max(0, before - len(stop) + 1)) for stop in self._stops)
        self._stop_at([at for at in found if at >= 0])
        if self._control_stops:
            self._find_controls([(char, before + i) for i, char in enumerate(new)])

    def _find_controls(self, chars: list[tuple[str, int]]) -> None:
        recent = self._recent = self._recent[max(0, len(self._recent) - self._held) :] + chars
        shown = "".join(char for char, _ in recent)
        self._stop_at([recent[shown.index(s)][1] for s in self._control_stops if s in shown])

    def _stop_at(self, places: list[int]) -> None:
        if places and self._immune < 0:
            self.text, self.stopped = self.text[: min(places)], True

    def _give(self, end: int) -> str:
        start, self._given = self._given, max(self._given, end)
        return self.text[start : self._given]


def detokenized(
    tokenizer: Tokenizer, tokens: list[int], stop: Sequence[str] = (), min_tokens: int = 0
) -> str:
    """A finished response's text."""
    if not stop and _UNFINISHED not in (text := tokenizer.decode(tokens)):
        return text  # the same, in one call
    stream = Detokenizer(tokenizer, stop, min_tokens)
    return "".join([*map(stream.add, tokens), stream.finish()])
