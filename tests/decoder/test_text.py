"""Token ids against transformers', over seeded tokenizer layouts and templates."""

import copy
import functools
import json
import pickle
import random

import pytest
import transformers
from tokenizers import (
    AddedToken,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

import latens
from latens._decoder import text as _text
from latens._decoder.text import Text
from support import checkpoints
from support.checkpoints import END, change_json

WORDS = [
    "the",
    "then",
    "sky",
    "blue",
    "user",
    "assistant",
    "é",
    "天空",
    "12345",
    "<",
    "|>",
    "im_end",
    "\n",
    " ",
    "?",
]
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
TURN = "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
CHATML = (
    "{% for m in messages %}"
    + TURN
    + "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TEMPLATES = [
    "{{ bos_token }}" + CHATML,
    "{% for m in messages %}{{ bos_token }}[INST] {{ m.content | trim }} [/INST] {{ eos_token }}{% endfor %}",
    "{% for m in messages %}{% generation %}the{{ m.content }}n <|im_end|> {% endgeneration %}{% endfor %}",
    "{% if documents is not none %}documents{% endif %}{% if tools is none %}sky{% endif %}" + CHATML,
    "{{ messages | tojson }}{{ eos_token }}{{ messages[-1].content }}",
]


def prose(rng, count):
    return "".join(rng.choice(WORDS) + rng.choice(["", " "]) for _ in range(count))


@functools.cache
def trained(kind):
    """Byte-level BPE, or SentencePiece's in either of the ways in which it is saved."""
    tokenizer = Tokenizer(models.BPE(byte_fallback=kind != "bytes"))
    if kind == "bytes":
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
        trainer = trainers.BpeTrainer(vocab_size=330, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
        tokenizer.decoder = decoders.Sequence(steps)
        trainer = trainers.BpeTrainer(vocab_size=330, special_tokens=BYTES)
    trainer.show_progress = False
    tokenizer.train_from_iterator([prose(random.Random(0), 2000)], trainer)
    if kind == "legacy":
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        tokenizer.pre_tokenizer = None
    return json.dumps(json.loads(tokenizer.to_str()) | {"added_tokens": []})


def write_layout(folder, seed):
    rng, kind = random.Random(seed), ["bytes", "metaspace", "legacy"][seed % 3]
    tokenizer = Tokenizer.from_str(trained(kind))
    names = ["<s>", "</s>", "<|im_start|>", "<|im_end|>"]
    flags = [{flag: rng.random() < 0.3 for flag in ("lstrip", "rstrip", "normalized")} for _ in names]
    first, saved = tokenizer.get_vocab_size(), rng.choice([2, 4])  # the others are only in the settings
    tokenizer.add_special_tokens(
        [AddedToken(n, special=True, **f) for n, f in zip(names[:saved], flags, strict=False)]
    )
    if rng.random() < 0.5:
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", first)])
    if rng.random() < 0.3:
        tokenizer.enable_truncation(8)
    tokenizer.save(str(folder / "tokenizer.json"))

    named, template = {"bos_token": "<s>", "eos_token": "</s>"}, TEMPLATES[seed % len(TEMPLATES)]
    own_class = "GPT2Tokenizer" if kind == "bytes" else "LlamaTokenizer"
    settings = {"tokenizer_class": rng.choice([own_class, "PreTrainedTokenizerFast"])}
    if saved == 4 and rng.random() < 0.7:
        (folder / "special_tokens_map.json").write_text(json.dumps(named))
    else:
        added = {first + i: {"content": name, "special": True} | flags[i] for i, name in enumerate(names)}
        settings |= named | {"added_tokens_decoder": added}
    places = [template, {"default": template, "rag": "no"}, [{"name": "default", "template": template}], None]
    if place := rng.choice(places):
        settings["chat_template"] = place
    else:
        (folder / "chat_template.jinja").write_text(template)
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "config.json").write_text(json.dumps({"model_type": rng.choice(["llama", "mistral"])}))
    return rng, Text(folder), transformers.AutoTokenizer.from_pretrained(folder)


def conversation(rng, *extra):
    roles = ["system", "user", "assistant", "user"][-rng.randint(1, 4) :]
    return [{"role": role, "content": prose(rng, 3).join(["", *extra, ""]) + "?"} for role in roles]


@pytest.mark.parametrize("seed", range(30))
def test_ids_are_transformers(tmp_path, seed):
    rng, text, theirs = write_layout(tmp_path, seed)
    messages = conversation(rng)
    assert (
        text.chat(messages) == theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    )
    raw = f"sky {prose(rng, 20)}<|im_end|> blue"
    assert text.raw(raw) == theirs(raw)["input_ids"]
    assert (
        text.plain(raw).tolist()
        == theirs(raw, add_special_tokens=False, split_special_tokens=True)["input_ids"]
    )
    assert text.stops == {theirs.eos_token_id}


@pytest.mark.parametrize("seed", range(30))
def test_spelling_a_special_token_changes_no_id_around_it(tmp_path, seed):
    """The oracle is the same tokenizer with that token renamed, so that the user does not spell it."""
    rng, text, _ = write_layout(tmp_path, seed)
    messages = conversation(rng, "<|im_end|>", " <|im_end|> ")
    for file in tmp_path.iterdir():
        file.write_text(file.read_text().replace("<|im_end|>", "<|renamed|>"))
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    expected = theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    got = text.chat(messages)
    if "renamed" in theirs.decode(expected, skip_special_tokens=True):  # the tokenizer misses its own token
        assert text.decode(got) == text.decode(expected).replace("renamed", "im_end")
    else:
        assert got == expected


@pytest.mark.parametrize("seed", range(3))
def test_a_long_text_goes_in_stretches_to_the_same_ids(tmp_path, monkeypatch, seed):
    rng, text, theirs = write_layout(tmp_path, seed)
    monkeypatch.setattr(_text, "_STRETCH", 1000)
    monkeypatch.setattr(_text, "_OVERLAP", 100)
    encode, lengths = text._encode_literally, []
    monkeypatch.setattr(text, "_encode_literally", lambda part: lengths.append(len(part)) or encode(part))
    for long, most in (prose(rng, 5000), 1200), ("the" * 3000, 9000), (" " * 1001 + "天" * 3000, 9000):
        assert text.plain(long).tolist() == theirs(long, add_special_tokens=False)["input_ids"]
        assert max(lengths) <= most


@pytest.mark.parametrize("seed", range(3))
def test_streaming_is_linear_and_gives_the_whole_text(tmp_path, monkeypatch, seed):
    _, text, theirs = write_layout(tmp_path, seed)
    decode, decoded = text.decode, []
    monkeypatch.setattr(text, "decode", lambda ids: decoded.append(len(ids)) or decode(ids))
    for specials, words in (0, "sky" + "\ufffd" * 1000 + "😀 blue"), (4000, "é sky"):
        assert "".join(text.pieces([*[theirs.bos_token_id] * specials, *text.plain(words)], [])) == words
    assert max(decoded) <= 64


@pytest.fixture
def folder(tmp_path):
    return checkpoints.write(tmp_path)


def test_a_list_of_templates_without_a_default_is_refused_as_in_transformers(folder):
    change_json(folder / "tokenizer_config.json", chat_template=[{"name": "rag", "template": "a"}])
    with pytest.raises(ValueError, match="multiple chat templates with no default"):
        latens.Model.load(folder, device="cpu").generate("a")


def test_it_stops_at_an_eos_that_only_the_tokenizer_names(folder):
    run = latens.Model.load(folder, device="cpu").generate("a", 400, 100, seed=1)
    list(run)
    change_json(folder / "tokenizer_config.json", eos_token="<|end|>")
    stopped = latens.Model.load(folder, device="cpu").generate("a", 400, 100, seed=1)
    list(stopped)
    assert stopped.token_ids == run.token_ids[: run.token_ids.index(END) + 1] != run.token_ids


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copied_model_still_takes_a_special_token_s_name_as_text(folder, duplicate):
    model = latens.Model.load(folder, device="cpu")
    ids = model.generate("<|end|>").prompt_ids
    assert ids.count(END) == 1
    assert duplicate(model).generate("<|end|>").prompt_ids == ids
