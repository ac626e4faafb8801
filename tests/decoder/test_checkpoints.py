"""Reading and writing checkpoints."""

import json
import shutil

import huggingface_hub
import pytest
import torch
import transformers
from huggingface_hub.utils import httpx
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import latens
from latens._decoder import convert as _convert
from latens._decoder import memory as _memory
from latens._decoder.checkpoint import Checkpoint
from latens._decoder.text import Text
from support import checkpoints
from support.checkpoints import (
    BOS,
    END,
    change_json,
    change_tensors,
    distance,
    logits,
    some_ids,
    their_logits,
)
from support.decoders import e2m1, e4m3

IDS = some_ids(40)
UP = "model.layers.1.mlp.up_proj"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return checkpoints.write(tmp_path_factory.mktemp("original"), "qwen2")


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def quantized(folder):
    _convert.write_nvfp4(Checkpoint(folder), folder.parent / "nvfp4", lambda _: None)
    return folder.parent / "nvfp4"


def load(folder, *formats, device="cpu"):
    return latens.Model.load(folder, *formats, device=device)


def decoded(stored):
    """The weights of a compressed-tensors checkpoint, and None for the tensors that they replace."""
    changes = {}
    for module in (name.removesuffix("_packed") for name in stored if name.endswith("_packed")):
        scales = e4m3(stored[f"{module}_scale"].view(torch.uint8)).repeat_interleave(16, 1)
        changes[module] = (
            e2m1(stored[f"{module}_packed"]) * scales / stored[f"{module}_global_scale"]
        ).float()
        changes |= dict.fromkeys(f"{module}_{part}" for part in ("packed", "scale", "global_scale"))
    return changes


def test_a_written_checkpoint_is_what_loading_in_nvfp4_gives(folder, device, monkeypatch):
    monkeypatch.setattr(_convert, "_SHARD_BYTES", 100_000)
    written = quantized(folder)
    assert len(list(written.glob("model-*.safetensors"))) > 1
    stored = checkpoints.tensors(written)
    scales = [stored[f"model.layers.0.self_attn.{part}_proj.weight_global_scale"] for part in "qkv"]
    assert scales[0] == scales[1] == scales[2]
    assert repr(load(written)) == "Model(weights='nvfp4', cache='bf16', device='cpu')"
    expected = logits(load(folder, "nvfp4", device=device), IDS)
    assert distance(logits(load(written, device=device), IDS), expected) < 5e-3


@pytest.mark.parametrize("name", ["qwen2", "smollm2"])
def test_transformers_loads_a_written_checkpoint(tmp_path, name):
    pytest.importorskip("compressed_tensors")
    folder = checkpoints.write(tmp_path / "model", name)
    written = quantized(folder)
    theirs = their_logits(written, IDS, torch.bfloat16)
    assert distance(logits(load(written), IDS), theirs) < 3e-2 < distance(logits(load(folder), IDS), theirs)


def test_both_dialects_with_global_scales_that_differ(folder, device):
    written = quantized(folder)
    stored = checkpoints.tensors(written)
    for name in stored:  # powers of two, whose inverses are exact
        if name.endswith("global_scale"):
            stored[name] = torch.tensor([2048.0 if ".up_" in name or ".k_" in name else 8192.0])
    change_tensors(written, stored | {f"{UP}.input_global_scale": torch.ones(1)})
    first = logits(load(written, device=device), IDS)
    change_tensors(folder, {name: t for name, t in decoded(stored).items() if t is not None})
    expected = their_logits(folder, IDS)
    assert distance(first, expected) < 2e-2
    assert distance(logits(load(written, "bf16", device=device), IDS), expected) < 2e-2

    renamed = {f"{UP}.input_scale": torch.tensor(1.0), f"{UP}.input_global_scale": None}
    for name, tensor in stored.items():
        if name.endswith("_packed"):
            renamed |= {name: None, name.removesuffix("_packed"): tensor}
        if name.endswith("_global_scale"):
            renamed |= {name: None, name.replace("global_scale", "scale_2"): 1 / tensor[0]}
    change_tensors(written, renamed)
    change_json(written / "config.json", quantization_config={"quant_method": "modelopt"})
    assert torch.equal(logits(load(written, device=device), IDS), first)


