"""The decoder's logits against transformers', and its sampler against the probabilities."""

import functools

import pytest
import torch
import transformers

import latens
from latens._decoder.quality import logits_of
from latens.bench import generate
from support import checkpoints
from support.checkpoints import ARCHITECTURES, SPOKEN, VOCABULARY, distance, logits, some_ids, their_logits


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return functools.cache(lambda name, **how: checkpoints.write(tmp_path_factory.mktemp(name), name, **how))


def in_steps(model, ids, steps):
    decoder = model._network.decoder(len(ids))
    out = torch.full((len(ids), VOCABULARY), torch.nan, device=model._network.device)
    for part, rows in zip(torch.tensor(ids).split(steps), out.split(steps), strict=True):
        decoder.feed(part.tolist(), rows)
    return out.cpu().double()


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_logits_are_transformers_to_rounding(folder_of, name, device):
    dtype = torch.float16 if name == "llama2" else torch.bfloat16
    folder, ids = folder_of(name, dtype=dtype), some_ids(600)
    exact = their_logits(folder, ids)
    rounding = distance(their_logits(folder, ids, dtype), exact)
    steps = [1, 530, 1, 1, 3, 64]  # one of them has more than a chunk
    assert distance(in_steps(latens.Model.load(folder, device=device), ids, steps), exact) < rounding
    if device == "cpu":
        assert distance(in_steps(latens.Model.load(folder, "fp32", device=device), ids, steps), exact) < 1e-4


def test_every_instruction_set(folder_of, backend):
    folder, ids = folder_of("qwen3"), some_ids(70)
    model = latens.Model.load(folder, device=backend.device)
    assert distance(logits(model, ids), their_logits(folder, ids)) < 1e-2


@pytest.mark.parametrize("name", ["llama3", "qwen2", "qwen3"])
def test_greedy_tokens_are_the_best_by_transformers(folder_of, name, device):
    checkpoints.assert_greedy_tokens_are_the_best(folder_of(name), device)


@pytest.mark.parametrize("format", ["fp8", "nvfp4", "mxfp4"])
def test_quantized_weights_act_as_the_values_that_they_hold(folder_of, tmp_path, format, device):
    stored, held = checkpoints.tensors(folder_of("qwen2")), {}
    for first in (name for name in stored if name.endswith("proj.weight")):
        group = next((g for g in (["q_", "k_", "v_"], ["gate_", "up_"]) if f".{g[0]}" in first), None)
        if group or ".o_" in first or ".down_" in first:
            names = [first.replace(f".{group[0]}", f".{part}") for part in group] if group else [first]
            values = latens.quantize(torch.cat([stored[name] for name in names]), format).dequantize()
            parts = values.split([len(stored[name]) for name in names])
            held |= {name: part.clone() for name, part in zip(names, parts, strict=True)}
    checkpoints.change_tensors(checkpoints.write(tmp_path, "qwen2"), held)
    ids = some_ids(80)
    got = in_steps(latens.Model.load(folder_of("qwen2"), format, device=device), ids, [77, 1, 1, 1])
    assert (
        distance(got, their_logits(tmp_path, ids))
        < 1.5e-2
        < distance(got, their_logits(folder_of("qwen2"), ids))
    )


@pytest.mark.parametrize("format", ["fp8", "nvfp4"])
def test_a_quantized_cache_holds_what_append_would_write(folder_of, format, device):
    network = latens.Model.load(folder_of("qwen3"), device=device)._network
    plain, quantized, appended = (
        tuple(latens.KVCache(2, 64, 2, 128, format=f, device=device) for _ in network.layers)
        for f in ("bf16", format, format)
    )
    for caches in (plain, quantized):
        latens._core.Decoder(network, caches, "search", 32).feed(some_ids(70), None)
    slots = torch.arange(70, device=device)
    appended[0].append(*plain[0].read(slots), slots)  # later layers differ, as their inputs do
    assert all(map(torch.equal, quantized[0].read(slots), appended[0].read(slots)))
    ids = some_ids(70)
    error = distance(
        logits(latens.Model.load(folder_of("qwen3"), cache=format, device=device), ids),
        their_logits(folder_of("qwen3"), ids),
    )
    assert 1e-2 < error < {"fp8": 0.1, "nvfp4": 0.3}[format]


