import torch
from torch import Tensor

from ocrt_kernels.precision import widen, without_autocast


def reference(slots: Tensor, positions: Tensor, alpha: Tensor) -> tuple[Tensor, Tensor]:
    with without_autocast(slots):
        hidden = (widen(slots)[:, :, None] + widen(positions)).relu()  # [B,K,N,H]
        masks = (hidden @ widen(alpha)).softmax(dim=1)
        return torch.einsum("bkn,bknh->bnh", masks, hidden), masks
