"""A model's KL, perplexity and recall of hidden codes in vLLM, on one attention backend and cache type.

KL is from the same model in transformers, in float32. Latens's per-head prefill reads every key from the
cache, as decoding does. For MLA or another backend, a small --max-num-batched-tokens makes most keys do so.
"""

import argparse
import math
import os
from pathlib import Path

import torch
import transformers
import vllm

from latens._cache_check.material import hide_codes
from latens._decoder.checkpoint import locate
from latens._decoder.text import Text

WINDOW, PASSAGE = 2048, 4096


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--windows", type=int, default=4)
    parser.add_argument("--codes", type=int, default=0)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--attention-backend")
    parser.add_argument("--kv-cache-dtype", default="auto")
    parser.add_argument("--max-num-batched-tokens", type=int, default=WINDOW)
    options = vars(parser.parse_args())
    text, count = options.pop("text").read_text(encoding="utf-8-sig"), options.pop("windows")
    codes = options.pop("codes")
    # vLLM's API gives a whole distribution only as Python objects, so its hidden states are read instead.
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    sizes = {"max_num_seqs": 1, "enable_prefix_caching": False}
    memory = {"kv_cache_memory_bytes": 2**28, "gpu_memory_utilization": 0.05}
    llm = vllm.LLM(**options, **sizes, **memory, enforce_eager=True)
    (model,), hidden = llm.apply_model(lambda model: model), []
    model.register_forward_hook(lambda _, __, out: hidden.append(out.clone()))
    device = next(model.parameters()).device
    reference = transformers.AutoModelForCausalLM.from_pretrained(options["model"], dtype=torch.float32)
    reference.to(device)
    tokenizer = llm.get_tokenizer()
    ids = tokenizer(text, add_special_tokens=False).input_ids

    def figures(tokens: list[int], places: list[int]) -> torch.Tensor:
        """For each place: KL, and its token's loss in vLLM and in the reference."""
        hidden.clear()
        llm.generate({"prompt_token_ids": tokens}, vllm.SamplingParams(max_tokens=1), use_tqdm=False)
        given = torch.tensor(tokens, device=device)
        states = torch.cat(hidden), reference.base_model(given[None]).last_hidden_state[0]
        parts = []
        for some in torch.tensor(places, device=device).split(256):
            ours = model.compute_logits(states[0][some - 1]).float().log_softmax(1)
            exact = reference.lm_head(states[1][some - 1]).log_softmax(1)
            losses = (-each[range(len(some)), given[some]] for each in (ours, exact))
            parts.append(torch.stack([(exact.exp() * (exact - ours)).sum(1), *losses]))
        return torch.cat(parts, 1)

    windows = [[tokenizer.bos_token_id, *ids[i : i + WINDOW - 1]] for i in range(0, len(ids), WINDOW - 1)]
    scored = [figures(window, list(range(1, len(window)))) for window in windows[:count]]
    kl, loss, exact_loss = torch.cat(scored, 1).mean(1).tolist()
    print(f"KL {kl:.4f}, perplexity {math.exp(loss):.2f} against {math.exp(exact_loss):.2f}")
    recalled = []
    for tokens, answers in hide_codes(Text(locate(options["model"])), ids, codes, PASSAGE):
        losses = figures(tokens, [place for answer in answers for place in answer])[1:]
        recalled += [code.sum(1).neg().exp() for code in losses.split([len(each) for each in answers], 1)]
    if recalled:
        print("A hidden code's probability is {:.3f} against {:.3f}".format(*torch.stack(recalled).mean(0)))


if __name__ == "__main__":
    main()
