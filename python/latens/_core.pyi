from torch import Tensor

# An argument typed `object` is checked by the extension, whose errors name it.

version: str
commit: str
architectures: list[int]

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
    scale: object,
    causal: object,
    splits: object,
    invariant: object,
    backend: object,
    out: object,
    lse: object,
    /,
) -> None: ...
def merge(outs: tuple[object, ...], lses: tuple[object, ...], out: Tensor, lse: Tensor, /) -> None: ...
def plan(
    q: object,
    cache: object,
    page_table: object,
    kv_lens: object,
    query_starts: object,
    causal: object,
    max_query_len: object,
    splits: object,
    invariant: object,
    backend: object,
    /,
) -> Plan: ...
def update(plan: Plan, page_table: object, kv_lens: object, query_starts: object, /) -> None: ...
def run(plan: Plan, q: object, cache: object, scale: object, out: object, lse: object, /) -> None: ...
