"""Partial results for tests, and the check of their merge."""

import torch

from support import reference


def partials(device, parts, dim=64, dtype=torch.float32, tokens=5):
    generator = torch.Generator(device).manual_seed(parts)
    outs = torch.randn(parts, tokens, 3, dim, generator=generator, device=device).to(dtype)
    return outs, 3 * torch.randn(parts, tokens, 3, generator=generator, device=device)


def assert_merged(out, lse, outs, lses):
    """Each element is the float64 one rounded, give or take float32's arithmetic."""
    expected_out, expected_lse = reference.merge(outs, lses)
    torch.testing.assert_close(out.double(), expected_out, rtol=torch.finfo(out.dtype).eps / 2, atol=1e-4)
    torch.testing.assert_close(lse.double(), expected_lse, rtol=1e-5, atol=1e-5)
