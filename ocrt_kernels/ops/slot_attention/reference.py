from torch import Tensor

from ocrt_kernels.precision import widen, without_autocast


def reference(
    q: Tensor, k: Tensor, v: Tensor | None, scale: float, eps: float
) -> tuple[Tensor, Tensor]:
    with without_autocast(q):
        k = widen(k)
        attention = (widen(q) @ k.mT * scale).softmax(dim=1)  # [B,K,N]
        weights = attention + eps
        weights = weights / weights.sum(dim=2, keepdim=True)
        return weights @ (k if v is None else widen(v)), attention
