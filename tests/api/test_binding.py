"""What crosses between torch and the extension."""

import copy
import subprocess
import sys

import pytest
import torch

import latens

SLOTS = torch.arange(4)


def filled_cache():
    cache = latens.KVCache(1, 4, 2, 32, format="nvfp4", k_scale=torch.tensor(0.5))
    cache.append(torch.full((4, 2, 32), 3.0, requires_grad=True), torch.ones(4, 2, 32), SLOTS)
    return cache


def test_a_copied_cache_has_its_own_memory():
    cache = filled_cache()
    copied = copy.deepcopy(cache)
    cache.k.zero_()
    assert cache.read(SLOTS)[0].eq(0).all()
    assert copied.read(SLOTS)[0].eq(3).all()


def test_a_cache_follows_its_attributes_and_checks_them_again():
    cache = filled_cache()
    cache.k_scale = torch.tensor([2.0]).expand(2)
    assert cache.read(SLOTS)[0].eq(12).all()
    cache.k_block_scales = None
    with pytest.raises(TypeError, match="k_block_scales must be a tensor"):
        cache.read(SLOTS)


@pytest.mark.parametrize(
    ("slots", "error", "message"),
    [
        (SLOTS.double(), TypeError, "slots must be int32 or int64, got float64"),
        (SLOTS.to(torch.complex64), TypeError, "slots must be int32 or int64, got another type"),
        (SLOTS.to("meta"), ValueError, "slots must be a strided tensor on a cpu or cuda device"),
        (SLOTS.to_sparse(), ValueError, "slots must be a strided tensor on a cpu or cuda device"),
        (SLOTS[0], ValueError, r"slots must have at least one axis"),
        (SLOTS.view(1, 1, 1, 1, 4), ValueError, "slots must have at most 4 axes, got 5"),
        (SLOTS.numpy(), TypeError, "slots must be a torch.Tensor, got .*ndarray"),
    ],
)
def test_tensors_that_cannot_cross_are_refused_by_name(slots, error, message):
    with pytest.raises(error, match=message):
        filled_cache().append(torch.ones(4, 2, 32), torch.ones(4, 2, 32), slots)


@pytest.mark.parametrize("name", ["x", "scores"])
def test_a_meta_tensor_is_named_before_results_are_made_like_it(name):
    function, argument = (latens.quantize, "fp8") if name == "x" else (latens.topk, 1)
    with pytest.raises(ValueError, match=f"{name} must be on a cpu or cuda device, got meta"):
        function(torch.ones(2, 16, device="meta"), argument)


def test_a_torch_without_the_dlpack_function_table_works():
    script = """
import torch
if hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
    del torch.Tensor.__dlpack_c_exchange_api__
import latens
cache = latens.KVCache(1, 4, 1, 16, format="fp8", v_scale=torch.tensor(0.5))
cache.append(torch.ones(4, 1, 16), torch.full((4, 1, 16), 3.0, requires_grad=True), torch.arange(4))
table, lengths = torch.zeros(1, 1, dtype=torch.int32), torch.tensor([4], dtype=torch.int32)
print(latens.attention(torch.ones(1, 1, 16), cache, table, lengths, scale=1.0)[0].mean().item())
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert result.stdout.strip() == "3.0", result.stderr
