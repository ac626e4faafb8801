"""The classes that vLLM loads once a Latens backend is chosen: what they support, and their metadata."""

import logging
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.distributed import get_dcp_group
from vllm.model_executor.layers.attention import mla_attention as mla
from vllm.v1.attention import backend as base

from latens import _core
from latens.integrations._serving import Plans, Step, require_interface, takes_dim
from latens.integrations.vllm import _interface, _layers
from latens.integrations.vllm._shards import Shards

_PLAIN = ["auto", "float16", "bfloat16"]
# MLA requests with up to this many new tokens are absorbed, which saves expanding their whole context.
MOST_ABSORBED = 64


class _Support:
    supported_dtypes: ClassVar = [torch.bfloat16, torch.float16, torch.float32]

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: object = None) -> list[object]:
        return [base.MultipleOf(16)]

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return takes_dim(head_size)

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return takes_dim(head_size_v)

    @classmethod
    def supports_combination(cls, head_size: int, dtype: torch.dtype, *rest: Any) -> str | None:
        if (capability := rest[-1]) is None:  # the CPU
            return None
        if dtype == torch.float32:
            return "a GPU needs a bfloat16 or float16 model, got float32"
        if not any(backend for _, number, backend in _core.gpus() if number == capability.to_int()):
            return f"this build of Latens has no kernels for compute capability {capability.as_version_str()}"
        return None


class Drafts:
    supports_draft_decode_metadata_update = True

    def update_draft_decode_metadata(self, metadata: object) -> None:
        """Each draft's forward pass plans from the engine's own buffers, so nothing here can be stale."""


class _ContextParallel:
    supports_dcp = can_return_lse_for_decode = supports_mtp_with_cp_non_trivial_interleave_size = True
    dcp_world_size: int

    def _shards(self) -> Shards | None:
        if self.dcp_world_size == 1:
            return None
        require_interface("vllm", _interface.TO_SHARD)
        from vllm.v1.attention.ops import dcp

        config = get_current_vllm_config().parallel_config
        combine = dcp.dcp_a2a_lse_reduce if config.dcp_comm_backend == "a2a" else dcp.cp_lse_ag_out_rs
        return Shards(get_dcp_group(), config.cp_kv_cache_interleave_size, combine)


class _Builder(Drafts, base.AttentionMetadataBuilder):
    _cudagraph_support = base.AttentionCGSupport.ALWAYS

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._plans = Plans()

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> _layers.Metadata:
        batch = common_attn_metadata
        if batch.causal is not True:
            raise ValueError("LATENS: attention that is not causal is not supported")
        indices = batch.block_table_tensor, batch.seq_lens, batch.query_start_loc
        step = Step(*indices, batch.max_query_len, self._plans)
        return _layers.Metadata(batch.num_actual_tokens, batch.slot_mapping, step)


class PerHeadImpl(_ContextParallel, _layers.PerHead, base.AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = "decoder",
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        **others: object,
    ) -> None:
        for name, value in {"alibi_slopes": alibi_slopes, **others}.items():
            if value is not None:
                raise ValueError(f"LATENS: a model whose attention has {name} is not supported")
        super().__init__()
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.kv_cache_dtype, self.sinks = float(scale), kv_cache_dtype, sinks
        self.window, self.softcap = sliding_window, logits_soft_cap or None
        self.shards = self._shards()


class LatensBackend(_Support, base.AttentionBackend):
    supported_kv_cache_dtypes: ClassVar = [*_PLAIN, *_layers.KV_FORMATS]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return "LATENS"

    @staticmethod
    def get_impl_cls() -> type:
        return PerHeadImpl

    @staticmethod
    def get_builder_cls() -> type:
        return _Builder

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        if not spec.kv_quant_mode.is_nvfp4:
            return spec
        return replace(spec, state_content_bytes=_layers.nvfp4_record_bytes(spec.head_size, spec.head_size_v))

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    supports_sliding_window = supports_per_head_quant_scales = supports_sink


@dataclass
class Decode(mla.MLACommonDecodeMetadata):
    step: Step


class _MLABuilder(Drafts, mla.MLACommonMetadataBuilder):
    _cudagraph_support = base.AttentionCGSupport.UNIFORM_BATCH
    query_len_support = mla.QueryLenSupport.VARLEN
    reorder_batch_threshold = MOST_ABSORBED

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs, supports_dcp_with_varlen=True)
        # MLA's heads already fill much of a tile, so sharing would seldom repay its cost in every layer.
        self._plans = Plans(share_prefixes=False)

    def _build_decode(
        self,
        block_table_tensor: Tensor,
        seq_lens_device: Tensor,
        query_start_loc_device: Tensor,
        query_start_loc_cpu: Tensor,
        dcp_tot_seq_lens_device: Tensor | None,
        **others: object,
    ) -> Decode:
        longest = int(query_start_loc_cpu.diff().max())
        # A shard is found from the whole lengths.
        lens = seq_lens_device if dcp_tot_seq_lens_device is None else dcp_tot_seq_lens_device
        step = Step(block_table_tensor, lens, query_start_loc_device, longest, self._plans)
        return Decode(block_table_tensor, lens, dcp_tot_seq_lens_device, step)


class LatentImpl(_ContextParallel, _layers.Latent, mla.MLACommonImpl):
    supports_pcp = False

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.supports_quant_query_input, self.shards = False, self._shards()
        for name in "qk_head_dim", "v_head_dim", "kv_lora_rank":
            if not takes_dim(options[name]):
                raise ValueError(f"LATENS_MLA: {name} must be a multiple of 16, got {options[name]}")
        passes = get_current_vllm_config().compilation_config.pass_config
        if getattr(passes, "fuse_rope_kvcache_cat_mla", False):
            passes.fuse_rope_kvcache_cat_mla = False
            logging.getLogger(__name__).warning(
                "LATENS_MLA writes the cache itself, so vLLM's fuse_rope_kvcache_cat_mla is turned off"
            )

    def fused_output_quant_supported(self, quant_key: object) -> bool:
        return False


class LatensMLABackend(_Support, mla.MLACommonBackend):
    supported_kv_cache_dtypes: ClassVar = [*_PLAIN, *_layers.MLA_FORMATS]

    @staticmethod
    def get_name() -> str:
        return "LATENS_MLA"

    @staticmethod
    def get_impl_cls() -> type:
        return LatentImpl

    @staticmethod
    def get_builder_cls() -> type:
        return _MLABuilder

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size in cls.get_supported_head_sizes()

    @classmethod
    def supports_device_cpu_query_lens_mismatch(cls) -> bool:
        return False
