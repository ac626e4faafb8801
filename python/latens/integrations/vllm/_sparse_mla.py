"""`LATENS_MLA` for a layer with an indexer. vLLM selects the tokens, and Latens reads them by position."""

from typing import Any

from torch import Tensor
from vllm.model_executor.layers.attention import sparse_mla_attention as sparse
from vllm.v1.attention import backend as base

from latens.integrations._serving import Plans, Step
from latens.integrations.vllm import _backends


class _Builder(_backends.Drafts, sparse.SparseMLACommonMetadataBuilder):
    _cudagraph_support = base.AttentionCGSupport.UNIFORM_BATCH
    metadata_cls = sparse.SparseMLACommonMetadata

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._init_reorder_batch_threshold(
            _backends.MOST_ABSORBED, supports_spec_as_decode=True, supports_dcp_with_varlen=True
        )
        self._plans = Plans()

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Any:
        metadata = super().build(common_prefix_len, common_attn_metadata, fast_build)
        # Prompts so short that all of their tokens would be selected are expanded, as in dense MLA.
        prefill = metadata.prefill
        expands = prefill is not None and prefill.route is not sparse.SparseMLAPrefillRoute.SPARSE_MQA
        requests = metadata.num_decodes if expands else metadata.num_reqs
        table, lens = metadata.block_table[:requests], metadata.seq_lens[:requests]
        step = Step(
            table, lens, metadata.query_start_loc[: requests + 1], metadata.max_query_len, self._plans
        )
        metadata.decode = _backends.Decode(table, lens, None, step)
        return metadata


class _Impl(_backends.LatentImpl, sparse.SharedTopkIndicesBuffer):
    is_sparse = True
    masked_mha_available = False

    def __init__(
        self, topk_indices_buffer: Tensor | None = None, index_group_builder: object = None, **options: Any
    ) -> None:
        super().__init__(**options)
        self.init_topk_indices_buffer(options["indexer"], topk_indices_buffer)

    def record_logical_topk_ready(self) -> None:
        """vLLM's own backends start to turn positions into slots here."""

    def selection(self, tokens: int) -> Tensor:
        selected: Tensor = self.topk_indices_buffer[:tokens]
        return selected


class LatensSparseMLABackend(_backends.LatensMLABackend):
    @classmethod
    def is_sparse(cls) -> bool:
        return True

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: object = None) -> list[object]:
        return [base.MultipleOf(64)]  # the index keys share the page table, and vLLM's indexer needs that

    @staticmethod
    def get_impl_cls() -> type:
        return _Impl

    @staticmethod
    def get_builder_cls() -> type:
        return _Builder
