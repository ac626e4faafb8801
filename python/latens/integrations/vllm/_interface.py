"""What the plugin needs of vLLM. Its backends are reached through this module, which checks that first."""

from latens.integrations._serving import require_interface

TO_REGISTER = {
    "vllm.v1.attention.backends.registry": ["AttentionBackendEnum.register"],
    "vllm.config": ["get_current_vllm_config_or_none", "VllmConfig.try_verify_and_update_config"],
    "vllm.v1.worker.worker_base": ["WorkerWrapperBase"],
}
# An override of a method that vLLM has renamed would never run, so those are listed too.
_TO_SERVE = {
    "vllm.forward_context": ["ForwardContext.is_padding", "ForwardContext.skip_compiled"],
    "vllm.tokenizers": ["cached_tokenizer_from_config"],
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
TO_EXCHANGE = {
    "vllm.distributed.kv_transfer.kv_connector.v1.nixl.base_worker": ["compute_nixl_compatibility_hash"]
}


def __getattr__(name: str) -> object:
    if name not in ("LatensBackend", "LatensMLABackend"):
        raise AttributeError(name)
    require_interface("vllm", _TO_SERVE)
    from latens.integrations.vllm import _backends

    return getattr(_backends, name)
