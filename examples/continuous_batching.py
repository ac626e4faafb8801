"""A small serving loop: requests come and go, and every step replays one CUDA graph.

A step holds decodes and chunks of prompts together, and all requests share the system prompt's pages.
The model is a toy with random weights. On the CPU the same step runs without a graph.

    python examples/continuous_batching.py
"""

from collections import deque
from dataclasses import dataclass, field
from itertools import accumulate

import torch
from torch.nn.functional import rms_norm

import latens

VOCABULARY, LAYERS, HEADS, KV_HEADS, DIM = 256, 2, 4, 2, 64
WIDTH = HEADS * DIM
# Capacities. They fix every shape in the graph.
MAX_REQUESTS, MAX_TOKENS, MAX_PAGES, PAGE = 4, 48, 16, 16


class Model(torch.nn.Module):
    """A transformer of attention layers alone. The caller supplies `attend(layer, q, k, v)`."""

    def __init__(self):
        super().__init__()
        self.tokens = torch.nn.Embedding(VOCABULARY, WIDTH)
        self.positions = torch.nn.Embedding(MAX_PAGES * PAGE, WIDTH)
        self.qkv = torch.nn.Parameter(
            2 * torch.randn(LAYERS, WIDTH, (HEADS + 2 * KV_HEADS) * DIM) / WIDTH**0.5
        )
        self.head = torch.nn.Linear(WIDTH, VOCABULARY)

    def forward(self, ids, positions, attend):
        x = self.tokens(ids) + self.positions(positions)
        for layer, weights in enumerate(self.qkv):
            qkv = (rms_norm(x, [WIDTH]) @ weights).half().unflatten(1, (-1, DIM))
            x = x + attend(layer, *qkv.split([HEADS, KV_HEADS, KV_HEADS], 1)).flatten(1)
        return self.head(x)


@dataclass
class Request:
    ids: list[int]  # the prompt, and then what is generated
    final_length: int
    cached: int = 0
    pages: list[int] = field(default_factory=list)


class Engine:
    def __init__(self, model, device):
        self.model = model
        num_pages = (MAX_REQUESTS + 1) * MAX_PAGES  # room for a full batch and the system prompt
        self.free_pages = list(range(num_pages))
        self.caches = [
            latens.KVCache(num_pages, PAGE, KV_HEADS, DIM, format="fp16", device=device)
            for _ in range(LAYERS)
        ]
        # The graph reads its inputs from these tensors, which each step overwrites.
        self.ids, self.positions, self.slots = torch.zeros(3, MAX_TOKENS, dtype=torch.int64, device=device)
        self.page_table, self.kv_lens, self.query_starts = (
            torch.zeros(shape, dtype=torch.int32, device=device)
            for shape in [(MAX_REQUESTS, MAX_PAGES), MAX_REQUESTS, MAX_REQUESTS + 1]
        )
        self.slots.fill_(-1)
        q = torch.empty(MAX_TOKENS, HEADS, DIM, dtype=torch.float16, device=device)
        self.plan = latens.plan(q, self.caches[0], self.page_table, self.kv_lens, self.query_starts)

        self.run = self._forward
        if q.is_cuda:
            self._forward()  # lazy set-up cannot be captured
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph):
                self._forward()
            self.run = self.graph.replay

    @torch.no_grad()
    def _forward(self):
        self.plan.update(self.page_table, self.kv_lens, self.query_starts)
        self.next_ids = self.model(self.ids, self.positions, self._attend).argmax(1)

    def _attend(self, layer, q, k, v):
        self.caches[layer].append(k, v, self.slots)
        return self.plan(q, self.caches[layer], scale=DIM**-0.5)[0]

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
        ]:
            tensor.copy_(torch.tensor(values))
        self.run()

        next_ids = self.next_ids.tolist()
        for request, end in zip(batch, ends, strict=False):
            if request.cached == len(request.ids):
                request.ids.append(next_ids[end - 1])

    def serve(self, system_prompt, prompts, new_tokens):
        """Yields each prompt's number and its greedy continuation, as they finish."""
        # Only full pages can be shared: each request writes its own tokens into the next one.
        shared_tokens = len(system_prompt) // PAGE * PAGE
        prefix = Request(system_prompt[:shared_tokens], shared_tokens)
        while prefix.cached < shared_tokens:
            self.step([prefix])

        waiting, running = deque(enumerate(prompts)), {}
        while waiting or running:
            while waiting and len(running) < MAX_REQUESTS:
                number, prompt = waiting.popleft()
                ids = system_prompt + prompt
                running[number] = Request(ids, len(ids) + new_tokens, shared_tokens, list(prefix.pages))
            self.step(running.values())
            for number, request in list(running.items()):
                if len(request.ids) == request.final_length:
                    self.free_pages += running.pop(number).pages[len(prefix.pages) :]
                    yield number, request.ids[-new_tokens:]
        self.free_pages += prefix.pages


def padded(values, length, filler):
    return values + [filler] * (length - len(values))


def main():
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    system_prompt, *prompts = (torch.randint(VOCABULARY, [n]).tolist() for n in (70, 5, 120, 30, 1, 64, 17))
    for number, ids in Engine(Model().to(device), device).serve(system_prompt, prompts, new_tokens=8):
        print(f"request {number}: {ids}")


if __name__ == "__main__":
    main()
