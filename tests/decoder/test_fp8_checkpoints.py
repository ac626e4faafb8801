"""FP8 weights and cache scales, as ModelOpt and compressed-tensors store them."""

import json
import shutil

import pytest
import torch

import latens
from latens._decoder import convert as _convert
from latens._decoder.checkpoint import Checkpoint
from support import checkpoints
from support.checkpoints import change_json, change_tensors, distance, logits, some_ids, their_logits
from support.decoders import e4m3

IDS = some_ids(40)
FP8 = {"type": "float", "num_bits": 8, "symmetric": True, "dynamic": False}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return checkpoints.write(tmp_path_factory.mktemp("original"), "llama2", intermediate_size=192)


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def compressed_tensors(**weights):
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "ignore": ["lm_head"],
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": FP8 | weights}},
    }


def to_fp8(folder, block, shaped, suffix="scale", ending="proj.weight"):
    """Gives the values that the folder then holds. `block` is the rows and columns that share a scale."""
    stored, held = {}, {}
    for name, weight in checkpoints.tensors(folder).items():
        if name.endswith(ending):
            rows, columns = (torch.arange(n) // size for n, size in zip(weight.shape, block, strict=True))
            generator = torch.Generator().manual_seed(len(stored))
            scales = 2e-3 + 2e-2 * torch.rand(int(rows[-1]) + 1, int(columns[-1]) + 1, generator=generator)
            scales = scales.bfloat16().float()
            each = scales[rows][:, columns]
            stored[name] = (weight / each).clamp(-448, 448).to(torch.float8_e4m3fn)
            stored[f"{name}_{suffix}"] = shaped(scales).contiguous()
            stored[name.replace("weight", "input_scale")] = torch.tensor(0.5)
            held[name] = (e4m3(stored[name].view(torch.uint8)) * each).float()
    change_tensors(folder, stored)
    return held


WHOLE, ROW, BLOCK = (999, 999), (1, 999), (128, 128)
MODELOPT = {"quant_method": "modelopt", "quant_algo": "FP8"}
DIALECTS = {
    "hf_quant_config": ({"quantization": {"quant_algo": "FP8"}}, WHOLE, torch.squeeze),
    "hf_quant_config-blocks": (
        {"quantization": {"quant_algo": "fp8_pb_wo"}},
        BLOCK,
        lambda s: s[:, None, :, None],
    ),
    "modelopt": (MODELOPT, WHOLE, torch.squeeze),
    "modelopt-rows": (MODELOPT | {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}, ROW, torch.flatten),
    "tensor": (compressed_tensors(strategy="tensor"), WHOLE, torch.flatten),
    "channel": (compressed_tensors(strategy="channel"), ROW, torch.Tensor.bfloat16),
    "block": (compressed_tensors(strategy="block", block_structure=[64, 32]), (64, 32), torch.clone),
    "group": (compressed_tensors(strategy="group", group_size=64), (1, 64), torch.clone),
    "fp8": ({"quant_method": "fp8", "weight_block_size": [128, 128]}, BLOCK, torch.clone, "scale_inv"),
}


def written(folder, dialect, **how):
    config, *layout = DIALECTS[dialect]
    if dialect.startswith("hf_quant_config"):
        (folder / "hf_quant_config.json").write_text(json.dumps(config))
    else:
        change_json(folder / "config.json", quantization_config=config)
    return to_fp8(folder, *layout, **how)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_fp8_weights_act_as_the_values_that_they_hold(folder, tmp_path, dialect, device):
    plain = shutil.copytree(folder, tmp_path / "plain")
    change_tensors(plain, written(folder, dialect))
    expected = their_logits(plain, IDS)
    model = latens.Model.load(folder, device=device)
    assert distance(logits(model, IDS), expected) < 1e-2
    assert ("weights='fp8'" in repr(model)) == (DIALECTS[dialect][1] in (WHOLE, ROW))
    assert distance(logits(latens.Model.load(folder, "fp32", device="cpu"), IDS), expected) < 1e-4


@pytest.mark.parametrize("dialect", ["tensor", "channel", "block"])
def test_transformers_reads_the_same_values(folder, dialect):
    pytest.importorskip("compressed_tensors")
    written(folder, dialect)
    change_tensors(folder, {name: None for name in checkpoints.tensors(folder) if "input_scale" in name})
    theirs = their_logits(folder, IDS, torch.bfloat16)
    assert distance(logits(latens.Model.load(folder, device="cpu"), IDS), theirs) < 2e-2


def test_an_fp8_head_and_a_lone_fp8_projection(folder, tmp_path, device):
    plain = shutil.copytree(folder, tmp_path / "plain")
    change_tensors(plain, written(folder, "channel", ending=("lm_head.weight", "k_proj.weight")))
    model = latens.Model.load(folder, device=device)
    assert distance(logits(model, IDS), their_logits(plain, IDS)) < 1e-2
    run = model.generate("a", 1, 0)
    list(run)
    expected = their_logits(plain, run.prompt_ids)[-1, : checkpoints.SPOKEN]
    assert expected.max() - expected[run.token_ids[0]] < 0.05 * expected.std()


@pytest.mark.parametrize(
    ("name", "tensor", "cause"),
    [
        ("weight", torch.full((192, 128), torch.nan).to(torch.float8_e4m3fn), "NaN"),
        ("weight", torch.zeros(192, 128, dtype=torch.int8), "got I8"),
        ("weight_scale", torch.ones(2, 1), "shape"),
        ("weight_scale", torch.tensor(torch.inf), "infinity"),
        ("weight_zero_point", torch.ones(1), "no place"),
    ],
)
def test_a_bad_fp8_tensor_is_named(folder, name, tensor, cause):
    written(folder, "modelopt")
    change_tensors(folder, {f"model.layers.0.mlp.up_proj.{name}": tensor})
    with pytest.raises(ValueError, match=rf"up_proj\.{name} in .*{cause}"):
        latens.Model.load(folder, device="cpu")


@pytest.mark.parametrize("cache", ["fp8", "nvfp4"])
@pytest.mark.parametrize(
    ("form", "factors"),
    [("{0}_scale", [4096]), ("{0}_proj.{0}_scale", [4096]), ("{0}_scale", [4096, 2**-12])],
)
def test_a_checkpoint_s_cache_scales_are_used(original, folder, tmp_path, device, cache, form, factors):
    """Keys and values grow by powers of two, which their scales, the queries and the output undo."""
    stored, changes = checkpoints.tensors(folder), {}
    scale = torch.tensor(factors, dtype=torch.float32)
    by_row = scale.expand(2).repeat_interleave(64).bfloat16()
    for layer in "model.layers.0.self_attn", "model.layers.1.self_attn":
        for part, factor in {
            "q": 1 / by_row[:, None],
            "k": by_row[:, None],
            "v": by_row[:, None],
            "o": 1 / by_row,
        }.items():
            changes[f"{layer}.{part}_proj.weight"] = stored[f"{layer}.{part}_proj.weight"] * factor
        changes |= {f"{layer}.{form.format(side)}": scale.clone() for side in "qkv"}
    change_tensors(folder, changes)

    def error(statistics=None, reference="none"):
        got, expected = (
            logits(latens.Model.load(path, cache=cache, device=device, statistics=setting), IDS)
            for path, setting in ((folder, statistics), (original, reference))
        )
        return distance(got, expected)

    assert error("none") < 1e-3
    assert error(reference="none" if cache == "fp8" else None) < 1e-3  # the scales were made for FP8
    assert distance(logits(latens.Model.load(folder, device=device), IDS), their_logits(folder, IDS)) < 1e-2
    _convert.write_nvfp4(Checkpoint(folder), tmp_path / "nvfp4", lambda _: None)
    kept = Checkpoint(tmp_path / "nvfp4")
    assert all(torch.equal(kept.cache_scale(1, side), scale) for side in "kv")
    change_tensors(folder, {name: None for name in changes if name.endswith("_scale")})
    assert error("none") > 0.2
    assert error(reference=None) < 1e-3
