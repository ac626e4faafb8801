"""Peers' times from another run, for the card that they were recorded on and no other."""

DEVICE = "NVIDIA H100 80GB HBM3"
SOURCE = (
    "recorded on an H100 80GB HBM3 on 2026-12-25 with FlashMLA 9241ae3, FlashAttention-3 (FA3) "
    "0251105, FlashInfer 0.6.18, and PyTorch 2.11 with cuDNN 9.19 (unpaged)"
)

# µs per call of the fastest peers, on BF16 unless the row's name says otherwise.
_TIMES: dict[str, dict[str, float]] = {
    "mla-bf16-h16-32x32768": {"FlashMLA": 409, "FlashInfer": 409},
    "mla-bf16-h16-128x4096": {"FlashMLA": 208},
    "mla-bf16-h16-ragged": {"FlashMLA": 262},
    "mla-bf16-h16-1x131072": {"FA3": 72.4},
    "mla-bf16-h16-1x4096": {"FA3": 15.7},
    "mla-bf16-h64-64x8192": {"FlashInfer": 223},
    "mla-bf16-h128-128x4096": {"FlashMLA": 244},
    "mla-bf16-h128-q2-128x4096": {"FlashMLA": 443},
    "gqa-bf16-1x32768": {"cuDNN": 51.2, "FA3": 55.9},
    "gqa-bf16-64x4096": {"cuDNN": 353, "FA3": 362},
    "gqa-bf16-256x1024": {"cuDNN": 355, "FA3": 376},
    "plan-128x4096": {"FlashMLA": 37},
    "prefill-16x1024": {"cuDNN": 287, "FA3": 260},
    "prefill-4x4096": {"cuDNN": 902, "FA3": 776},
    "prefill-full-4x4096": {"cuDNN": 1593, "FA3": 1498},
    "prefill-1x16384": {"cuDNN": 3309, "FA3": 2839},
    "prefill-h128-d192-1x8192": {"cuDNN": 4345, "FA3": 3557},
    "chunk-bf16": {"FA3": 380},
    "mixed": {"FA3": 722},
    "shared-prefix": {"FA3": 1810},
    "msa-prefill-32768": {"dense FA3": 24193},
    "dsa-decode-fp8_block-h128-q2-128x32768": {"FlashMLA": 368},
    "dsa-prefill-h128-4096-of-8192": {"FlashMLA": 3623},
}


def times(name: str) -> dict[str, float]:
    return dict(_TIMES.get(name, {}))
