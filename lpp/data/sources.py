"""Public files, downloaded from their authors' repositories on first use."""

import json
import logging
import os
import urllib.request
import zipfile
from http.client import HTTPException
from pathlib import Path
from typing import Any

from lpp.atomic import staged
from lpp.errors import UserError
from lpp.settings import cache_dir

log = logging.getLogger(__name__)

_ALPACA = "tatsu-lab/stanford_alpaca/761dc5bfbdeeffa89b8bff5d038781a4055f796a"
_PAPER = "zhengzangw/Sequence-Scheduling/3992f34113d1b0649e057d4608876ccfa78e8333/data"
_WILD = "XueFuzhao/InstructionWild/047fa6b9abd4a0b2d5ed6f0f9bbc14df5bd6b1d6/data"
_MMLU_PRO = "TIGER-AI-Lab/MMLU-Pro/f418b116db00b065c2aea046518d8fcf74d39872/eval_results"
_ZERO_EVAL = "WildEval/ZeroEval/8c1485edf12c6efb5f69135a562927c5ad484059/result_dirs"
_ARENA = "lmarena/arena-hard-auto/196f6b826783b3da7310e361a805fa36f0be83f3/data/arena-hard-v2.0"
MMLU_PRO = "model_outputs_Meta-Llama-3_1-8B-Instruct_5shots.zip"
ZERO_EVAL = [f"zeroeval/{t}/Meta-Llama-3.1-8B-Instruct.json" for t in ("gsm", "math-l5", "crux")]
ARENA_HARD = "o3-mini-2025-01-31.jsonl"
# A file's name, and the GitHub repository, commit and folder that hold it.
SOURCES = {
    "alpaca_data.json": _ALPACA,
    "seed_tasks.jsonl": _ALPACA,
    "alpaca-train-10k-length.json": _PAPER,
    "alpaca-val-10k-length.json": _PAPER,
    "seed_prompts_en.jsonl": _WILD,
    MMLU_PRO: _MMLU_PRO,
    **dict.fromkeys(ZERO_EVAL, _ZERO_EVAL),
    ARENA_HARD: f"{_ARENA}/model_answer",
}


def locate(name: str) -> Path:
    """The file in `LPP_DATA_DIR` if it is there, and otherwise its place in the cache."""
    if (folder := os.environ.get("LPP_DATA_DIR")) and (Path(folder) / name).is_file():
        return Path(folder) / name
    return cache_dir() / "downloads" / name


def load(name: str) -> list[Any]:
    """The rows of a public file. A damaged download is fetched again."""
    for last_try in (False, True):
        path = fetch(name)
        try:
            if path.suffix == ".zip":
                with zipfile.ZipFile(path) as archive:
                    return json.loads(archive.read(archive.namelist()[0]))
            if path.suffix == ".json":
                return json.loads(path.read_bytes())
            return [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]
        except (ValueError, zipfile.BadZipFile):
            if last_try or not path.is_relative_to(cache_dir() / "downloads"):
                break
            path.unlink()
    raise UserError(f"{path} is damaged or cut short")


def fetch(name: str) -> Path:
    if not (path := locate(name)).is_file():
        url = f"https://raw.githubusercontent.com/{SOURCES[name]}/{name.removeprefix('zeroeval/')}"
        log.info("Downloading %s", url)
        try:
            with urllib.request.urlopen(url, timeout=30) as response, staged(path) as draft:
                draft.write_bytes(response.read())
        except (OSError, HTTPException) as error:
            raise UserError(
                f"{name} is needed and could not be downloaded ({error}); get it from {url}, "
                f"save it as {name} in a folder, and set LPP_DATA_DIR to that folder"
            ) from error
    return path
