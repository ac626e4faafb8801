"""vLLM's command line, on a CPU platform that treats MLA as a GPU's does."""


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


if __name__ in ("__main__", "__mp_main__"):  # the engine's own process checks the configuration again
    allow_mla_chunks()
if __name__ == "__main__":
    from vllm.entrypoints.cli.main import main

    main()
