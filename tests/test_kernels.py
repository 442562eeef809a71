"""The Numba and Triton kernels against plain torch. With no GPU, Triton runs in its interpreter."""

import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from scipy.linalg import hadamard

from lpp.model.batch import Batch, index_lists
from lpp.model.graphs import GraphInputs
from lpp.model.kernels.cpu import isa
from lpp.model.kernels.cpu.kernels import CpuKernels
from lpp.model.kernels.cpu.launcher import Launcher
from lpp.model.kernels.cpu.weights import LibraryLinear, PackedLinear
from lpp.model.kernels.plain import Kernels
from lpp.scheduling import BlockPool, Request, Step

GPU = "cuda" if torch.cuda.is_available() else "cpu"
TOLERANCE = {torch.float32: 1e-5, torch.float16: 5e-3, torch.bfloat16: 4e-2}


@pytest.fixture(
    params=[
        ("numba", "cpu", torch.float32),
        ("numba", "cpu", torch.bfloat16),
        ("triton", GPU, torch.float32),
        ("triton", GPU, torch.float16),
        pytest.param(("triton", "cuda", torch.bfloat16), marks=pytest.mark.cuda),
    ],
    ids=lambda case: "-".join(map(str, case)).replace("torch.", ""),
)
def fast(request):
    kind, device, dtype = request.param
    torch.manual_seed(0)
    if kind == "numba":
        return CpuKernels(dtype), torch.device(device), dtype
    pytest.importorskip("triton")
    from lpp.model.kernels.cuda import CudaKernels

    return CudaKernels(), torch.device(device), dtype


def close(got, expected, dtype=None):
    tolerance = TOLERANCE[dtype or got.dtype]
    torch.testing.assert_close(got.float(), expected.float(), atol=tolerance, rtol=tolerance)


def steps():
    """Prefills that share prefixes, then decoding beside a new prefill, then decoding alone."""
    rng, pool = random.Random(0), BlockPool(640)
    stem = rng.choices(range(99), k=70)
    running = [Request(i, stem[:n] + [100 + i] * 3, 9) for i, n in enumerate((70, 21, 0, 25))]
    for turn in range(3):
        if turn == 1:
            running.append(Request(9, [*stem[:40], 7, 7], 9))
        step = Step()
        for request in running:
            assert request.blocks or pool.admit(request)
            pool.extend(request, request.pending)
            step.add(request, request.pending)
        step.copies = pool.end_step()
        yield step
        for request in running:
            request.computed = len(request.tokens)
            request.tokens.append(1)


@pytest.mark.parametrize(
    ("group", "kv_heads", "size", "window"), [(3, 2, 64, 0), (1, 2, 16, 20), (7, 1, 80, 3)]
)
def test_paged_attention(fast, group, kv_heads, size, window):
    kernels, device, dtype = fast
    plain, like = Kernels(), torch.zeros(1, size, dtype=dtype, device=device)
    cache, plain_cache = kernels.cache(40, kv_heads, like), plain.cache(40, kv_heads, like.float())
    cache.keys.fill_(torch.nan)  # what was never written must never matter
    cache.values.fill_(torch.nan)
    for step in steps():
        qkv = torch.randn(sum(step.counts), (group + 2) * kv_heads, size).to(device, dtype)
        got = kernels.attend(qkv, cache, Batch.of(step, kernels.tile(group), device), 0.2, window)
        close(
            got, plain.attend(qkv.float(), plain_cache, Batch.of(step, 1024, device), 0.2, window)
        )


def test_plain_attention_is_causal_attention():
    step, qkv = next(steps()), torch.randn(73, 6, 16)
    step = Step(step.requests[:1], [73])
    batch = Batch.of(step, 10, torch.device("cpu"))
    got = Kernels().attend(qkv, Kernels().cache(40, 2, qkv), batch, 0.25, 0)
    expected = F.scaled_dot_product_attention(*qkv.transpose(0, 1).chunk(3), is_causal=True)
    close(got, expected.transpose(0, 1))


def test_element_wise_kernels(fast):
    kernels, device, dtype = fast
    dtype = kernels.activations(dtype)
    x, weight = (4 * torch.randn(5, 192)).to(device, dtype), torch.randn(192).to(device, dtype)
    x[0, :2] = torch.tensor([-200.0, 200])
    close(kernels.swiglu(x), Kernels().swiglu(x.float()))
    close(kernels.rms_norm(x, weight, 1e-5), Kernels().rms_norm(x.float(), weight.float(), 1e-5))

    qkv, angles = torch.randn(5, 7, 64).to(device, dtype), torch.randn(5, 32).repeat(1, 2)
    cos, sin = angles.cos().to(device, dtype), angles.sin().to(device, dtype)
    expected = qkv.float().clone()
    Kernels().rotate(expected, 5, cos.float(), sin.float())
    kernels.rotate(qkv, 5, cos, sin)
    close(qkv, expected)
    Kernels().norm_heads(expected[:, 2:5], weight[:64].float(), 1e-5)
    kernels.norm_heads(qkv[:, 2:5], weight[:64], 1e-5)
    close(qkv, expected)


