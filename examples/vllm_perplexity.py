"""A model's perplexity in vLLM, on one attention backend and cache type.

Prompts go through in short chunks, so that most keys are read from the cache, as they are in decoding.
"""

import argparse
import math
import statistics
from pathlib import Path

import vllm

WINDOW, WINDOWS, CHUNK = 2048, 8, 128


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--attention-backend")
    parser.add_argument("--kv-cache-dtype", default="auto")
    options = vars(parser.parse_args())
    text = options.pop("text").read_text(encoding="utf-8-sig")
    sizes = {"max_model_len": 2 * WINDOW, "max_num_batched_tokens": CHUNK, "max_num_seqs": WINDOWS}
    memory = {"kv_cache_memory_bytes": 2**30, "gpu_memory_utilization": 0.05}
    llm = vllm.LLM(**options, **sizes, **memory, enforce_eager=True)
    ids = llm.get_tokenizer()(text).input_ids[: WINDOW * WINDOWS]
    prompts = [{"prompt_token_ids": ids[start : start + WINDOW]} for start in range(0, len(ids), WINDOW)]
    logprobs = [
        step[token].logprob
        for result in llm.generate(prompts, vllm.SamplingParams(max_tokens=1, prompt_logprobs=0))
        for token, step in zip(result.prompt_token_ids[1:], result.prompt_logprobs[1:], strict=True)
    ]
    print(f"perplexity {math.exp(-statistics.fmean(logprobs)):.3f} over {len(logprobs)} tokens")


if __name__ == "__main__":
    main()
