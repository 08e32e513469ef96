"""Whether two ways of running a model give the same logits, up to rounding."""

import torch
from torch import Tensor

_EPSILON_OF_FORMAT = {"tf32": 2.0**-10, "bf16": 2.0**-7}


def widened(logits: Tensor) -> Tensor:
    """Return logits in float32 at least. Some devices have no float64."""
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


def _epsilon(dtype: torch.dtype, device: torch.device) -> float:
    """Return the rounding of a product's factors. In float32, torch may cut them short."""
    epsilon = torch.finfo(dtype).eps
    if dtype is not torch.float32:
        return epsilon
    if device.type != "cpu":  # where a convolution takes TF32 unasked
        return _EPSILON_OF_FORMAT["tf32"]
    products = getattr(torch.backends.mkldnn, "matmul", None)  # an older torch lacks it
    return _EPSILON_OF_FORMAT.get(getattr(products, "fp32_precision", "ieee"), epsilon)


def agree_up_to_rounding(logits: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    """Say whether rows of logits differ by no more than the rounding of a dtype explains."""
    logits, expected = widened(logits), widened(expected)
    eps = _epsilon(dtype, expected.device)
    spread = (expected - expected.mean(dim=-1, keepdim=True)).norm()
    rounding = eps**0.5 * spread + 2 * eps * expected.norm()
    return bool((logits - expected).norm() <= rounding)  # which NaN fails too


def most_tokens_agree(logits: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    """Say whether logits agree up to rounding for most tokens, and none is NaN.

    A first token often has massive activations that cancel in the last layers. In half precision
    its own logits are then mostly rounding error, which a fused model's float32 sums do not share.
    """
    pairs = zip(logits, expected, strict=True)
    agreeing = sum(agree_up_to_rounding(found, own, dtype) for found, own in pairs)
    return 2 * agreeing > len(expected) and not logits.isnan().any()
