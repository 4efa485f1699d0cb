"""Results that PyTorch can differentiate in their queries."""

import sys
from collections.abc import Callable
from typing import Any

from gpukde.names import needs_gradient


def differentiable(X: Any, value: Callable[[Any], Any], slopes: Callable[[Any, Any], Any]) -> Any:
    """Return ``value(X)``. If X needs a gradient, ``slopes(X, value)`` gives (m, d) or (m, C, d) ones for ``backward``.

    They are found at once, so that a model without them refuses here. There is no second derivative.
    """
    if not needs_gradient(X):
        return value(X)
    torch, plain = sys.modules["torch"], X.detach()
    result = value(plain)
    # A factor, an empty window and a density of zero have no slope.
    found = torch.nan_to_num(slopes(plain, result), nan=0.0)

    class Smoothed(torch.autograd.Function):  # type: ignore[name-defined]
        @staticmethod
        def forward(context: Any, queries: Any) -> Any:
            return result.clone()

        @staticmethod
        def backward(context: Any, upstream: Any) -> Any:
            if torch.is_grad_enabled():
                raise RuntimeError("gpukde gives first derivatives only, so create_graph=True cannot be used.")
            parts = upstream[..., None] * found
            return (parts.sum(dim=1) if parts.ndim == 3 else parts).reshape(X.shape).to(X.dtype)

    return Smoothed.apply(X)