def test_a_projection_that_was_left_in_16_bits(folder, device):
    written = quantized(folder)
    changes = decoded(checkpoints.tensors(written))
    change_tensors(folder, {name: t for name, t in changes.items() if t is not None})
    change_tensors(
        written, {name: t for name, t in changes.items() if UP in name or "0.self_attn.o_" in name}
    )
    assert distance(logits(load(written, device=device), IDS), their_logits(folder, IDS)) < 1.5e-2


def test_tied_embeddings_with_and_without_a_head(tmp_path):
    folder = checkpoints.write(tmp_path, "smollm2")
    stored = checkpoints.tensors(folder)
    assert "lm_head.weight" not in stored
    without = load(folder)
    change_json(folder / "config.json", tie_word_embeddings=False)
    with pytest.raises(ValueError, match=r"lm_head\.weight is missing from .*model\.safetensors"):
        load(folder)
    change_json(folder / "config.json", tie_word_embeddings=True)
    change_tensors(folder, {"lm_head.weight": stored["model.embed_tokens.weight"]})
    assert torch.equal(logits(load(folder), IDS), logits(without, IDS))
    assert load(folder)._network.nbytes == without._network.nbytes
    change_tensors(folder, {"model.embed_tokens.weight": None})
    assert distance(logits(load(folder), IDS), their_logits(folder, IDS)) < 1e-2
    assert load(folder)._network.nbytes == without._network.nbytes


@pytest.mark.parametrize("stale_shard", [min, max])
def test_the_index_says_which_copy_of_a_tensor_counts(tmp_path, stale_shard):
    folder = checkpoints.write(tmp_path, shard_bytes=200_000)
    expected = their_logits(folder, IDS)
    files = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    shard = stale_shard(files.values())
    stale = {name: t * 0 for name, t in checkpoints.tensors(folder).items() if files[name] != shard}
    save_file({name: t.clone() for name, t in load_file(folder / shard).items()} | stale, folder / shard)
    assert distance(logits(load(folder, "fp32"), IDS), expected) < 1e-4


@pytest.mark.parametrize("damage", ["truncated", "missing", "empty"])
def test_a_broken_shard_is_named_with_a_tensor(tmp_path, damage):
    folder = checkpoints.write(tmp_path, shard_bytes=200_000)
    assert distance(logits(load(folder), IDS), their_logits(folder, IDS)) < 1e-2
    files = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    shard = folder / files[f"{UP}.weight"]
    shard.write_bytes(shard.read_bytes()[: -100 if damage == "truncated" else 0])
    if damage == "missing":
        shard.unlink()
    with pytest.raises(ValueError, match=shard.name) as refusal:
        load(folder)
    assert any(name in str(refusal.value) for name, file in files.items() if file == shard.name)


