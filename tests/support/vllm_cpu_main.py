"""vLLM's command line, on a CPU platform that treats MLA and child processes as a GPU's does."""

import gc
import os


def allow_mla_chunks():
    """The CPU platform turns chunks and prefix caching off for MLA, and sets its page size."""
    from vllm.platforms.cpu import CpuPlatform

    adjust = CpuPlatform.check_and_update_config

    def as_on_a_gpu(config):
        budget, page = config.scheduler_config.max_num_batched_tokens, config.cache_config.block_size
        adjust(config)
        config.scheduler_config.enable_chunked_prefill = config.cache_config.enable_prefix_caching = True
        config.scheduler_config.max_num_batched_tokens, config.cache_config.block_size = budget, page

    CpuPlatform.check_and_update_config = staticmethod(as_on_a_gpu)


def fork_children():
    """The CPU platform overrides this setting, and each spawned process takes long to import vLLM."""
    from vllm.platforms.cpu import CpuPlatform

    adjust = CpuPlatform.check_and_update_config

    def forking(config):
        adjust(config)
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"

    CpuPlatform.check_and_update_config = staticmethod(forking)


def collect_young_garbage_only():
    """vLLM collects several times for each engine, and with all its modules loaded each takes a second."""
    collect = gc.collect
    gc.collect = lambda generation=None: collect(1)


if __name__ == "__main__":
    from vllm.entrypoints.cli.main import main

    allow_mla_chunks()
    fork_children()
    collect_young_garbage_only()
    main()