def layer(inputs, outputs, dtype):
    torch.manual_seed(0)
    return (torch.randn(outputs, inputs) / inputs**0.5).to(dtype), torch.randn(outputs).to(dtype)


@pytest.mark.parametrize(("inputs", "outputs"), [(64, 96), (592, 48), (80, 100)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kernel", ["onednn", f"numba for {isa.NAME}"])
def test_packed_weights(inputs, outputs, dtype, kernel):
    weight, bias = layer(inputs, outputs, dtype)
    if kernel != "onednn" and not isa.AVX2:
        pytest.skip("needs AVX2")
    own = kernel != "onednn" and PackedLinear(Launcher(), weight, bias, w8a8=False)
    linear = own or LibraryLinear(weight, bias)
    for rows in (*range(1, 18), 193, 400):
        x, residual = torch.randn(rows, inputs), torch.randn(rows, outputs)
        expected = F.linear(x, weight.float(), bias.float())
        close(linear(x), expected, dtype)
        close(linear(x, residual.clone()), expected + residual, dtype)
    assert not own or torch.equal(linear(x)[7:8], linear(x[7:8]))  # whatever its batch


@pytest.mark.skipif(not isa.AVX2, reason="needs AVX2")
@pytest.mark.parametrize(("inputs", "outputs"), [(64, 96), (592, 100)])
def test_w8a8_is_a_product_of_turned_and_rounded_rows(inputs, outputs):
    turn = torch.from_numpy(hadamard(64)).double() / 8

    def rounded(x):
        turned = (F.pad(x.double(), (0, -inputs % 64)).unflatten(1, (-1, 64)) @ turn).flatten(1)
        step = turned.abs().amax(1, keepdim=True).clamp(min=1e-30) / 127
        return (turned / step).round() * step

    weight, bias = layer(inputs, outputs, torch.float32)
    weight[0] = 0
    weight[0, ::64] = 1  # turned, every value is the largest, which a saturating sum would lose
    linear = PackedLinear(Launcher(), weight, bias, w8a8=True)
    for rows in (*range(2, 10), 100):
        x = torch.randn(rows, inputs)
        x[0], x[1] = weight[0], 0
        expected = rounded(x) @ rounded(weight).T + bias
        # A value that lies between two integers may round either way.
        assert (linear(x) - expected).abs().quantile(0.9) < 1e-5
        torch.testing.assert_close(linear(x), F.linear(x, weight, bias), atol=0.1, rtol=0)


@pytest.mark.skipif(not isa.AVX512, reason="the other tests have run the kernels for this CPU")
@pytest.mark.slow
def test_the_kernels_are_as_right_when_held_to_avx2():
    capped = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma"}
    chosen = "(numba and (bfloat16 or dtype1)) or w8a8"
    command = [sys.executable, "-m", "pytest", "-q", "-k", chosen, __file__]
    subprocess.run(command, check=True, env=os.environ | capped)


def test_the_padded_batch_of_a_cuda_graph_gives_the_same_attention():
    pytest.importorskip("triton")
    from lpp.model.kernels.cuda import CudaKernels

    device, kernels, like = torch.device(GPU), CudaKernels(), torch.zeros(16, device=GPU)
    inputs, (cache, plain_cache) = (
        GraphInputs(device, 8),
        (kernels.cache(41, 1, like) for _ in "ab"),
    )
    for step in steps():
        real = sum(step.counts)
        fields = index_lists(step, 8)
        qkv = torch.randn(size := max(real, len(fields[4]) // 2) + 3, 4, 16, device=GPU)
        got = kernels.attend(qkv, cache, inputs.fill(fields, size, 40), 0.2, 0)
        close(
            got[:real],
            Kernels().attend(qkv[:real], plain_cache, Batch.of(step, 99, device), 0.2, 0),
        )


COMPILE = """
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from lpp.model.kernels import cuda

half, index = "*bf16", "*i64"
for kernel, arguments, constants in [
    (cuda._attend, [half] * 3 + [index] * 3 + [half, "fp32"], [9, 1, 32, 128, 16, 0, 16, 64, 128]),
    (cuda._store, [half] * 3 + [index], [12288, 4096, 4096]),
    (cuda._copy, [half] * 2 + [index], [4096, 4096]),
    (cuda._rotate, [half] * 3, [96, 64, 128, 64, 64]),
    (cuda._swiglu, [half] * 2, [11008, 1024]),
]:
    names = kernel.arg_names
    signature = dict(zip(names, arguments + ["constexpr"] * len(constants)))
    source = ASTSource(kernel, signature, dict(zip(names[len(arguments):], constants)))
    assert triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["cubin"]
"""


def test_the_triton_kernels_compile_for_an_h100(monkeypatch):
    """The interpreter accepts code that the compiler refuses, and compiling needs no GPU."""
    pytest.importorskip("triton")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    subprocess.run([sys.executable, "-c", COMPILE], check=True, cwd=Path(__file__).parents[1])
