"""The formulas that the kernels rest on, on any device."""

import torch
import torch.nn.functional as F

from lightning_cosmos.kernels.cross_attention import text_lengths
from lightning_cosmos.kernels.gelu import ApproximateGelu


def test_the_approximate_gelu_is_far_closer_than_16_bits_can_show():
    x = torch.linspace(-30, 30, 60_001, requires_grad=True)
    ours, exact = ApproximateGelu.apply(x), F.gelu(x.double())
    assert ((ours - exact).abs() <= 1.2e-5 * x.abs()).all()
    slopes = [torch.autograd.grad(y.sum(), x)[0] for y in (ours, exact)]
    torch.testing.assert_close(*slopes, rtol=0, atol=1.2e-5)


def test_only_zeros_at_the_end_of_a_fixed_text_are_padding():
    text = torch.zeros(4, 5, 3)
    text[0], text[1, 2, 1], text[2, 3, 0] = 1.0, -1e-30, float("nan")
    assert text_lengths(text).tolist() == [5, 3, 4, 0]
    assert text_lengths(text.requires_grad_()).tolist() == [5, 5, 5, 5]
