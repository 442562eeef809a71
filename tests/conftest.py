import os

import platformdirs
import pytest
import tiny
import torch

# Compiled kernels are kept between runs; everything else that lpp caches is not.
os.environ.setdefault("NUMBA_CACHE_DIR", str(platformdirs.user_cache_path("lpp") / "kernels"))
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def _own_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("LPP_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("LPP_DATA_DIR", raising=False)


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """The folder of a small random Llama with a byte-level tokenizer and a chat template."""
    return tiny.save(tmp_path_factory.mktemp("llama"))
