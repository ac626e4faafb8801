from typing import TypeAlias

from torch import Tensor

# An argument typed `object` is checked by the extension, whose errors name it.

version: str
commit: str
architectures: list[int]

# (causal, window, shard, splits, invariant, backend)
_PlanOptions: TypeAlias = tuple[object, object, object, object, object, object]
# (scale, softcap, sinks, tree_mask, q_scale, out, lse)
_CallOptions: TypeAlias = tuple[object, object, object, object, object, object, object]

class Plan:
    @property
    def kernels(self) -> list[str]: ...
    @property
    def workspace(self) -> Tensor: ...

def instruction_set() -> str: ...
def gpus() -> list[tuple[str, int, str | None]]: ...
def mla_record_bytes(format: object, latent_dim: object, rope_dim: object, /) -> int: ...
def check_cache(operation: str, cache: object, /) -> None: ...
def append(cache: object, a: object, b: object, slots: object, method: object, /) -> None: ...
def read(cache: object, slots: object, a: Tensor, b: Tensor, /) -> None: ...
def attention(
    q: object,
    cache: object,
    page_table: object,
    kv_lens: object,
    query_starts: object,
    plan: _PlanOptions,
    call: _CallOptions,
    /,
) -> None: ...
def varlen_attention(
    q: object,
    k: object,
    v: object,
    query_starts: object,
    kv_starts: object,
    plan: _PlanOptions,
    call: _CallOptions,
    /,
) -> None: ...
def merge(outs: tuple[object, ...], lses: tuple[object, ...], out: Tensor, lse: Tensor, /) -> None: ...
def plan(
    q: object,
    cache: object,
    page_table: object,
    kv_lens: object,
    query_starts: object,
    max_query_len: object,
    plan: _PlanOptions,
    /,
) -> Plan: ...
def update(plan: Plan, page_table: object, kv_lens: object, query_starts: object, /) -> None: ...
def run(plan: Plan, q: object, cache: object, call: _CallOptions, /) -> None: ...
