"""A small serving loop: requests come and go, and every step replays one CUDA graph.

A step holds decodes and chunks of prompts together, and all requests share the system prompt's pages.
It runs a Llama checkpoint on Latens's own operations. On the CPU the same step runs without a graph.

    python examples/continuous_batching.py [FOLDER_OR_HUB_ID]
"""

import argparse
from collections import deque
from dataclasses import dataclass, field
from itertools import accumulate

import torch
import transformers

import latens

# Capacities. They fix every shape in the graph.
MAX_REQUESTS, MAX_TOKENS, MAX_PAGES, PAGE = 4, 48, 16, 16
SYSTEM = (
    "You are a careful assistant who answers in one short sentence, and says so if the answer is unknown."
)
QUESTIONS = [
    "What is the capital of France?",
    "Why is the sky blue?",
    "Name a large animal that lives in the sea.",
    "What do bees make?",
    "Which planet is nearest to the sun?",
    "How many legs has a spider?",
]


class Model:
    """transformers only reads the checkpoint."""

    def __init__(self, name, device):
        loaded = transformers.LlamaForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
        rope, self.config, self.device = loaded.model.rotary_emb, loaded.config, device
        if self.config.attention_bias or self.config.mlp_bias:
            raise ValueError("this example takes a Llama without biases")
        self.frequencies, self.amplitude = rope.inv_freq.float().to(device), rope.attention_scaling

        def fused(*modules):
            return torch.cat([module.weight.detach() for module in modules]).to(device)

        self.embedding, self.head, self.final_gain = map(
            fused, (loaded.model.embed_tokens, loaded.lm_head, loaded.model.norm)
        )
        self.layers = [
            (
                fused(layer.input_layernorm),
                fused(layer.self_attn.q_proj, layer.self_attn.k_proj, layer.self_attn.v_proj),
                fused(layer.self_attn.o_proj),
                fused(layer.post_attention_layernorm),
                fused(layer.mlp.gate_proj, layer.mlp.up_proj),
                fused(layer.mlp.down_proj),
            )
            for layer in loaded.model.layers
        ]

    def logits(self, ids, positions, slots, caches, plan, rows):
        """Of the tokens that `rows` picks."""
        config, x = self.config, self.embedding[ids]
        residual = torch.zeros_like(x, dtype=torch.float32)
        heads = [config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads]

        def add_and_norm(x, gain):
            return latens.rms_norm(x, gain, eps=config.rms_norm_eps, residual=residual)

        for (attention_gain, qkv, output, mlp_gain, gate_up, down), cache in zip(
            self.layers, caches, strict=True
        ):
            q, k, v = (
                latens.linear(add_and_norm(x, attention_gain), qkv)
                .view(len(x), sum(heads), -1)
                .split(heads, 1)
            )
            latens.rope_append(q, k, v, cache, slots, positions, self.frequencies, amplitude=self.amplitude)
            x = latens.linear(plan(q, cache, scale=config.head_dim**-0.5)[0].flatten(1), output)
            x = latens.linear(latens.linear(add_and_norm(x, mlp_gain), gate_up, activation="swiglu"), down)
        return latens.linear(add_and_norm(x, self.final_gain)[rows], self.head)


@dataclass
class Request:
    ids: list[int]  # the prompt, and then what is generated
    final_length: int
    seed: int = 0
    cached: int = 0
    pages: list[int] = field(default_factory=list)


