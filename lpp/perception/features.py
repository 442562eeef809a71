"""A prompt as a sparse vector of hashed features."""

import re
from math import log2
from typing import NamedTuple
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from lpp.data.records import Messages

SIZE = 1 << 18
SETTINGS = "settings"  # the role of a message that lists a request's model, tools and the like

_READ = 1200  # bytes from each end of a message, so that a huge one costs no more
_WORD = re.compile(rb"[a-z\x80-\xff]{1,12}|0+|[^a-z0 ]")
_FOLD = bytes.maketrans(b"123456789", b"0" * 9)  # a number's size says more than its value
_MIX = np.uint32(0x9E3779B1)
# The length of each group of features in the vector. They were chosen on training rows.
_WORDS, _WORDS_BY_SIZE, _COUNTS, _SYSTEM, _FACTS = 1.0, 0.8, 0.12, 0.5, 0.25


class Features(NamedTuple):
    indices: NDArray[np.int32]
    values: NDArray[np.float32]


def features(chat: Messages) -> Features:
    """Of its last message, its system prompt, its turn and its settings."""
    spoken = [message for message in chat if message["role"] not in ("system", SETTINGS)]
    last = spoken[-1] if spoken else {"role": "user", "content": ""}
    text, size = _ends(last["content"]), len(last["content"])
    tokens = _WORD.findall(text)
    words = _hashes(tokens)
    distinct = np.unique(words)
    # What a word says depends on the prompt's size, which falls in two overlapping bins.
    bins = int(log2(1 + size) / 2), 64 + int(log2(1 + size) / 2 + 0.5)
    counts = size, len(distinct), text.count(b"\n"), text.count(b"0"), text.count(b". ")
    counts += (max(map(len, text.split(b"\n"))), len(tokens) - text.count(b" "))  # type: ignore[assignment]
    # A feature for each step that a count has passed, so that near counts share most of theirs.
    steps = [np.arange(int(2 * log2(1 + max(0, n)))) + 64 * i for i, n in enumerate(counts)]
    facts = ["", last["role"], f"turn {min(len(spoken), 8)}"]
    system = b""
    for message in chat:
        if message["role"] == SETTINGS:
            facts += message["content"][:_READ].split("\n")
        elif message["role"] == "system":
            system = system or _ends(message["content"])[:_READ]
    groups = [
        _unit(np.concatenate([distinct, np.unique(words[:-1] * _MIX + words[1:])]), _WORDS),
        _unit(np.concatenate([distinct + np.uint32(1 + bin) for bin in bins]), _WORDS_BY_SIZE),
        (np.concatenate(steps).astype(np.uint32), _COUNTS),
        _unit(~np.unique(_hashes(_WORD.findall(system))), _SYSTEM),
        (_hashes([system, *(fact.encode(errors="replace") for fact in facts)]) ^ _MIX, _FACTS),
    ]
    hashed = np.concatenate([hashes for hashes, _ in groups]) * _MIX >> 14
    values = np.repeat([value for _, value in groups], [len(hashes) for hashes, _ in groups])
    indices, first = np.unique(hashed, return_index=True)
    return Features(indices.astype(np.int32), values[first].astype(np.float32))


def _ends(text: str) -> bytes:
    if (
        len(data := (text[:_READ] + text[max(_READ, len(text) - _READ) :]).encode(errors="replace"))
        > 2 * _READ
    ):
        data = data[:_READ] + data[-_READ:]
    return data.lower().translate(_FOLD)


def _hashes(words: list[bytes]) -> NDArray[np.uint32]:
    return np.fromiter(map(crc32, words), np.uint32, len(words))


def _unit(hashes: NDArray[np.uint32], length: float) -> tuple[NDArray[np.uint32], float]:
    return hashes, length / max(1, len(hashes)) ** 0.5
