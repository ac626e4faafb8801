from torch import Tensor

from latens._options import Options

# An argument typed `object` is checked by the extension, whose errors name it.

version: str
commit: str
architectures: list[int]

class FormatTraits:
    name: str
    dtype: str
    bits: int
    block: int
    scale_dtype: str
    keys_only: bool
    index_only: bool

formats: list[FormatTraits]

class Plan:
    @property
    def kernels(self) -> list[str]: ...
    @property
    def workspace(self) -> Tensor: ...

class Decoder:
    def __init__(self, network: object, caches: tuple[object, ...], method: str, chunk: int, /) -> None: ...
    def feed(self, ids: list[int], logits: Tensor | None, /) -> None: ...
    def observe(self, ids: list[int], heads: Tensor, /) -> None: ...
    def start(self, count: int, temperature: float, top_k: int, top_p: float, seed: int, /) -> None: ...
    def next(self) -> int: ...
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
def gather(
    cache: object, page_table: object, first_positions: object, kv_starts: object, a: Tensor, b: Tensor, /
) -> None: ...
def attention(
    q: object,
    cache: object,
    page_table: object,
    kv_lens: object,
    query_starts: object,
    plan: Options,
    call: Options,
    /,
) -> bool: ...
def varlen_attention(
    q: object,
    k: object,
    v: object,
    query_starts: object,
    kv_starts: object,
    plan: Options,
    call: Options,
    /,
) -> None: ...
def entry_attention(
    q: object, caches: tuple[object, ...], slots: tuple[object, ...], call: Options, backend: object, /
) -> bool: ...
def merge(outs: tuple[object, ...], lses: tuple[object, ...], out: Tensor, lse: object, /) -> None: ...
def plan(
    q: object,
    cache: object,
    page_table: object,
    kv_lens: object,
    query_starts: object,
    blocks: object,
    block_size: object,
    tokens: object,
    max_query_len: object,
    share_prefixes: object,
    plan: Options,
    /,
) -> Plan: ...
def update(plan: Plan, page_table: object, kv_lens: object, query_starts: object, /) -> None: ...
def run(plan: Plan, q: object, cache: object, call: Options, /) -> None: ...
def index_blocks(
    q: object,
    cache: object,
    batch: tuple[object, ...],
    block_size: object,
    choice: tuple[object, ...],
    backend: object,
    dtype: object,
    /,
) -> Tensor: ...
def index_tokens(
    q: object,
    weights: object,
    cache: object,
    batch: tuple[object, ...],
    choice: tuple[object, ...],
    backend: object,
    dtype: object,
    /,
) -> Tensor: ...
def topk(
    scores: object, k: object, lengths: object, keep_first: object, keep_last: object, dtype: object, /
) -> Tensor: ...
def rms_norm(x: object, gain: object, eps: object, residual: object, out: object, /) -> None: ...
def rope_append(
    cache: object, q: object, a: object, b: object, slots: object, method: object, rope: Options, /
) -> None: ...
def sample(
    logits: object,
    seeds: object,
    positions: object,
    temperature: object,
    top_k: object,
    top_p: object,
    out: Tensor,
    /,
) -> None: ...
def copy_pages(cache: object, sources: object, targets: object, /) -> None: ...
def check_quantized(matrix: object, /) -> None: ...
def quantize(x: object, out: object, method: object, global_scale_given: bool, /) -> None: ...
def dequantize(w: object, out: Tensor, /) -> None: ...
def linear(
    x: object, w: object, bias: object, activation: object, out: object, backend: object, /
) -> None: ...