class Engine:
    def __init__(self, model, temperature=0.0):
        self.model, self.temperature, config, device = model, temperature, model.config, model.device
        num_pages = (MAX_REQUESTS + 1) * MAX_PAGES  # room for a full batch and the system prompt
        self.free_pages = list(range(num_pages))
        shape = num_pages, PAGE, config.num_key_value_heads, config.head_dim
        self.caches = [latens.KVCache(*shape, device=device) for _ in model.layers]
        # The graph reads its inputs from these tensors, which each step overwrites.
        self.ids, self.positions, self.slots = torch.zeros(3, MAX_TOKENS, dtype=torch.int64, device=device)
        self.page_table, self.kv_lens, self.query_starts = (
            torch.zeros(shape, dtype=torch.int32, device=device)
            for shape in [(MAX_REQUESTS, MAX_PAGES), MAX_REQUESTS, MAX_REQUESTS + 1]
        )
        self.seeds = torch.zeros(MAX_REQUESTS, dtype=torch.int64, device=device)
        self.slots.fill_(-1)
        q = model.embedding.new_empty(MAX_TOKENS, config.num_attention_heads, config.head_dim)
        self.plan = latens.plan(q, self.caches[0], self.page_table, self.kv_lens, self.query_starts)

        self.run = self._forward
        if q.is_cuda:
            self._forward()  # lazy set-up cannot be captured
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph):
                self._forward()
            self.run = self.graph.replay

    def _forward(self):
        self.plan.update(self.page_table, self.kv_lens, self.query_starts)
        last_rows = (self.query_starts[1:] - 1).clamp(min=0)
        logits = self.model.logits(self.ids, self.positions, self.slots, self.caches, self.plan, last_rows)
        self.next_ids = latens.sample(logits, self.seeds, self.kv_lens, temperature=self.temperature)

    def step(self, batch):
        """Gives each request as many of its uncached tokens as fit, decodes first."""
        batch = sorted(batch, key=lambda request: len(request.ids) - request.cached)
        tokens, counts = [], []
        for request in batch:
            new = range(request.cached, len(request.ids))[: MAX_TOKENS - len(tokens)]
            request.cached += len(new)
            while len(request.pages) * PAGE < request.cached:
                request.pages.append(self.free_pages.pop())
            tokens += [(request.ids[t], t, request.pages[t // PAGE] * PAGE + t % PAGE) for t in new]
            counts.append(len(new))

        # Spare rows have slot -1, and spare requests have no tokens.
        ids, positions, slots = zip(*padded(tokens, MAX_TOKENS, (0, 0, -1)), strict=True)
        table = [padded(request.pages, MAX_PAGES, 0) for request in batch]
        ends = list(accumulate(padded(counts, MAX_REQUESTS, 0)))
        for tensor, values in [
            (self.ids, ids),
            (self.positions, positions),
            (self.slots, slots),
            (self.page_table, padded(table, MAX_REQUESTS, [0] * MAX_PAGES)),
            (self.kv_lens, padded([request.cached for request in batch], MAX_REQUESTS, 0)),
            (self.query_starts, [0, *ends]),
            (self.seeds, padded([request.seed for request in batch], MAX_REQUESTS, 0)),
        ]:
            tensor.copy_(torch.tensor(values))
        self.run()

        for request, token in zip(batch, self.next_ids.tolist(), strict=False):
            if request.cached == len(request.ids):
                request.ids.append(token)

    def fork(self, prefix, ids, final_length, seed):
        """A request that shares the prefix's full pages. It writes to the last one, so it copies that."""
        pages = prefix.pages[: prefix.cached // PAGE]
        if prefix.cached % PAGE:
            pages.append(self.free_pages.pop())
            source, target = torch.tensor([prefix.pages[-1:], pages[-1:]], device=self.model.device)
            for cache in self.caches:
                cache.copy_pages(source, target)
        return Request(ids, final_length, seed, prefix.cached, pages)

    def serve(self, system_prompt, prompts, new_tokens, stop=None):
        """Yields each prompt's number and its continuation, as they finish."""
        prefix = Request(list(system_prompt), len(system_prompt))
        while prefix.cached < len(system_prompt):
            self.step([prefix])

        waiting, running = deque(enumerate(prompts)), {}
        while waiting or running:
            while waiting and len(running) < MAX_REQUESTS:
                number, prompt = waiting.popleft()
                ids = system_prompt + prompt
                running[number] = self.fork(prefix, ids, len(ids) + new_tokens, seed=number)
            self.step(running.values())
            for number, request in list(running.items()):
                answer = request.ids[request.final_length - new_tokens :]
                if len(answer) == new_tokens or answer[-1:] == [stop]:
                    self.free_pages += running.pop(number).pages[prefix.cached // PAGE :]
                    yield number, answer
        self.free_pages += prefix.pages


def padded(values, length, filler):
    return values + [filler] * (length - len(values))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    name = parser.parse_args().model
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    system = {"role": "system", "content": SYSTEM}
    chats = [[system, {"role": "user", "content": question}] for question in QUESTIONS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    shared = next(i for i, tokens in enumerate(zip(*prompts, strict=False)) if len(set(tokens)) > 1)
    engine = Engine(Model(name, "cuda" if torch.cuda.is_available() else "cpu"), temperature=0.2)
    rests = [prompt[shared:] for prompt in prompts]
    for number, ids in engine.serve(prompts[0][:shared], rests, new_tokens=16, stop=tokenizer.eos_token_id):
        print(QUESTIONS[number], " ".join(tokenizer.decode(ids, skip_special_tokens=True).split()))


if __name__ == "__main__":
    main()
