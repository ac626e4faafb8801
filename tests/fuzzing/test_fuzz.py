"""A slice of fuzz.py's seeds, and proof that it notices faults."""

import os
import subprocess
import sys

import pytest

import fuzz
import latens


def run(seeds, device, spoiled=False):
    for seed in seeds:
        fuzz.run_case(seed, device, spoiled=spoiled)


@pytest.mark.parametrize("first", range(0, 200, 50))
def test_valid_calls(device, first):
    run(range(first, first + 50), device)


def test_invalid_calls():
    run(range(400), "cpu", spoiled=True)


@pytest.mark.parametrize("spoiled", [False, True])
def test_a_call_that_does_nothing_is_noticed(monkeypatch, spoiled):
    monkeypatch.setattr(latens._core, "linear", lambda *_: None)
    with pytest.raises(AssertionError, match="linear on"):
        run(range(100), "cpu", spoiled)


def test_a_crash_gets_a_reproduction(tmp_path):
    """Python reads this module at the start of every process."""
    planted = "import os, random\nseed = random.Random.seed\n"
    planted += "random.Random.seed = lambda self, a=None: os._exit(9) if a == 8 else seed(self, a)\n"
    (tmp_path / "sitecustomize.py").write_text(planted)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    command = [sys.executable, fuzz.__file__, "7", "9"]
    ended = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert ended.returncode == 1
    assert "FAILED: python tests/fuzz.py 8 9 --device cpu\n" in ended.stdout
    assert "1 passed, 1 failed and 0 not run" in ended.stdout