@pytest.mark.parametrize(
    ("name", "tensor", "cause"),
    [
        (f"{UP}.weight", torch.zeros(128, 160), r"shape \[160, 128\], got \[128, 160\]"),
        (f"{UP}.weight", torch.zeros(160, 128, dtype=torch.float8_e4m3fn), "got F8_E4M3"),
        (f"{UP}.weight", torch.zeros(160, 128).index_fill(1, torch.tensor(77), torch.nan), "NaN"),
        (f"{UP}.weight", None, "missing"),
        ("model.norm.weight", torch.full((128,), -torch.inf), "infinity"),
        (f"{UP}.pre_quant_scale", torch.ones(128), "no place"),
        (f"{UP}.weight_scale", torch.full((160, 8), torch.nan).to(torch.float8_e4m3fn), "NaN"),
        (f"{UP}.weight_scale", torch.zeros(160, 4, dtype=torch.float8_e4m3fn), "shape"),
        (f"{UP}.weight_global_scale", torch.zeros(1), "positive"),
        (f"{UP}.weight_global_scale", torch.full((1,), torch.inf), "positive"),
    ],
)
def test_a_bad_tensor_is_named_with_its_file(folder, name, tensor, cause):
    folder = quantized(folder) if "weight_" in name else folder
    change_tensors(folder, {name: tensor})
    with pytest.raises(ValueError, match=cause) as refusal:
        load(folder)
    assert name in str(refusal.value)
    assert "model.safetensors" in str(refusal.value)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "gpt2"}, "architecture.*'gpt2'"),
        ({"model_type": ["llama"]}, "architecture"),
        ({"rope_parameters": {"rope_type": "spiral"}}, "rope_type.*'spiral'"),
        ({"rope_scaling": {"type": "linear", "factor": 0}}, "factor"),
        ({"rope_scaling": {"type": "llama3", "factor": 2}}, "_freq_factor"),
        ({"rope_parameters": None, "rope_theta": None}, "rope_theta"),
        ({"is_causal": False}, "is_causal"),
        ({"rope_scaling": 2}, "rope_scaling"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"hidden_size": "128"}, "hidden_size"),
        ({"hidden_size": 2**16 + 1}, "hidden_size.* to 65536"),
        ({"num_attention_heads": 2**16}, "num_attention_heads.* to 65535"),
        ({"num_hidden_layers": 1025}, "num_hidden_layers.* to 1024"),
        ({"head_dim": 4098}, "head_dim.* to 4096"),
        ({"head_dim": 63}, "head_dim.*63"),
        ({"vocab_size": 2**24 + 1}, "vocab_size.* to 16777216"),
        ({"intermediate_size": 2**24 + 1}, "intermediate_size.* to 16777216"),
        ({"max_position_embeddings": 2**24 + 1}, "max_position_embeddings.* to 16777216"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"layer_types": ["full_attention"]}, "layer_types"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quant_method.*'gptq'"),
        ({"eos_token_id": "</s>"}, "eos_token_id"),
    ],
)
def test_a_config_that_cannot_run_is_refused_by_its_key(folder, changes, cause):
    change_json(folder / "config.json", **changes)
    with pytest.raises(ValueError, match=rf"config\.json: .*{cause}"):
        load(folder)


def test_heads_that_no_kernel_takes_are_refused_before_a_weight_is_read(folder, device, monkeypatch):
    change_json(folder / "config.json", head_dim=24)
    monkeypatch.setattr(Checkpoint, "tensor", lambda *_: pytest.fail("a weight was read"))
    with pytest.raises(ValueError, match=r"head_dim 24 cannot run.* of 16"):
        load(folder, None, "nvfp4", device=device)


def test_json_and_templates_as_windows_saves_them(folder):
    (folder / "chat_template.jinja").write_text("{% if true %}\n{{ messages[0].content }}\n!{% endif %}\n")
    expected = load(folder).generate("a").prompt_ids
    assert len(expected) == 3
    for file in [*folder.glob("*.json"), folder / "chat_template.jinja"]:
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    assert load(folder).generate("a").prompt_ids == expected


def test_it_stops_at_the_generation_config_s_eos(folder, device):
    head = torch.zeros(checkpoints.VOCABULARY, 128)
    head[9] = 1
    embedding = torch.full_like(head, 100)
    change_tensors(folder, {"lm_head.weight": head, "model.embed_tokens.weight": embedding})
    change_json(folder / "config.json", eos_token_id=1)
    assert len(list(load(folder, device=device).generate("a", 5, 0))) == 5
    change_json(folder / "generation_config.json", eos_token_id=[1, 9])
    run = load(folder, device=device).generate("a", 5, 0)
    assert (list(run), run.token_ids) == ([], [9])


@pytest.mark.parametrize("prompt", ["", "{{ 6 * 7 }} {% raw %}", "<|end|>[bot]<s>", "naïve\r\n😀"])
def test_a_prompt_stays_text_after_one_bos(folder, prompt):
    ids = load(folder).generate(prompt).prompt_ids
    assert (ids[0], ids.count(BOS), ids.count(END)) == (BOS, 1, 1)
    assert Tokenizer.from_file(str(folder / "tokenizer.json")).decode(ids) == f"[user]{prompt}[bot]"


