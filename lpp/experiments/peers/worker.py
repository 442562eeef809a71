"""Times one peer in a process of its own, so that none inherits another's threads or memory."""

import json
import os
import pkgutil
import resource
import sys
import time
import traceback
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from lpp.engine import EngineSpec, ModelSpec
from lpp.experiments.peers.peer import Workload


def main(task_file: Path, result_file: Path) -> None:
    task = json.loads(task_file.read_text())
    workload = Workload(**task["workload"])
    kind = pkgutil.resolve_name(task["peer"])
    peer = kind(ModelSpec(**task["model"]), EngineSpec(**task["engine"]), task["setting"])
    peer.load(workload)
    peer.answer(workload.warm_up())
    began = time.perf_counter()
    responses = peer.answer(workload)
    seconds = time.perf_counter() - began
    if list(map(len, responses)) != workload.lengths:
        raise RuntimeError("it did not generate the lengths that it was given")

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    if torch.cuda.is_available():
        free, total = torch.cuda.mem_get_info()
        peak = total - free  # every engine keeps what it has reserved
    result = {"seconds": seconds, "peak_bytes": peak, "responses": responses, **peer.facts()}
    result_file.write_text(json.dumps(result))


def shut_down(status: int) -> None:
    """A peer's threads would keep this process alive, and its processes the parent's pipes open."""
    children = psutil.Process().children(recursive=True)
    for child in children:
        with suppress(psutil.NoSuchProcess):
            child.kill()
    psutil.wait_procs(children, timeout=30)  # the next peer needs their GPU memory
    sys.stderr.flush()
    os._exit(status)


if __name__ == "__main__":
    try:
        main(*map(Path, sys.argv[1:]))
    except BaseException:
        traceback.print_exc()
        shut_down(1)
    shut_down(0)
