"""`lpp doctor`: check in one command that every fast path is right on this machine."""

import logging
import platform
import random
import tempfile
from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from importlib import metadata
from itertools import product
from math import isfinite
from pathlib import Path
from typing import Any

import torch

from lpp.engine import Engine, EngineSpec, ModelSpec, answers, make_request, timing
from lpp.errors import UserError
from lpp.model import device as devices
from lpp.model.budget import usable_memory
from lpp.model.loading import load_model
from lpp.model.paths import PATHS, Reference, paths_for, w8a8_path
from lpp.model.precision import resolved
from lpp.model.spec import DType, Quantization
from lpp.perception.lora import Lora
from lpp.perception.tuning import Example, last_states
from lpp.scheduling import Continuous, SamplingParams

FAULT = 1  # the exit status

_PACKAGES = ("torch", "transformers", "peft", "bitsandbytes", "numba", "sentencepiece", "protobuf")
# Vicuna's head size, in a model that is made in no time. Large weights make near ties rare.
_TINY = {
    "model_type": "llama", "vocab_size": 1024, "hidden_size": 256, "intermediate_size": 512,
    "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 128,
    "initializer_range": 0.06,
}  # fmt: skip
_SMOLLM2_135M = {
    "model_type": "llama", "vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536,
    "num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3,
}  # fmt: skip

# A name, and what returns its finding or raises its fault.
Check = tuple[str, Callable[[], str]]


def run(args: Namespace) -> int:
    if (args.quantization or args.trust_remote_code) and not args.model:
        raise UserError("--quantization and --trust-remote-code need --model")
    logging.getLogger("lpp").setLevel(logging.WARNING)
    faults = 0
    with tempfile.TemporaryDirectory() as folder:
        for name, check in _checks(args, Path(folder)):
            try:
                verdict, finding = "ok", check()
            except Exception as error:  # one fault must not hide the others
                cause = " ".join(str(error).split())[:600] or type(error).__name__
                verdict, finding, faults = "FAULT", cause, faults + 1
            print(f"{verdict:5} {name:34} {finding}", flush=True)
    print(f"{faults} of these failed." if faults else "All is well.")
    return FAULT if faults else 0


def _checks(args: Namespace, folder: Path) -> Iterator[Check]:
    yield "libraries", _libraries
    yield "device", partial(_device, args.device)
    try:
        device = devices.pick_device(args.device)
    except UserError:
        return
    yield "compiler", partial(_compiler, device)
    yield "usable memory", lambda: f"{usable_memory(device) / 2**30:.1f} GiB"

    # Through a folder, so that it is loaded as a checkpoint is, and can be quantized.
    random_weights = ModelSpec(name="", dtype="float32", random_config=_TINY)
    model = load_model(random_weights, torch.device("cpu"))
    model.save_pretrained(folder)
    tiny = ModelSpec(name=str(folder), dtype="float32")
    for dtype, path in product(_dtypes(device), paths_for(model, device)):
        yield f"{path}, {dtype}", partial(_path, replace(tiny, dtype=dtype), device, path)
    if (eight := resolved(replace(tiny, quantization="8bit"), args.device)).quantization == "w8a8":
        yield "fused, w8a8", partial(_eight_bits, eight, device)
    yield "tokens of a whole job", partial(_job, tiny, device)
    quantizations: tuple[Quantization | None, ...] = (None, "4bit", "8bit")
    on_cpu = devices.dtype_name(devices.pick_dtype("auto", device))
    trained_in = on_cpu if device.type == "cpu" else "float16"
    for bits in quantizations:
        spec = replace(tiny, dtype=trained_in, quantization=bits)
        yield f"LoRA training, {bits or spec.dtype}", partial(_training, spec, device)

    timed = ModelSpec(
        name=args.model or "SmolLM2-135M's shape",
        random_config=None if args.model else _SMOLLM2_135M,
        dtype=args.dtype,
        quantization=args.quantization,
        trust_remote_code=args.trust_remote_code,
    )
    engine = Engine(resolved(timed, args.device), EngineSpec(device=args.device))
    if args.model:
        yield "tokenizer", lambda: f"a short prompt has {len(engine.tokenizer.encode('Hi'))} tokens"
    yield "model", partial(_model, engine)
    if "runner" in vars(engine):
        yield "speed", partial(_speed, engine)


def _libraries() -> str:
    found = {name: next(iter(metadata.distributions(name=name)), None) for name in _PACKAGES}
    if missing := [name for name, package in found.items() if not package]:
        raise UserError(f"some are missing; run: pip install {' '.join(missing)}")
    versions = (f"{name} {package.version}" for name, package in found.items() if package)
    return ", ".join([f"Python {platform.python_version()}", *versions])


