"""One attention over a sample's own tokens and its text, whose padding is left out.

Queries are (B, S, H, E). The tokens' keys and values are (B, S, G, E) and the text's (B, L, G, E), where H / G heads
share each of the G. From `lengths` (B,) on, a sample's text is padding.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


def attend_jointly(q: Tensor, k: Tensor, v: Tensor, text_k: Tensor, text_v: Tensor, lengths: Tensor) -> Tensor:
    # With a mask, not all of torch's fused kernels share heads, and its plain one would keep every score.
    k, v = (torch.cat(pair, 1).repeat_interleave(q.shape[2] // k.shape[2], 2) for pair in ((k, text_k), (v, text_v)))
    is_real = torch.arange(k.shape[1], device=q.device) < k.shape[1] - text_k.shape[1] + lengths[:, None, None, None]
    return F.scaled_dot_product_attention(*(each.transpose(1, 2) for each in (q, k, v)), is_real).transpose(1, 2)
