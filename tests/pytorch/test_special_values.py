"""NaN, infinities and signed zeros in torch's operators."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import inf, nan

import jitnn
from tests.pytorch.harness import Function, assert_same


def run(function, *inputs, device):
    return jitnn.compile(Function(function), *inputs, device=device)(*inputs)


def test_a_distance_of_order_zero_keeps_nan(device):
    def distances(x):
        return torch.cdist(x, x, 0), F.pdist(x, 0)

    x = torch.tensor([[1, nan], [inf, 2], [1, 2], [1, 0.5]])

    assert_same(run(distances, x, device=device), distances(x))


def test_a_search_puts_nan_after_every_number(device):
    """NumPy decides, since eager mode's result depends on whether its bisection meets the NaN."""

    def search(edges, x):
        return [torch.searchsorted(edges, x, side=side) for side in ("left", "right")]

    edges, x = torch.tensor([0, 1, 2, nan, nan]), torch.tensor([-1, 1, 2, 3, inf])

    for found, side in zip(run(search, edges, x, device=device), ("left", "right"), strict=True):
        assert found.tolist() == np.searchsorted(edges.numpy(), x.numpy(), side).tolist()


def test_the_sign_of_a_zero(device):
    def reciprocals(a, b):
        return 1 / (a % b), 1 / (a // b), 1 / a.sign()

    a, b = torch.cartesian_prod(torch.tensor([0, -0.0, 1, -1, 3, -3]), torch.tensor([3, -3.0])).T
    a, b = a.contiguous(), b.contiguous()

    assert_same(run(reciprocals, a, b, device=device), reciprocals(a, b))