def test_a_raw_prompt_has_one_bos_and_may_name_special_tokens(folder):
    model = load(folder)
    ids = model.generate("a<|end|>", raw=True).prompt_ids
    assert (len(ids), ids[0], ids[2]) == (3, BOS, END)
    assert model.generate("<s>a<|end|>", raw=True).prompt_ids == ids
    change_json(folder / "tokenizer_config.json", "chat_template")
    assert load(folder).generate("a<|end|>").prompt_ids == ids


@pytest.mark.parametrize(
    "template", ["{{ ''.__class__.__mro__ }}", "{{ raise_exception('no') }}", "{% if %}"]
)
def test_a_template_that_fails_or_leaves_its_sandbox_is_an_error(folder, template):
    change_json(folder / "tokenizer_config.json", chat_template=[{"name": "default", "template": template}])
    with pytest.raises(ValueError, match="chat template"):
        load(folder).generate("a")
    assert load(folder).generate("a", raw=True).prompt_ids


def test_text_comes_in_whole_characters(folder):
    text = Text(folder)
    assert list(text.pieces(text.plain("é😀a"), [])) == ["é", "😀", "a"]
    assert list(text.pieces(text.plain("a😀")[:-1], [])) == ["a", "\ufffd"]
    assert list(text.pieces([*text.plain("a"), END, 266, *text.plain("b")], text.plain("x😀😀")[-7:])) == [
        "a",
        "b",
    ]


def test_sentencepiece_s_spaces_survive_streaming(folder):
    tokenizer = Tokenizer(models.WordLevel({"<s>": 0, "▁a": 1, "▁b": 2, "▁": 3}, "<s>"))
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer.save(str(folder / "tokenizer.json"))
    change_json(folder / "config.json", model_type="llama")  # Qwen2's tokenizer is always byte-level
    assert "".join(Text(folder).pieces([1, 0, 3, 2], [])) == "a  b"
    assert "".join(Text(folder).pieces([2, 1], [1])) == " b a"


def test_generation_ends_with_the_context(folder, device):
    change_json(folder / "config.json", max_position_embeddings=64)
    model = load(folder, device=device)
    run = model.generate("a" * 60, 10**12, raw=True)
    list(run)
    assert len(run.prompt_ids + run.token_ids) == 64
    assert list(model.generate("a", 0)) == []
    with pytest.raises(ValueError, match="context of 64, got 64"):
        model.generate("a" * 63, raw=True)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("prompt", [1.0], TypeError),
        ("prompt", [[1]], TypeError),
        ("prompt", [{"content": "a"}], TypeError),
        ("prompt", [], ValueError),
        ("prompt", [1, -1], ValueError),
        ("prompt", [checkpoints.SPOKEN], ValueError),
        ("prompt", "\udcff", ValueError),
        ("max_tokens", -1, ValueError),
        ("max_tokens", 1.5, TypeError),
        ("temperature", float("nan"), ValueError),
        ("temperature", "0", TypeError),
        ("top_k", -1, ValueError),
        ("top_p", 0, ValueError),
        ("seed", 2**64, ValueError),
    ],
)
def test_bad_arguments_are_refused_at_the_call(original, name, value, error):
    with pytest.raises(error, match=name):
        load(original).generate(**{"prompt": "a", name: value})


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_parameters": YARN, "original_max_position_embeddings": 16},
        {"rope_parameters": YARN | {"truncate": False, "mscale": 2.0, "mscale_all_dim": 0.5}},
        {"rope_scaling": {"type": "dynamic", "factor": 2.0}},
        {
            "model_type": "mistral",
            "layer_types": ["full_attention", "sliding_attention"],
            "sliding_window": 8,
        },
        {"sliding_window": 8},
    ],
    ids=str,
)
def test_a_config_means_what_it_does_to_transformers(tmp_path, changes):
    folder = checkpoints.write(tmp_path, "llama2")
    change_json(folder / "config.json", **changes)
    expected = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float64)
    expected = expected(torch.tensor([IDS]), use_cache=False).logits[0].detach()
    assert distance(logits(load(folder, "fp32"), IDS), expected) < 1e-4


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    """Serves `folder` under any id, and gives the folder that downloads arrive in."""
    cache = tmp_path / "cache"
    cache.mkdir()

    def download(_, allow_patterns):
        for file in (file for pattern in allow_patterns for file in folder.glob(pattern)):
            shutil.copy(file, cache)
        return cache

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return cache


