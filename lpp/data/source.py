"""A user's file as text: unpacked if it is gzip, and decoded."""

import gzip
import io
import logging
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import IO, TextIO

from lpp.errors import UserError

log = logging.getLogger(__name__)

MAX_GZIP = 1 << 30  # bytes, unpacked
_BLOCK = 1 << 16
_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
# Those in which Windows and Excel save text.
_CODE_PAGES = ("gb18030", "big5hkscs", *(f"cp{n}" for n in (874, 932, 949, *range(1250, 1258))))


@dataclass(frozen=True)
class Source:
    path: Path
    encoding: str | None = None  # if it is not to be detected
    sheet: str | None = None  # of a workbook

    @property
    def is_gzip(self) -> bool:
        return self.path.suffix.lower() == ".gz"

    @property
    def suffix(self) -> str:
        """Of what it holds."""
        return (self.path.with_suffix("") if self.is_gzip else self.path).suffix.lower()

    def text(self) -> TextIO:
        # Bad bytes are let through as surrogates, so that the refusal can name their line.
        file = io.TextIOWrapper(self._bytes(), self.codec, "surrogateescape")
        if file.read(1) != "\ufeff":
            file.seek(0)
        return file

    @cached_property
    def codec(self) -> str:
        import chardet

        sample = self._sample()
        if self.encoding:
            return self.encoding
        found = chardet.detect(
            sample,
            max_bytes=2 * _BLOCK,
            include_encodings=_UNICODE + (() if _is_mostly_utf_8(sample) else _CODE_PAGES),
            no_match_encoding="utf-8",
            compat_names=False,
        )
        codec = found["encoding"] or "utf-8"  # it gives none for text with control characters
        if codec in _CODE_PAGES:
            word = next((w for w in sample.decode(codec, "replace").split() if not w.isascii()), "")
            told = "Reading %s as %s, which gives %.40r; if that is wrong, set --encoding"
            log.warning(told, self.path, codec, word)
        return codec

    def _sample(self) -> bytes:
        """The file from its first block that is not plain ASCII, which is what tells encodings
        apart. The same pass holds a gzip file to its limit."""
        first = sample = b""
        with self._bytes() as file:
            for block in iter(partial(file.read, _BLOCK), b""):
                first = first or block
                if len(sample) <= 2 * _BLOCK and (sample or not block.isascii()):
                    sample += block
                elif sample and not self.is_gzip:
                    break
                if self.is_gzip and file.tell() > MAX_GZIP:
                    limit = f"{MAX_GZIP >> 20:,} MiB"
                    raise UserError(f"it unpacks to more than {limit}; unpack it yourself first")
        return sample or first

    def _bytes(self) -> IO[bytes]:
        return gzip.open(self.path) if self.is_gzip else self.path.open("rb")  # type: ignore[return-value]


def _is_mostly_utf_8(sample: bytes) -> bool:
    """Any bytes fit some code page, so one bad byte would garble all of a UTF-8 file's accents."""
    text = sample.decode("utf-8", "replace")
    return 2 * text.count("\ufffd") <= len(text) - len(text.encode("ascii", "ignore"))
