"""What the plugin needs of SGLang, by module, in the order in which it is needed."""

NAME = "latens"

REGISTRY = {
    "sglang.srt.arg_groups.choices": ["add_attention_backend_choices", "add_draft_attention_backend_choices"],
    "sglang.srt.layers.attention.attention_registry": ["register_attention_backend"],
}

START_UP = {
    "sglang.srt.arg_groups.model_override_base": [
        "attention_backends_of",
        "model_config_of",
        "resolving_view",
    ],
    "sglang.srt.arg_groups.overrides": ["declare_resolution"],
    "sglang.srt.arg_groups.resolution_hooks": ["register_resolution_hook"],
    "sglang.srt.layers.radix_attention": ["AttentionType", "RadixAttention"],
    "sglang.srt.mem_cache.kv_cache_configurator": [
        "KVCacheConfigurator._build_mha_quant_method",
        "KVCacheConfigurator._build_mla_fp4_kv_pool",
        "KVCacheConfigurator._build_mla_kv_pool",
        "KVCacheConfigurator._resolve_kv_pool_class",
    ],
    "sglang.srt.mem_cache.memory_pool": [
        "GPU_MEMORY_TYPE_KV_CACHE",
        "MHATokenToKVPool._create_buffers_normal",
        "MHATokenToKVPool._kv_buffer_shapes",
        "MHATokenToKVPool._slot_move_pointer_buffers",  # which moves block scales with their codes
        "MHATokenToKVPool.set_kv_buffer",
        "MLATokenToKVPool._create_buffers",
        "MLATokenToKVPool.get_mla_kv_buffer",
        "MLATokenToKVPool.set_kv_buffer",
        "MLATokenToKVPool.set_mla_kv_buffer",
        "unwrap_write_loc",
    ],
    "sglang.srt.model_executor.pool_configurator": ["DefaultPoolConfigurator._compute_cell_size"],
    "sglang.srt.plugins.hook_registry": ["HookRegistry.apply_hooks", "HookRegistry.register", "HookType"],
    "sglang.srt.runtime_context": [
        "attention_backends",
        "get_disagg",
        "get_memory",
        "get_model",
        "get_parallel",
        "get_spec",
    ],
}

BACKEND = {
    "sglang.srt.layers.attention.base_attn_backend": [
        "AttentionBackend.init_forward_metadata_in_graph",
        "AttentionBackend.init_forward_metadata_out_graph",
        "AttentionBackend.requires_eager_metadata",
        "AttentionBackend.verify_mask",
    ],
    "sglang.srt.layers.attention.verify_mask": ["TreeMaskMode.QLEN_ONLY", "VerifyMask"],
    "sglang.srt.model_executor.forward_mode": [
        "ForwardMode.is_draft_extend_v2",
        "ForwardMode.is_target_verify",
    ],
    "sglang.srt.runtime_context": [
        *START_UP["sglang.srt.runtime_context"],
        "get_exec",
        "max_speculative_num_draft_tokens",
    ],
}

CALIBRATION = {
    "sglang.srt.environ": ["envs.SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK"],
    "sglang.srt.layers.logits_processor": ["autotune_dummy_run_mode"],
    "sglang.srt.layers.moe.utils": ["get_moe_a2a_backend"],
    "sglang.srt.model_executor.forward_batch_info": ["PPProxyTensors"],
    "sglang.srt.model_executor.model_runner_components.cuda_graph_setup": ["capture_prefill_graph"],
    "sglang.srt.model_executor.runner.base_runner": [
        "BaseRunner._alloc_dummy_decode_buffers",
        "BaseRunner._dummy_run",
        "BaseRunner.model_context",
    ],
    "sglang.srt.runtime_context": [
        "get_serving",
        "max_prefill_buffer_tokens",
    ],
    "sglang.srt.hf_transformers": ["get_tokenizer"],
}

DRAFTS = {
    "sglang.srt.speculative.draft_utils": ["DraftBackendFactory._create_backend"],
    "sglang.srt.speculative.eagle_worker_v2": [
        "EAGLEDraftExtendCudaGraphRunner",
        "_select_spec_graph_runner_cls",
    ],
}
