"""A model's KL and perplexity in vLLM, on one attention backend and cache type.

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

WINDOW = 2048


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--windows", type=int, default=4)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--attention-backend")
    parser.add_argument("--kv-cache-dtype", default="auto")
    parser.add_argument("--max-num-batched-tokens", type=int, default=WINDOW)
    options = vars(parser.parse_args())
    text, count = options.pop("text").read_text(encoding="utf-8-sig"), options.pop("windows")
    # vLLM's API gives a whole distribution only as Python objects, so its hidden states are read instead.
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    sizes = {"max_num_seqs": 1, "enable_prefix_caching": False}
    memory = {"kv_cache_memory_bytes": 2**30, "gpu_memory_utilization": 0.05}
    llm = vllm.LLM(**options, **sizes, **memory, enforce_eager=True)
    (model,), hidden = llm.apply_model(lambda model: model), []
    model.register_forward_hook(lambda _, __, out: hidden.append(out.clone()))
    reference = transformers.AutoModelForCausalLM.from_pretrained(options["model"], dtype=torch.float32)
    tokenizer = llm.get_tokenizer()
    ids = torch.tensor(tokenizer(text, add_special_tokens=False).input_ids)

    figures = []
    for part in ids.split(WINDOW - 1)[:count]:
        window = [tokenizer.bos_token_id, *part.tolist()]
        hidden.clear()
        llm.generate({"prompt_token_ids": window}, vllm.SamplingParams(max_tokens=1), use_tqdm=False)
        ours = model.compute_logits(torch.cat(hidden)[: len(part)]).float().log_softmax(1).cpu()
        exact = reference(torch.tensor([window[:-1]])).logits[0].log_softmax(1)
        losses = (-each[range(len(part)), part] for each in (ours, exact))
        figures.append(torch.stack([(exact.exp() * (exact - ours)).sum(1), *losses]))
    kl, loss, exact_loss = torch.cat(figures, 1).mean(1).tolist()
    print(f"KL {kl:.4f}, perplexity {math.exp(loss):.2f} against {math.exp(exact_loss):.2f}")


if __name__ == "__main__":
    main()
