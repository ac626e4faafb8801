"""GPUs that this build cannot use, or can use only part of."""

import os
import re
import subprocess
import sys

import pytest
import torch

import latens
from support import checkpoints
from support.checkpoints import distance, some_ids, their_logits

OLD_DRIVER = """
int cuInit(unsigned flags) { return 0; }
int cuDriverGetVersion(int* version) { *version = 11080; return 0; }
"""
# The torch of such a machine is built for its driver, and sees the GPU.
LOAD = """
import sys, torch, latens
torch.cuda.is_available, torch.cuda.current_device = lambda: True, lambda: 0
print(latens.Model.load(sys.argv[1]))
"""


@pytest.mark.skipif(not latens._core.architectures, reason="needs a build with CUDA")
def test_an_old_driver_is_named(tmp_path):
    compiler = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(compiler, input=OLD_DRIVER, text=True, check=True)
    command = [sys.executable, "-c", LOAD, checkpoints.write(tmp_path / "model")]
    environment = os.environ | {"LD_LIBRARY_PATH": f"{tmp_path}:{os.environ.get('LD_LIBRARY_PATH', '')}"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert "device='cpu'" in done.stdout
    assert len(re.findall(r"Latens is for CUDA 1[2-9]\.\d+ .* driver for CUDA 11\.8", done.stderr)) == 1


def test_a_model_says_that_it_passes_over_a_gpu(tmp_path, monkeypatch):
    folder = checkpoints.write(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(latens._core, "gpus", lambda: [("Tesla T4", 75, None)])
    with pytest.warns(RuntimeWarning, match="Model.load: taking the CPU, not cuda:0"):
        assert "device='cpu'" in repr(latens.Model.load(folder))


def test_the_decoder_on_some_of_the_sms(tmp_path, gpu):
    """Hopper's kernel of all layers needs every SM."""
    contexts = pytest.importorskip("torch.cuda.green_contexts")
    folder, ids = checkpoints.write(tmp_path, hidden_size=256, intermediate_size=768), some_ids(3)
    network = latens.Model.load(folder, device=gpu)._network
    out = torch.full((3, checkpoints.VOCABULARY), torch.nan, device=gpu)
    context = contexts.GreenContext.create(16, torch.cuda.current_device())
    context.set_context()
    try:
        decoder = network.decoder(3)
        assert "sm90_megakernel" not in decoder.kernels
        for token, row in zip(ids, out.split(1), strict=True):
            decoder.feed([token], row)
        got = out.cpu().double()
        del decoder
    finally:
        context.pop_context()
    assert distance(got, their_logits(folder, ids)) < 2e-2