def scheme(**weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quantization_config": {"quant_method": "compressed-tensors", "config_groups": groups}}


@pytest.mark.parametrize(
    ("file", "changes", "cause"),
    [
        (
            "config",
            {"model_type": "deepseek_v3", "kv_lora_rank": 512},
            "MLA .*--attention-backend LATENS_MLA",
        ),
        ("config", {"model_type": "qwen3_moe", "num_experts": 8}, 'LATENS, .*attn_implementation="latens"'),
        ("config", {"model_type": "llama4", "text_config": {"num_local_experts": 16}}, "mixture-of-experts"),
        ("config", {"quantization_config": {"quant_method": "awq"}}, "'awq'"),
        ("config", scheme(type="int", num_bits=4, group_size=128), "int4 in groups of 128"),
        ("config", scheme(type="float", num_bits=4, group_size=32), "float4 in groups of 32"),
        ("config", scheme(type="float", num_bits=8, strategy="block"), "block of FP8"),
        ("config", {"head_dim": 24}, "head_dim 24"),
        ("config", {"hidden_size": 2**16, "head_dim": 64, "vocab_size": 2**24}, "GB is free"),
        ("hf_quant_config", {"quantization": {"quant_algo": "W4A8_AWQ"}}, "hf_quant_config.*'W4A8_AWQ'"),
        ("tokenizer", {"model": None}, "cannot read the tokenizer"),
    ],
)
def test_what_cannot_run_is_refused_in_a_line_before_its_weights_come(folder, hub, file, changes, cause):
    path = folder / f"{file}.json"
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))
    with pytest.raises((ValueError, MemoryError), match=cause) as refusal:
        load("someone/model", None, "nvfp4")
    assert "\n" not in str(refusal.value)
    assert (hub / "config.json").exists()
    assert not (hub / "model.safetensors").exists()


def test_a_hub_model_loads(folder, hub):
    assert torch.equal(logits(load("someone/model"), IDS), logits(load(folder), IDS))


def test_a_mistyped_folder_says_so_briefly(folder, monkeypatch):
    def absent(*_, **__):
        response = httpx.Response(401, request=httpx.Request("GET", "unsent"))
        raise huggingface_hub.errors.RepositoryNotFoundError("A page\nof advice. " * 20, response=response)

    monkeypatch.chdir(folder.parent)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", absent)
    with pytest.raises(OSError, match=r"^there is no folder 'modle'.{,60}; did you mean 'model'\?$"):
        load("modle")


@pytest.mark.parametrize(
    ("line", "group", "names"),
    [
        ("0::/", "", "memory.max memory.current inactive_file"),
        ("0::/pod/job", "pod", "memory.max memory.current active_file"),
        ("4:memory:/docker/id", "memory", "memory.limit_in_bytes memory.usage_in_bytes total_inactive_file"),
    ],
)
def test_a_container_s_memory_limit_counts(folder, tmp_path, monkeypatch, line, group, names):
    limit, used, cached = names.split()
    group = tmp_path / "sys/fs/cgroup" / group
    for file, text in {
        tmp_path / "proc/meminfo": "MemAvailable: 999999999 kB",
        tmp_path / "proc/self/cgroup": line,
        group / "job" / limit: "max",
        group / limit: "9000000",
        group / used: "8900000",
    }.items():
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"{text}\n")
    monkeypatch.setattr(_memory, "_ROOT", tmp_path)
    with pytest.raises(MemoryError, match="the weights in bf16 would take"):
        load(folder)
    (group / "memory.stat").write_text(f"anon 900000\n{cached} 8000000\n")
    assert "bf16" in repr(load(folder))


def test_transformers_takes_the_same_window_and_rope_from_an_old_config(tmp_path):
    folder = checkpoints.write(tmp_path, "qwen2")
    change_json(folder / "config.json", "rope_parameters", "layer_types", "head_dim", rope_theta=500)
    assert transformers.AutoConfig.from_pretrained(folder).rope_parameters["rope_theta"] == 500
    assert distance(logits(load(folder, "fp32"), IDS), their_logits(folder, IDS)) < 1e-4