def _device(name: str) -> str:
    if name == "auto" and (fault := devices.gpu_fault()):
        raise UserError(fault)
    device, gpu = devices.pick_device(name), devices.installed_gpu()
    if device.type == "cpu":
        driver = f"{gpu.name} with driver {gpu.driver} is not used" if gpu else "no GPU driver"
        return f"{devices.describe(device)}, {torch.backends.cpu.get_cpu_capability()}; {driver}"
    capability = ".".join(map(str, torch.cuda.get_device_capability(device)))
    software = f"driver {gpu.driver if gpu else 'unknown'}, CUDA {torch.version.cuda}"
    return f"{devices.describe(device)}, compute capability {capability}; {software}"


def _compiler(device: torch.device) -> str:
    if device.type == "cpu":
        from llvmlite import binding

        from lpp.model.kernels.cpu import isa

        version = ".".join(map(str, binding.llvm_version_info))
        return f"Numba's own LLVM {version}, for {isa.NAME}; no other is needed"
    if fault := devices.triton_fault():
        raise UserError(fault)
    return f"Triton {metadata.version('triton')}, with {devices.c_compiler()}"


def _dtypes(device: torch.device) -> list[DType]:
    """Those that have fast kernels here."""
    if device.type == "cpu":
        return ["float32", "bfloat16"]
    fastest = devices.dtype_name(devices.pick_dtype("auto", device))
    return list(dict.fromkeys(["float32", fastest, "float16"]))


def _path(spec: ModelSpec, device: torch.device, name: str) -> str:
    model = load_model(spec, device)
    reference = Reference(model)
    with devices.current(device):
        return f"logits within {reference.check(PATHS[name](model)):.1e} of transformers'"


def _eight_bits(spec: ModelSpec, device: torch.device) -> str:
    w8a8_path(load_model(spec, device))
    return "logits within its tolerance of transformers'"


def _job(spec: ModelSpec, device: torch.device) -> str:
    """In so little room that prefills are chunked, mixed with decoding, and preempted."""
    rng, steps = random.Random(0), 24
    shared = rng.choices(range(1000), k=45)
    prompts = [
        shared[:n] + rng.choices(shared, k=own)
        for n, own in ((1, 0), (45, 0), (45, 30), (20, 9), (0, 70))
    ]
    engine = Engine(
        spec, EngineSpec(device=str(device), kv_tokens=208, max_rows=4, max_step_tokens=40)
    )
    params = SamplingParams(max_tokens=steps)
    requests = [make_request(i, prompt, params) for i, prompt in enumerate(prompts)]
    core = engine.core(Continuous(), "replay")
    model = load_model(spec, device)
    for request in answers(core, requests):
        with torch.inference_mode():
            row = torch.tensor([request.tokens[:-1]], device=device)
            logits = model(row, use_cache=False).logits[0, -steps:].cpu()
        # Within rounding of the best, so that a near tie is no fault.
        if (logits.amax(1) - logits[range(steps), request.response]).max() > 1e-3:
            raise UserError(
                f"the {engine.runner.path_name} path gives other tokens than transformers"
            )
    return f"transformers' own, on the {engine.runner.path_name} path"


def _training(spec: ModelSpec, device: torch.device) -> str:
    lora, losses = Lora(epochs=9, batch_size=8, learning_rate=5e-4), list[float]()
    lora.bind(Engine(spec, EngineSpec(device=str(device))), limit=1)
    model = lora.with_lora(seed=0)

    def loss(batch: Any) -> torch.Tensor:
        rows, signs = zip(*batch, strict=True)
        first = last_states(model, rows)[:, 0].float()
        return (first - first.new_tensor(signs)).square().mean()

    examples: list[Example[float]] = [([5, 6, 7, 8 + i], (-1.0) ** i) for i in range(8)]
    lora.tune(model, examples, loss, 0, lambda metrics: losses.append(metrics["loss"]))
    if not (isfinite(losses[-1]) and losses[-1] < losses[0]):
        raise UserError(f"the loss went from {losses[0]:.2f} to {losses[-1]:.2f}")
    return f"the loss falls from {losses[0]:.2f} to {losses[-1]:.2f}"


def _model(engine: Engine) -> str:
    runner = engine.runner
    found = f"{engine.model.name} in {runner.dtype_name} takes the {runner.path_name} path"
    best = paths_for(runner.model, runner.device)[0]
    if runner.path_name != best and best in ("graphed", "fused"):
        raise UserError(f"{found}, and not the {best} one")
    return f"{found}, with KV for {runner.capacity.kv_tokens:,} tokens"


def _speed(engine: Engine) -> str:
    speed = timing.speed(engine)
    step = f"a step of {timing.ROWS} rows takes {1e3 * speed.step_s:.1f} ms"
    return f"{step}; prompts are read at {1 / speed.token_s:,.0f} tokens/s"
