"""`lpp doctor`, and what lpp says of a GPU that it cannot use."""

import subprocess
import sys

import pytest
import torch

from lpp.cli import main
from lpp.errors import UserError
from lpp.model import device
from lpp.model.kernels.cpu.kernels import CpuKernels
from lpp.model.kernels.plain import Kernels

CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]


@pytest.mark.slow
def test_a_sound_machine_passes(tiny_llama, capsys):
    assert main(["doctor", "--model", tiny_llama]) == 0
    said = capsys.readouterr().out
    for line in (
        "device",
        "compiler",
        "usable memory",
        "fused, float32",
        "LoRA training, 4bit",
        "speed",
    ):
        assert f"ok    {line}" in said


def test_a_faulty_kernel_is_a_fault(tiny_llama, capsys, monkeypatch):
    monkeypatch.setattr(CpuKernels, "swiglu", lambda _, x: 1.1 * Kernels().swiglu(x))
    monkeypatch.setattr("lpp.commands.doctor._training", lambda *_: "")
    assert main(["doctor", "--device", "cpu", "--model", tiny_llama, "--dtype", "float32"]) == 1
    said = capsys.readouterr().out
    assert "FAULT fused, float32" in said and "ok    paged, float32" in said
    assert "and not the fused one" in said


@pytest.fixture
def old_driver(tmp_path, monkeypatch):
    """An A100 under driver 535, which a torch for CUDA 13 does not see."""
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'NVIDIA A100-SXM4-40GB, 535.104.05'")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    device.installed_gpu.cache_clear()
    yield
    device.installed_gpu.cache_clear()


def test_an_old_driver_stops_the_run_and_names_the_torch_to_install(
    old_driver, capsys, monkeypatch
):
    with pytest.raises(UserError, match=r"A100.*driver 535.*whl/cu126"):
        device.pick_device()
    assert main(["doctor"]) == 1 and "cu126" in capsys.readouterr().out
    assert device.pick_device("cpu").type == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert device.pick_device().type == "cpu"


def test_a_cpu_build_beside_a_gpu_says_so(old_driver, monkeypatch, caplog):
    monkeypatch.setattr(torch.version, "cuda", None)
    assert device.pick_device().type == "cpu" and "Running on the CPU" in caplog.text


@pytest.mark.parametrize(
    ("capability", "advice"),
    [((7, 0), "cu126"), ((7, 5), None), ((8, 9), None), ((9, 0), None), ((13, 0), "later CUDA")],
)
def test_a_gpu_that_torch_has_no_kernels_for(capability, advice, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    answers = {
        "is_available": True,
        "device_count": 1,
        "get_arch_list": CUDA_13,
        "get_device_capability": capability,
        "get_device_name": "GPU",
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    assert advice in device.gpu_fault() if advice else device.gpu_fault() is None


@pytest.mark.skipif(sys.platform != "linux", reason="Triton is installed on Linux")
def test_what_triton_lacks_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", str(tmp_path / "none"))
    assert "install gcc" in device.triton_fault()
    monkeypatch.setenv("CC", sys.executable)
    monkeypatch.setattr("sysconfig.get_config_var", lambda _: str(tmp_path))
    assert "Python.h" in device.triton_fault()


def test_a_peers_own_process_ends_with_its_worker():
    code = "import subprocess, sys; from lpp.experiments.peers.worker import shut_down; "
    code += "subprocess.Popen([sys.executable, '-c', 'import time; time.sleep(100)']); shut_down(0)"
    # An orphan would hold the pipes open.
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True, timeout=90)
    assert ended.returncode == 0
