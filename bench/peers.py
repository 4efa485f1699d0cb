"""The GPU peers, at their best settings. They take CuPy arrays and are imported only when called."""

import math

from bench.table import timed


def tensors(*arrays, scale=1.0, double=False):
    """Return CuPy arrays as scaled PyTorch tensors, float32 unless ``double``. Do this before starting the clock."""
    import torch

    return [torch.from_dlpack(array * scale).to(torch.float64 if double else torch.float32) for array in arrays]


def squared_distances(queries, points):
    from pykeops.torch import LazyTensor

    return LazyTensor(queries[:, None]).sqdist(LazyTensor(points[None]))


def keops_seconds(formula):
    """Time a KeOps sum over the points, in the better of its two schemes where there are few queries."""
    schemes = ["GPU_1D", "GPU_2D"] if formula.shape[0] < 2**15 else ["GPU_1D"]
    return min(timed(lambda scheme=scheme: formula.sum(1, backend=scheme), "cuda", budget=0.2)[0] for scheme in schemes)


def keops(queries, points, h, y=None, kernel="gaussian", double=False):
    """Return KeOps' time for the sum, and with ``y`` for numerator and denominator together."""
    import torch
    from pykeops.torch import LazyTensor

    scale = (math.sqrt(0.5) if kernel == "gaussian" else 1) / h
    squares = squared_distances(*tensors(queries, points, scale=scale, double=double))
    weights = (-squares).exp() if kernel == "gaussian" else (1 - squares).relu()
    if y is not None:
        [y] = tensors(y, double=double)
        weights = weights * LazyTensor(torch.stack([torch.ones_like(y), y], 1)[None])
    return keops_seconds(weights)


def keops_scan(points, y, widths):
    """Return KeOps' time for numerator and denominator at every bandwidth, in one pass."""
    from pykeops.torch import LazyTensor

    points, y = tensors(points, y)
    weights = (squared_distances(points, points) * LazyTensor(points.new_tensor(-0.5 / widths**2))).exp()
    return keops_seconds(weights.concat(weights * LazyTensor(y[None, :, None])))


def pytorch(queries, points, h, y=None):
    """Return PyTorch's time for the Gaussian sum by matrix products, 4,096 queries at a time."""
    import torch

    queries, points = tensors(queries, points, scale=math.sqrt(0.5) / h)
    columns = None if y is None else torch.stack([*tensors(y), points.new_ones(len(y))], 1)

    def call():
        squares, parts = (points * points).sum(1), []
        for q in queries.split(4096):
            weights = torch.addmm(-squares, q, points.T, alpha=2).sub_((q * q).sum(1, keepdim=True)).exp_()
            parts.append(weights.sum(1) if columns is None else weights @ columns)
        return torch.cat(parts)

    return timed(call, "cuda", budget=0.2)[0]