def assert_alone_as_in_company(folder, device, name, weights, cache, sizes, positions):
    """On Hopper a lone token's layers are one kernel, up to position 8,192."""
    checkpoints.write(folder, name, **{"hidden_size": 256, "intermediate_size": 768} | sizes)
    network = latens.Model.load(folder, weights, cache=cache, device=device)._network
    config, ids = network.config, some_ids(8194)

    def run(known, steps):
        shape = -(-(known + 4) // 64), 64, config.kv_heads, config.head_dim
        caches = tuple(latens.KVCache(*shape, format=cache, device=device) for _ in network.layers)
        decoder = latens._core.Decoder(network, caches, "search", 512)
        assert (decoder.kernels == ["sm90_megakernel"]) == (latens._core.gpus()[0][2] == "sm90")
        decoder.feed(ids[:known], None)
        out = torch.full((4, VOCABULARY), torch.nan, device=device)
        for part, rows in zip(
            torch.tensor(ids[known : known + 4]).split(steps), out.split(steps), strict=True
        ):
            decoder.feed(part.tolist(), rows)
        return out, torch.cat(caches[0].read(torch.arange(known, known + 4, device=device))).float()

    # A last bit may move a value to the next code.
    tolerance = {"fp16": 3e-3, "bf16": 2e-2, "fp8": 5e-2, "nvfp4": 0.12}[cache]
    for known in positions:
        for alone, together in zip(run(known, 1), run(known, 4), strict=True):
            assert distance(alone, together) < tolerance


@pytest.mark.parametrize(
    ("name", "weights", "cache", "sizes"),
    [
        (
            "llama2",
            "nvfp4",
            "bf16",
            {"hidden_size": 2304, "num_attention_heads": 36, "intermediate_size": 4352},
        ),
        ("llama3", "fp16", "fp16", {"head_dim": 256}),
        ("qwen2", "mxfp4", "fp8", {"hidden_size": 512, "intermediate_size": 1536}),
        ("qwen3", "nvfp4", "nvfp4", {}),
        ("llama3", "nvfp4", "bf16", {"hidden_size": 576, "intermediate_size": 2368, "head_dim": 64}),
        ("biases", "fp8", "fp8", {"num_attention_heads": 8}),
        ("mistral", "bf16", "fp8", {}),
    ],
)
def test_a_lone_token_gives_what_it_would_in_company(tmp_path, gpu, name, weights, cache, sizes):
    assert_alone_as_in_company(tmp_path, gpu, name, weights, cache, sizes, [0, 62, 300, 8190])


@pytest.mark.parametrize(("width", "mlp_width"), [(128, 256), (576, 1536)])
def test_a_small_models_lone_token(tmp_path, gpu_backend, width, mlp_width):
    """It is short enough for the emulator."""
    if gpu_backend.name != "sm90":
        pytest.skip("only sm90 has the megakernel")
    sizes = {"hidden_size": width, "intermediate_size": mlp_width, "head_dim": 64}
    assert_alone_as_in_company(tmp_path, gpu_backend.device, "llama3", "nvfp4", "bf16", sizes, [5])


def test_generation_goes_on_past_position_8192(tmp_path, gpu):
    folder, ids = checkpoints.write(tmp_path, "llama3", intermediate_size=192), some_ids(8186)
    network = latens.Model.load(folder, device=gpu)._network
    decoder = network.decoder(8200)
    decoder.feed(ids, None)
    decoder.start(12, 0, 0, 1, 0)
    tokens = [decoder.next() for _ in range(12)]
    expected = torch.cat(list(logits_of(network, ids + tokens[:-1])))[-12:]
    assert (expected.amax(1) - expected[range(12), tokens]).max() < 0.05 * expected.std()


def test_sequences_on_two_streams_share_a_busy_gpu(gpu):
    """A kernel whose blocks wait for each other would hang if only some of them started."""
    network = generate.random_network(generate.parse("llama7b-nvfp4-l1"), torch.device(gpu))
    square = torch.ones(4096, 4096, dtype=torch.bfloat16, device=gpu)

    def started():
        with torch.cuda.stream(torch.cuda.Stream()):
            decoder = network.decoder(64)
        decoder.feed(some_ids(20), None)
        decoder.start(40, 1, 0, 1, 7)
        return decoder

    alone, first, second = started(), started(), started()
    for token in [alone.next() for _ in range(40)]:
        square @ square
        assert first.next() == second.next() == token


def test_llama3_s_rope_at_position_9000_in_both_spellings(tmp_path, device):
    folder, ids = (
        checkpoints.write(tmp_path, "llama3", num_hidden_layers=1, num_attention_heads=1, hidden_size=64),
        some_ids(9001),
    )

    def last():
        decoder = latens.Model.load(folder, device=device)._network.decoder(len(ids))
        out = torch.empty(1, VOCABULARY, device=device)
        decoder.feed(ids[:-1], None)
        decoder.feed(ids[-1:], out)
        return out[0].cpu()

    new = last()
    assert distance(new, their_logits(folder, ids, torch.float32)[-1]) < 1e-2
    config = folder / "config.json"
    checkpoints.change_json(config, "rope_parameters", rope_theta=5e5, rope_scaling=checkpoints.LLAMA3_ROPE)
    assert torch.equal(last(), new)
    checkpoints.change_json(config, rope_scaling=None)
    assert distance(last(), new) > 2e-2


def test_a_real_model_s_logits_are_transformers_to_rounding(real_model, device):
    prompt = "Why is the sky blue? {{ 6 * 7 }}"
    chat = [{"role": "user", "content": prompt}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(real_model)
    model = latens.Model.load(real_model, device=device)
    run = model.generate(prompt, 12, 0)
    assert "".join(run) == tokenizer.decode(run.token_ids)
    assert run.prompt_ids == tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    ids = run.prompt_ids + run.token_ids
    exact = their_logits(real_model, ids, torch.float32)
    assert distance(logits(model, ids), exact) < distance(
        their_logits(real_model, ids, torch.bfloat16), exact
    )


def with_logits(folder, values, device):
    """A model whose logits are `values` at every position."""
    checkpoints.write(folder, num_hidden_layers=1, vocab_size=len(values), max_position_embeddings=4096)
    checkpoints.write_tokenizer(folder, len(values))
    zeros = {name: t * 0 for name, t in checkpoints.tensors(folder).items() if "proj" in name}
    head = torch.zeros(len(values), 128)
    head[:, 0] = torch.as_tensor(values)
    ones = {"model.embed_tokens.weight": torch.full_like(head, 1024), "model.norm.weight": torch.ones(128)}
    checkpoints.change_tensors(folder, zeros | ones | {"lm_head.weight": head})
    return latens.Model.load(folder, device=device)


def tokens_of(model, count, *arguments, **options):
    run = model.generate("", count, *arguments, raw=True, **options)
    list(run)
    return run.token_ids


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"),
    [(1, 0, 1), (0.5, 0, 1), (2, 5, 1), (1, 0, 0.8), (1.5, 4, 0.7), (1, 0, 1e-9)],
)
def test_tokens_come_with_transformers_probabilities(tmp_path, device, temperature, top_k, top_p):
    values = torch.full((20_001,), -11.0)  # more than a GPU's block takes at once
    likely = [20_000, 7, 16_385, 0, 1023, 512, 9000]
    values[likely] = torch.tensor([2, 1.5, 1, 0.5, 0, -0.5, -1])
    scores = values[None] / temperature
    scores = transformers.TopKLogitsWarper(top_k or len(values))(None, scores)
    expected = transformers.TopPLogitsWarper(top_p)(None, scores)[0].softmax(0)
    count = 1000
    tokens = tokens_of(
        with_logits(tmp_path, values, device), count, temperature, top_k=top_k, top_p=top_p, seed=5
    )
    assert (expected[tokens] > 0).all()
    seen, p = torch.tensor(tokens).bincount(minlength=len(values))[likely] / count, expected[likely]
    assert ((seen - p).abs() <= 4 * (p * (1 - p) / count).sqrt()).all()


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_row_that_the_tokenizer_lacks_is_never_drawn(tmp_path, device, temperature):
    with_logits(tmp_path, [0.0] * (SPOKEN - 1) + [20] + [40] * 7, device)
    checkpoints.write_tokenizer(tmp_path)
    model = latens.Model.load(tmp_path, device=device)
    assert tokens_of(model, 9, temperature, seed=0) == [SPOKEN - 1] * 9
    assert logits(model, [5])[0].argmax() == SPOKEN  # perplexity counts every row, as transformers does


def test_ctrl_c_is_seen_between_the_steps_of_a_prompt(folder_of, monkeypatch):
    model, fed = latens.Model.load(folder_of("llama2"), device="cpu"), []
    feed = latens._core.Decoder.feed

    def interrupted(decoder, ids, out):
        fed.append(len(ids))
        feed(decoder, ids, out)
        raise KeyboardInterrupt

    whole = model.generate("a" * 900, 4, 0)
    list(whole)
    monkeypatch.setattr(latens._decoder.network, "_CPU_STEP_FLOPS", 1)  # as for a large model
    stepped = model.generate("a" * 900, 4, 0)
    list(stepped)
    assert stepped.token_ids == whole.token_ids
    monkeypatch.setattr(latens._core.Decoder, "feed", interrupted)
    with pytest.raises(KeyboardInterrupt):
        next(model.generate("a" * 900))
    assert fed == [24]


def test_ties_and_extreme_settings(tmp_path, device):
    model = with_logits(tmp_path, [0.0] * 40 + [3, 3, 3] + [1] * 40, device)
    assert tokens_of(model, 3, 0) == [40] * 3
    for temperature, options in [(1e-44, {}), (1, {"top_k": 2}), (1, {"top_p": 0.01})]:
        assert set(tokens_of(model, 60, temperature, seed=0, **options)) == {40, 41, 42}
    assert len(set(tokens_of(model, 400, 1e38, top_k=10**12, seed=2**64 - 1))) > 75


def test_a_seed_fixes_the_tokens_and_sequences_do_not_meet(folder_of, device):
    model = latens.Model.load(folder_of("llama2"), device=device)
    alone = [tokens_of(model, 30, 1, seed=seed) for seed in (1, 2, 1 + 2**32, None, None)]
    assert len(set(map(tuple, alone))) == 5
    runs = [model.generate("", 30, 1, seed=seed, raw=True) for seed in (1, 2)]
    for _ in range(31):
        for run in runs:
            next(run, None)
    assert [run.token_ids for run in runs] == alone[:2]


def test_a_prompt_may_be_messages_or_token_ids(folder_of):
    model = latens.Model.load(folder_of("llama2"))
    first = model.generate("Hi", 9, seed=1)
    text, ids = "".join(first), first.prompt_ids
    for prompt in [{"role": "user", "content": "Hi"}], ids, torch.tensor(ids):
        run = model.generate(prompt, 9, seed=1)
        assert ("".join(run), run.prompt_ids, run.token_ids) == (text, ids, first.token_ids)
    with pytest.raises(ValueError, match="raw"):
        model.generate([{"role": "user", "content": "Hi"}], raw=True)


@pytest.mark.parametrize(
    ("own", "given", "same"),
    [
        ({"do_sample": True, "temperature": 2, "top_k": 9, "top_p": 0.8}, {}, (2, 9, 0.8)),
        ({"do_sample": True, "temperature": 2, "top_p": 0.8}, {"top_p": 1}, (2, 50, 1)),
        ({"temperature": 2}, {}, (0, 0, 1)),
    ],
)
def test_a_checkpoint_s_sampling_settings_count_only_when_asked_for(tmp_path, own, given, same):
    checkpoints.change_json(checkpoints.write(tmp_path) / "generation_config.json", **own)
    model = latens.Model.load(tmp_path)
    expected = tokens_of(model, 40, same[0], top_k=same[1], top_p=same[2], seed=1)
    assert tokens_of(model, 40, seed=1, generation_config=True, **given) == expected
    assert tokens_of(model, 40, seed=1) == tokens_of(model, 40, 0.7, top_k=0, top_p=1, seed=1) != expected
    checkpoints.change_json(tmp_path / "generation_config.json", repetition_penalty=1.05, min_p=0.0)
    with pytest.warns(UserWarning, match=r"repetition_penalty=1\.05$"):
        latens.Model.load(tmp_path).generate("a", generation_config=True)


def test_logits_that_overflow_are_an_error(tmp_path, device):
    checkpoints.write(tmp_path, dtype=torch.float16)
    checkpoints.change_tensors(tmp_path, {"model.norm.weight": torch.full((128,), 6e4, dtype=torch.float16)})
    with pytest.raises(ValueError, match=r"logits must be finite.*bf16"):
        tokens_of(latens.Model.load(tmp_path, device=device), 5)
    assert len(tokens_of(latens.Model.load(tmp_path, "bf16", device=device), 5)) == 5


def test_no_torch_operator_runs_between_tokens(folder_of, device):
    from torch.utils._python_dispatch import TorchDispatchMode

    class Forbid(TorchDispatchMode):
        def __torch_dispatch__(self, function, *_, **__):
            pytest.fail(f"{function} ran")

    run = latens.Model.load(folder_of("llama2"), "nvfp4", device=device).generate("a", 40, seed=0)
    next(run)
    with Forbid():
        list(run)
    assert len(run.token_ids) == 40


def test_the_7b_shape_fills_a_context_of_4096_in_7_gb(gpu):
    device = torch.device(gpu)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    network = generate.random_network(generate.parse("llama7b-nvfp4"), device)
    decoder = network.decoder(4096)
    decoder.feed(some_ids(4088), None)
    decoder.start(8, 0, 0, 1, 0)
    assert all(0 <= decoder.next() < 32000 for _ in range(8))
    assert 6e9 < torch.cuda.max_memory_allocated() - before < 7e9
