"""Small checkpoints with seeded weights, written by transformers, and ways to change them."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

import latens
from latens._decoder.quality import logits_of

SPECIAL = ["<unk>", "</s>", "<s>", "<|end|>"]
BOS, END = 2, 3
SPOKEN = 260  # the tokenizer's size
VOCABULARY = 267  # with some that it lacks
TEMPLATE = "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}<|end|>{% endfor %}[bot]"
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
_SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 1024,
    "bos_token_id": BOS,
    "eos_token_id": None,
}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 256}
ARCHITECTURES = {
    "llama2": ("llama", {"num_key_value_heads": 2, "rms_norm_eps": 1e-2}),
    "llama3": (
        "llama",
        {"max_position_embeddings": 131072, "rope_parameters": LLAMA3_ROPE | {"rope_theta": 5e5}},
    ),
    "smollm2": ("llama", {"hidden_size": 192, "num_attention_heads": 3, "tie_word_embeddings": True}),
    "mistral": ("mistral", {"sliding_window": 24, "head_dim": 128}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 128, "num_attention_heads": 4, "num_key_value_heads": 2}),
    "yarn": ("qwen2", {"rope_parameters": _YARN}),
    "biases": (
        "llama",
        {
            "head_dim": 48,
            "attention_bias": True,
            "mlp_bias": True,
            "rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0},
        },
    ),
}


def write(folder, architecture="llama2", dtype=torch.bfloat16, shard_bytes=10**9, **changes):
    """No weight keeps a neutral value, so one that is passed over shows."""
    kind, options = ARCHITECTURES[architecture]
    config = transformers.AutoConfig.for_model(kind, **json.loads(json.dumps(_SMALL | options | changes)))
    model = transformers.AutoModelForCausalLM.from_config(config)
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        values = torch.randn(parameter.shape, generator=generator)
        parameter.data = (
            values / values.shape[1] ** 0.5 if values.ndim == 2 else ("norm" in name) + values / 4
        )
    transformers.logging.disable_progress_bar()
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_bytes)

    write_tokenizer(folder)
    return folder


def write_tokenizer(folder, size=SPOKEN):
    letters = sorted(pre_tokenizers.ByteLevel.alphabet()) + [f"w{i}" for i in range(SPOKEN, size)]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(SPECIAL + letters)}, []))
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": {"__type": "AddedToken", "content": "<s>"}, "chat_template": TEMPLATE}
    settings |= dict.fromkeys(["eos_token", "pad_token", "unk_token"])  # or Qwen2's class adds its own
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def change_json(file, *dropped, **changes):
    fields = json.loads(file.read_text()) | changes
    file.write_text(json.dumps({key: value for key, value in fields.items() if key not in dropped}))


def tensors(folder):
    return {name: t.clone() for file in folder.glob("*.safetensors") for name, t in load_file(file).items()}


def change_tensors(folder, changes):
    """None drops a tensor."""
    kept = {name: tensor for name, tensor in (tensors(folder) | changes).items() if tensor is not None}
    save_file(kept, folder / "model.safetensors", {"format": "pt"})


def some_ids(count):
    return torch.randint(VOCABULARY, (count,), generator=torch.Generator().manual_seed(1)).tolist()


def logits(model, ids):
    return torch.cat(list(logits_of(model._network, ids))).cpu().double()


def their_logits(folder, ids, dtype=torch.float64):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0].double()


def distance(got, expected):
    return float((got - expected).norm() / expected.norm())


def assert_greedy_tokens_are_the_best(folder, device):
    run = latens.Model.load(folder, device=device).generate("A prompt.", 70, 0)
    list(run)
    assert len(run.token_ids) == 70
    expected = their_logits(folder, run.prompt_ids + run.token_ids[:-1])[-70:, :SPOKEN]
    assert (expected.amax(1) - expected[range(70), run.token_ids]).max() < 0.05 * expected.std()
