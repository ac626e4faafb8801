"""What the plugin needs of vLLM. Its backends are reached through this module, which checks that first."""

from latens.integrations._serving import require_interface

TO_REGISTER = {
    "vllm.v1.attention.backends.registry": ["AttentionBackendEnum.register"],
    "vllm.config": ["get_current_vllm_config_or_none", "VllmConfig.try_verify_and_update_config"],
    "vllm.v1.worker.worker_base": ["WorkerWrapperBase"],
}
# An override of a method that vLLM has renamed would never run, so those are listed too.
TO_SERVE = {
    "vllm.forward_context": [
        "ForwardContext.is_padding",
        "ForwardContext.skip_compiled",
        "set_forward_context",
    ],
    "vllm.tokenizers": ["cached_tokenizer_from_config"],
    "vllm.v1.kv_cache_layout": ["KVCacheLayout.is_block_contiguous"],
    "vllm.v1.worker.worker_base": ["WorkerBase.get_supported_kv_cache_layouts"],
    "vllm.v1.attention.backend": [
        "AttentionBackend.customize_spec",
        "AttentionBackend.forward_includes_kv_cache_update",
        "AttentionBackend.get_supported_kernel_block_sizes",
        "AttentionBackend.supported_kv_cache_dtypes",
        "AttentionBackend.supports_combination",
        "AttentionBackend.validate_configuration",
        "AttentionCGSupport.UNIFORM_BATCH",
        "AttentionImpl.forward",
        "AttentionMetadataBuilder.build",
        "AttentionMetadataBuilder.update_draft_decode_metadata",
        "MultipleOf",
    ],
    "vllm.model_executor.layers.attention.mla_attention": [
        "MLACommonBackend",
        "MLACommonDecodeMetadata",
        "MLACommonImpl.do_kv_cache_update",
        "MLACommonImpl.forward_mha",
        "MLACommonImpl.forward_mqa",
        "MLACommonMetadataBuilder._build_decode",
        "MLACommonPrefillMetadata.ContextChunk.request_slice",
        "QueryLenSupport.VARLEN",
    ],
}
TO_SHARD = {
    "vllm.v1.attention.ops.dcp": ["cp_lse_ag_out_rs", "dcp_a2a_lse_reduce"],
    "vllm.model_executor.layers.attention.mla_attention": [
        "MLACommonPrefillMetadata.ContextChunk.num_local_context_tokens",
        "MLACommonPrefillMetadata.ContextChunk.padded_local_cu_seq_lens",
        "MLACommonPrefillMetadata.ContextChunk.token_to_seq",
    ],
}
_TO_SELECT = {
    "vllm.model_executor.layers.attention.sparse_mla_attention": [
        "SharedTopkIndicesBuffer.init_topk_indices_buffer",
        "SparseMLACommonImpl.record_logical_topk_ready",
        "SparseMLACommonMetadata",
        "SparseMLACommonMetadataBuilder.build",
        "SparseMLAPrefillRoute.SPARSE_MQA",
    ]
}
# By the package under vllm.models, which has a namesake in _models/.
TO_ADAPT = {
    "deepseek_v4": {
        "vllm.models.deepseek_v4.nvidia.model": [
            "DeepseekV4FlashMLAAttention.forward_mqa",
            "DeepseekV4FlashMLAAttention.get_padded_num_q_heads",
            "_select_dsv4_attn_cls",
        ],
        "vllm.models.deepseek_v4.common.ops": ["compute_global_topk_indices_and_lens"],
    },
    "deepseek_v41": {
        "vllm.models.deepseek_v41.nvidia.model": [
            "DeepseekV4FlashMLAAttention.compressor_cls.insert_cache",
            "DeepseekV4FlashMLAAttention.forward_mqa",
            "DeepseekV4FlashMLAAttention.get_padded_num_q_heads",
            "_select_dsv4_attn_cls",
            "is_hopper",
        ],
        "vllm.models.deepseek_v41.common.ops": ["compute_global_topk_indices_and_lens"],
        "vllm.models.deepseek_v41.compressor": ["rope_quant_insert"],
    },
    "deepseek_v32": {
        "vllm.models.deepseek_v32.nvidia.model": ["DeepseekV32Attention._sparse_indexer_and_attn"]
    },
    "kimi_k3": {
        "vllm.models.kimi_k3.nvidia.model": [
            "MultiHeadLatentAttention._attention",
            "MultiHeadLatentAttention._v_up_proj",
            "MultiHeadLatentAttention.get_kv_cache_config",
        ]
    },
    "minimax_m3": {
        "vllm.models.minimax_m3.nvidia.model": [
            "MiniMaxM3Indexer",
            "MiniMaxM3SparseAttention",
            "_row_parallel_reduce_scatter",
            "select_main_backend_and_impl_cls",
        ]
    },
}
TO_EXCHANGE = {
    "vllm.distributed.kv_transfer.kv_connector.v1.nixl.base_worker": ["compute_nixl_compatibility_hash"]
}


def __getattr__(name: str) -> object:
    if name == "LatensSparseMLABackend":
        require_interface("vllm", TO_SERVE | _TO_SELECT)
        from latens.integrations.vllm import _sparse_mla

        return _sparse_mla.LatensSparseMLABackend
    if name not in ("LatensBackend", "LatensMLABackend"):
        raise AttributeError(name)
    require_interface("vllm", TO_SERVE)
    from latens.integrations.vllm import _backends

    return getattr(_backends, name)
