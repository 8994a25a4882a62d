import torch
import torch.nn.functional as F
from torch import Tensor

from ocrt_kernels.precision import widen


def reference(features: Tensor, masks: Tensor, importance: Tensor, top_k: int) -> Tensor:
    kept = importance.argsort(dim=1, descending=True, stable=True)[:, :top_k]
    gate = widen(masks).take_along_dim(kept[:, :, None, None], dim=1).sum(dim=1, keepdim=True)
    gate = gate * torch.where(importance.isnan().any(dim=1), torch.nan, 1)[:, None, None, None]
    return features * F.interpolate(gate, features.shape[2:], mode="bilinear", align_corners=False)
