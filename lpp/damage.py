"""Finds the file that a folder of weights failed to load for, since libraries seldom name it."""

import json
import zipfile
from pathlib import Path

from safetensors import SafetensorError, safe_open


def damaged(folder: Path, pattern: str = "*") -> str | None:
    """Says which file in `folder` is cut short or garbled, if one is."""
    for path in sorted(folder.glob(pattern)):
        try:
            if path.suffix == ".json":
                json.loads(path.read_bytes())
            elif path.suffix == ".safetensors":
                with safe_open(path, "numpy"):
                    pass
            elif path.match("pytorch_model*.bin"):
                zipfile.ZipFile(path).close()
        except (OSError, ValueError, SafetensorError, zipfile.BadZipFile):
            return f"{path} is damaged or cut short"
    return None
