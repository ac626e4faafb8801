"""vLLM's offline engine in this process, on its CPU platform."""

import contextlib
import os

from support import engines
from support.vllm_cpu_main import allow_mla_chunks, collect_young_garbage_only

PAGE = 16


def imported(request):
    engines.require_alone(request, "vllm")
    os.environ.update(VLLM_TARGET_DEVICE="cpu", TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1")
    os.environ.update(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    import vllm

    allow_mla_chunks()
    collect_young_garbage_only()
    return vllm


@contextlib.contextmanager
def started(vllm, folder, **options):
    from vllm.distributed import cleanup_dist_env_and_memory

    defaults = {"dtype": "float32", "enforce_eager": True, "skip_tokenizer_init": True, "block_size": PAGE}
    defaults |= {"max_model_len": 512, "max_num_seqs": 4, "max_num_batched_tokens": 96}
    defaults |= {"kv_cache_memory_bytes": 2**26, "kernel_config": {"enable_jit_warmup": False}}
    defaults |= {"worker_cls": "support.vllm_cpu_worker.Worker"}
    with contextlib.ExitStack() as stack:
        stack.callback(cleanup_dist_env_and_memory)
        llm = vllm.LLM(str(folder), compilation_config={"custom_ops": ["none"]}, **defaults | options)
        stack.callback(llm.llm_engine.engine_core.shutdown)
        yield llm


def answer(vllm, llm, rounds, count=3):
    """(prompt, tokens, logprobs) for each request, and how many tokens came from the prefix cache."""
    sampling = vllm.SamplingParams(temperature=0, max_tokens=count, logprobs=0, ignore_eos=True)
    answers, cached = [], 0
    for prompts in rounds:
        for result in llm.generate([{"prompt_token_ids": ids} for ids in prompts], sampling, use_tqdm=False):
            tokens, steps = list(result.outputs[0].token_ids), result.outputs[0].logprobs
            logprobs = [step[token].logprob for token, step in zip(tokens, steps, strict=True)]
            answers.append((result.prompt_token_ids, tokens, logprobs))
            cached += result.num_cached_tokens
    return answers, cached
