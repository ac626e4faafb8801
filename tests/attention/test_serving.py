"""Whole models served as an engine would: in chunks, in mixed batches and on shared pages."""

import itertools
import runpy
import sys
from pathlib import Path

import pytest
import torch

import latens
from support import checkpoints
from support.cases import fill, int32

pytestmark = pytest.mark.usefixtures("no_gradients")
EXAMPLE = Path(__file__).parents[2] / "examples" / "continuous_batching.py"
PAGE = 16


def test_the_example_generates_what_each_request_would_alone(device, tmp_path):
    example, folder = runpy.run_path(str(EXAMPLE)), checkpoints.write(tmp_path, "llama3")
    engine = example["Engine"](example["Model"](folder, device))
    pages = sorted(engine.free_pages)
    sizes = [70, 5, 120, 30, 1, 64, 17, 90]
    system_prompt, *prompts = (
        part.tolist() for part in torch.tensor(checkpoints.some_ids(sum(sizes))).split(sizes)
    )
    results = dict(engine.serve(system_prompt, prompts, new_tokens=12))
    assert sorted(engine.free_pages) == pages
    for number, prompt in enumerate(prompts):
        logits = checkpoints.their_logits(folder, system_prompt + prompt + results[number])[-13:-1]
        # Rounding may break a near tie either way.
        assert (logits.amax(1) - logits[range(12), results[number]]).max() < 0.05 * logits.std()


def test_the_example_runs_a_real_model(capsys, monkeypatch, real_model):
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE), str(real_model)])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 6
    assert any("France?" in line and "Paris" in line for line in lines)


def test_a_real_model_in_chunks_on_a_shared_system_prompt(device, real_model):
    import transformers  # slow, and only this test needs it

    def paged(module, q, k, v, _, scaling, step, **unused):
        caches, slots, batch = step
        q, k, v = (x[0].transpose(0, 1).half() for x in (q, k, v))
        caches[module.layer_idx].append(k, v, slots)
        return latens.attention(q, caches[module.layer_idx], *batch, scale=scaling)[0][None].float(), None

    def serve(table, steps):
        """A step gives each request's span of new tokens. Returns each request's logits by position."""
        shape = int(table.max()) + 1, PAGE, model.config.num_key_value_heads, model.config.head_dim
        caches = [fill(latens.KVCache(*shape, format="fp16", device=device)) for _ in model.model.layers]
        logits = torch.full((*ids.shape, model.config.vocab_size), torch.nan, device=device)
        for spans in steps:
            tokens = [(request, t) for request, span in enumerate(spans) for t in range(*span)]
            rows, positions = torch.tensor(tokens, device=device).T
            slots = table[rows, positions // PAGE] * PAGE + positions % PAGE
            starts = int32([0, *itertools.accumulate(end - start for start, end in spans)], device)
            step = caches, slots, (table, int32([end for _, end in spans], device), starts)
            inputs = {"input_ids": ids[rows, positions][None], "position_ids": positions[None]}
            logits[rows, positions] = model(**inputs, use_cache=False, step=step).logits[0]
        return logits

    system = "You are a careful assistant who answers in one short sentence, and never guesses. " * 3
    questions = [
        f"Which river runs through {city}, and where does it end? " * 3 for city in ("Paris", "Rome")
    ]
    tokenizer = transformers.AutoTokenizer.from_pretrained(real_model)
    ids = torch.tensor([tokenizer.encode(system + question)[:80] for question in questions], device=device)
    assert torch.equal(ids[0, :48], ids[1, :48])
    model = transformers.AutoModelForCausalLM.from_pretrained(real_model, dtype=torch.float32).to(device)
    own_attention = model(ids).logits
    transformers.AttentionInterface.register("test_serving", paged)
    model.set_attn_implementation("test_serving")

    whole = serve(int32([[0, 1, 2, 3, 4], [5, 6, 7, 8, 9]], device), [[(0, 80), (0, 80)]])
    steps = [[(0, 21), (0, 0)], [(21, 60), (0, 0)], [(60, 61), (48, 79)], [(61, 80), (79, 80)]]
    chunked = serve(int32([[4, 0, 2, 6, 1], [4, 0, 2, 3, 5]], device), steps)
    chunked[1, :48] = chunked[0, :48]
    for expected in (whole, own_attention):
        assert ((chunked - expected).norm(dim=2) / expected.norm(dim=2)).max() < 0.01
