"""The backends and devices that tests run on. `-k sm90` selects one, and `-m gpu` all that need a GPU."""

import os
import sys
from pathlib import Path

# OpenMP reads this as torch loads. Threads that spin on shared cores make the tests several times slower.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import pytest
import torch

import latens
from latens import cli
from latens._terminal import find_model

pytest.register_assert_rewrite("support")
from support.cases import Backend  # noqa: E402

# The library is asked, because the build that tests/tcgen05 makes takes Hopper for Blackwell.
GPU_NAME, _, BEST = next(iter(latens._core.gpus()), (None, None, None))
# The build that tests/emulator makes takes the host's tensors for a GPU's.
GPU = "cpu" if GPU_NAME == "emulated Hopper" else "cuda"
BEST = BEST if GPU == "cpu" or torch.cuda.is_available() else None
CPU = torch.backends.cpu.get_cpu_capability()


def _gpu(name, present, need):
    return pytest.param(
        name, marks=[pytest.mark.gpu, pytest.mark.skipif(not present, reason=f"needs {need}")]
    )


def _cpu(isa, present):
    return pytest.param(f"cpu_{isa}", marks=pytest.mark.skipif(not present, reason=f"needs a CPU with {isa}"))


CUDA = _gpu("cuda", BEST is not None, "a GPU that this build has kernels for")
GPU_BACKENDS = [
    _gpu("portable", BEST is not None, "a GPU that this build has kernels for"),
    _gpu("sm90", BEST == "sm90", "a Hopper GPU"),
    _gpu("sm100", BEST == "sm100", "a B200, or the model of one in tests/tcgen05"),
]
CPU_BACKENDS = [
    _cpu("baseline", True),
    _cpu("avx2", CPU in {"AVX2", "AVX512"}),
    _cpu("avx512", CPU == "AVX512"),
    _cpu("avx512_bf16", CPU == "AVX512" and "avx512_bf16" in Path("/proc/cpuinfo").read_text()),
]


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU")
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(2)  # the workers share the cores, and one thread would hide races


def pytest_collection_modifyitems(items):
    # A signal cannot interrupt a hung kernel, so the time limit is kept by a thread.
    for item in items:
        if item.get_closest_marker("timeout") is None:
            is_quick = item.get_closest_marker("gpu") and BEST != "sm100"  # which may be the slow model
            item.add_marker(pytest.mark.timeout(40 if is_quick else 300, method="thread"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Gives skips one place, so that the summary has a line for each reason and not for each test."""
    report = yield
    if isinstance(report.longrepr, tuple):
        report.longrepr = (os.path.dirname(__file__), None, report.longrepr[2])
    return report


@pytest.fixture(params=CPU_BACKENDS + GPU_BACKENDS)
def backend(request, monkeypatch):
    name, _, isa = request.param.partition("_")
    if isa:
        monkeypatch.setenv("LATENS_CPU_ISA", isa)
    return Backend(name, "cpu" if isa else GPU)


@pytest.fixture(params=GPU_BACKENDS)
def gpu_backend(request):
    return Backend(request.param, GPU)


@pytest.fixture(params=["cpu", CUDA])
def device(request):
    return GPU if request.param == "cuda" else "cpu"


@pytest.fixture(params=[CUDA])
def gpu(request):
    return request.param


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="session")
def real_model():
    """The folder of the demo's model."""
    try:
        return find_model(None, "(none in tests)")[1]
    except OSError:
        pytest.skip("needs a model from Hugging Face, which cannot be reached")


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Runs `latens` in this process, in an empty folder. Gives its exit status or message, and its output."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["latens", *arguments])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        return ended.value.code, capsys.readouterr().out

    return run
