"""Files and folders that appear whole or not at all."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Yield a path to write a file or folder at. It replaces `target` if nothing is raised."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".staged-", dir=target.parent) as scratch:
        draft = Path(scratch) / "new"
        yield draft
        if draft.is_dir() and target.is_dir():
            target.rename(Path(scratch) / "old")
        draft.replace(target)
