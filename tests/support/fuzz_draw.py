"""Random sizes, layouts and shapes, for fuzz.py."""

import math
import random

import torch

from support.cases import KV_FORMATS, MLA_FORMATS, gqa, mla, query_dtypes
from support.matrices import BLOCKS

SCALED = {"fp8", "nvfp4"}


class Draw(random.Random):
    """A seed's choices. Most are the same on every device."""

    def __new__(cls, seed, backend):
        return super().__new__(cls, seed)  # Python 3.10's takes no second argument

    def __init__(self, seed, backend):
        super().__init__(seed)
        self.number, self.backend = seed, backend
        self.cpu_only = self.chance(0.25) and backend.device == "cpu"  # odd dimensions and float32
        self.room = 16 if self.chance(0.02) else 1  # a few cases are large
        torch.manual_seed(seed)

    def chance(self, probability):
        return self.random() < probability

    def budget(self, usual):
        return int(usual * self.room)

    def one(self, *choices):
        return self.choice(choices)

    def size(self, most, least=1):
        """Log-uniform, and often next to a tile's edge."""
        size = int(math.exp(self.uniform(math.log(least + 1), math.log(most + 2)))) - 1
        if size > 8 and self.chance(0.4):
            tile = self.choice([tile for tile in (8, 16, 64, 128, 256) if tile <= size])
            size = size // tile * tile + self.one(-1, 0, 0, 1)
        return min(max(size, least), most)

    def dim(self, most, multiple=1):
        multiple = multiple if self.cpu_only else max(multiple, 16)
        return multiple * self.size(most // multiple)

    def page(self):
        return self.one(1, 16, 16, 32, 64, 64, 128, 256, self.size(100))

    def dtype(self, format):
        return torch.float32 if self.cpu_only and self.chance(0.4) else self.choice(query_dtypes(format))

    def scale(self, count=1):
        """A global scale, as a float, or a tensor of one value or `count`."""
        scales = 2 ** (4 * torch.rand(self.one(1, count)) - 2)
        return self.one(1.0, float(scales[0]), scales)

    def scales(self, shape):
        return [self.scale(shape.kv_heads) if shape.format in SCALED else 1.0 for _ in "kv"]

    def strided(self, tensor, probability=0.3, aligned=False):
        """A copy, perhaps with its leading axes in another order, inside a buffer of 0xFF."""
        if tensor is None or not self.chance(probability):
            return tensor
        unit = 1 if self.chance(0.25) and not aligned else 16 // tensor.itemsize
        *leading, last = tensor.shape
        order = [*self.sample(range(len(leading)), len(leading)), len(leading)]
        before = unit * self.randrange(3)
        sizes = [*(n + self.randrange(2) for n in leading), before + last + unit * self.randint(1, 2)]
        buffer = torch.empty([sizes[axis] for axis in order], dtype=tensor.dtype)
        buffer.view(torch.uint8).fill_(0xFF)
        view = buffer.permute([order.index(axis) for axis in range(tensor.ndim)])
        return view[(*map(slice, leading), slice(before, before + last))].copy_(tensor)

    def restride(self, holder, names):
        if self.chance(0.25):
            holds_floats = holder.format == "fp8_block"  # among its bytes
            for name in names:
                setattr(holder, name, self.strided(getattr(holder, name), 0.7, holds_floats))
        return holder

    def output(self, shape, dtype, probability=0.5):
        out = torch.empty(shape, dtype=dtype)
        torch.empty(0, dtype=torch.uint8).set_(out.untyped_storage()).fill_(0xFF)
        return self.strided(out, probability)

    def mla_shape(self, most_heads=128):
        format = self.choice(MLA_FORMATS + ["fp32"] * self.cpu_only)
        latent, rope = self.one(*[(512, 64)] * 4, (512, 0), (256, 64))
        if self.chance(0.3):
            latent = self.dim(512, {"nvfp4": 64, "fp8_block": 128}.get(format, 1))
            rope = self.one(0, self.dim(64))
        heads = min(self.one(8, 16, 16, 32, 64, 128, self.size(130), self.size(130)), most_heads)
        return mla(format, heads, page=self.page(), dtype=self.dtype(format), latent=latent, rope=rope)

    def gqa_shape(self, formats=KV_FORMATS):
        format = self.choice(formats + ["fp32"] * self.cpu_only)
        dims = self.one((64, 64), (128, 128), (128, 128), (256, 256), (192, 128), (192, 192), (512, 512))
        if self.chance(0.3):
            dims = [self.dim(576, BLOCKS.get(format, 1)) for _ in "kv"]
        kv_heads, group = self.size(self.one(2, 8)), self.size(self.one(4, 20))
        options = {"page": self.page(), "dtype": self.dtype(format), "v_dim": dims[1]}
        return gqa(format, kv_heads * group, kv_heads, dims[0], **options)

    def lengths(self, shape, key_cost=1):
        """(kv_lens, query_lens) whose reference is cheap. Uniform query_lens are an int."""
        width = shape.key_dim + shape.value_dim * (not shape.mla)
        most_queries, most_keys = self.one(1, 1, 4, 20, 600, 600), 8000
        while most_keys > 60:
            requests = self.size(self.one(4, 4, 70), self.one(0, *[1] * 9))
            query_lens = [self.size(most_queries, self.one(0, 1, most_queries // 6)) for _ in range(requests)]
            uniform = requests > 0 and query_lens[0] > 0 and self.chance(0.3)
            query_lens = query_lens[:1] * requests if uniform else query_lens
            kv_lens = [self.one(0, n, n) + self.size(most_keys, self.one(0, 0, 60)) for n in query_lens]
            values = sum(kv_lens) * shape.kv_heads * width * key_cost + sum(query_lens) * shape.heads * width
            products = sum(n * keys for n, keys in zip(query_lens, kv_lens, strict=True)) * shape.heads
            if values + products * (1 + width / 200) < self.budget(1_200_000):
                return kv_lens, query_lens[0] if uniform else query_lens
            most_queries, most_keys = max(most_queries * 7 // 8, 1), most_keys * 3 // 4
        return [self.size(70)], 1
