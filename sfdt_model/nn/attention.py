"""MViT's pooling attention. Feature maps are N x H x W x C throughout, which avoids transposing copies."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .layers import create_layer_norm, to_nchw, to_nhwc

HEAD_WIDTH_MULTIPLE = 8  # required by CUDA's fused attention kernels


class HeadPool(nn.Module):
    """A depthwise convolution that all heads share, then a LayerNorm. Returns N x H x W x heads x channels."""

    def __init__(self, head_width: int, heads: int, stride: int):
        super().__init__()
        self.heads = heads
        self.conv = nn.Conv2d(head_width, head_width, 3, stride, padding=1, groups=head_width, bias=False)
        self.norm = create_layer_norm(head_width)

    def forward(self, grid: Tensor) -> Tensor:
        if grid.is_cpu and self.conv.stride != (1, 1):
            # oneDNN has no fast bf16 kernel for this gradient: fp32 is several times faster.
            with torch.autocast("cpu", enabled=False):
                pooled = self._convolve(grid.float()).to(grid.dtype)
        else:
            pooled = self._convolve(grid)
        return self.norm(pooled.unflatten(-1, (self.heads, -1)))

    def _convolve(self, grid: Tensor) -> Tensor:
        # Repeating the small kernel is cheaper than moving the heads into the batch dimension.
        kernel = self.conv.weight.repeat(self.heads, 1, 1, 1)
        return to_nhwc(F.conv2d(to_nchw(grid), kernel, None, self.conv.stride, padding=1, groups=len(kernel)))


class RelativePositions(nn.Module):
    """Extends queries and keys so that their dot product includes the learned row and column biases.

    A query is extended by its bias for every key row and column, and a key by its one-hot row and column.
    Fused attention then requires no mask and stores no queries x keys matrix, at the cost of wider heads.
    """

    offsets: Tensor
    key_codes: Tensor

    def __init__(self, head_width: int, query_size: int, key_size: int):
        super().__init__()
        size = max(query_size, key_size)
        self.rows = nn.Parameter(nn.init.trunc_normal_(torch.empty(2 * size - 1, head_width), std=0.02))
        self.columns = nn.Parameter(nn.init.trunc_normal_(torch.empty(2 * size - 1, head_width), std=0.02))
        self.padding = -(head_width + 2 * key_size) % HEAD_WIDTH_MULTIPLE

        query_offsets = torch.arange(query_size) * (size // query_size)
        key_offsets = torch.arange(key_size).flip(0) * (size // key_size)
        self.register_buffer("offsets", query_offsets[:, None] + key_offsets, persistent=False)

        one_hot = torch.eye(key_size)
        codes = torch.cat(torch.broadcast_tensors(one_hot[:, None], one_hot[None]), dim=-1)
        self.register_buffer("key_codes", F.pad(codes, (0, self.padding))[:, :, None], persistent=False)

    def extend_query(self, query: Tensor, scale: float) -> Tensor:
        row_bias = torch.einsum("nyxhc,ykc->nyxhk", query, self.rows[self.offsets])
        column_bias = torch.einsum("nyxhc,xkc->nyxhk", query, self.columns[self.offsets])
        padding = row_bias.new_zeros(*query.shape[:-1], self.padding)
        return torch.cat([(query * scale).to(row_bias.dtype), row_bias, column_bias, padding], dim=-1)

    def extend_key(self, key: Tensor) -> Tensor:
        return torch.cat([key, self.key_codes.to(key.dtype).expand(*key.shape[:-1], -1)], dim=-1)


class PoolingAttention(nn.Module):
    """Attention over pooled queries, keys and values. `improved` adds relative positions and residual pooling."""

    def __init__(
        self, in_width: int, width: int, heads: int, size: int, q_stride: int, kv_stride: int, improved: bool
    ):
        super().__init__()
        self.head_width = width // heads
        self.qkv = nn.Linear(in_width, 3 * width)
        self.pool_q = HeadPool(self.head_width, heads, q_stride)
        self.pool_k = HeadPool(self.head_width, heads, kv_stride)
        self.pool_v = HeadPool(self.head_width, heads, kv_stride)
        self.positions = (
            RelativePositions(self.head_width, size // q_stride, size // kv_stride) if improved else None
        )
        self.project = nn.Linear(width, width)

    def forward(self, grid: Tensor) -> Tensor:
        # Three matrix products instead of one, so that each convolution gets a contiguous input.
        pools = (self.pool_q, self.pool_k, self.pool_v)
        projections = zip(pools, self.qkv.weight.chunk(3), self.qkv.bias.chunk(3), strict=True)
        query, key, value = (pool(F.linear(grid, weight, bias)) for pool, weight, bias in projections)
        scale = self.head_width**-0.5
        if self.positions is None:
            return self.project(_compute_attention(query, key, value, scale).flatten(-2))

        wide_query, wide_key = self.positions.extend_query(query, scale), self.positions.extend_key(key)
        wide_value = F.pad(value, (0, wide_key.shape[-1] - self.head_width))
        attended = _compute_attention(wide_query, wide_key, wide_value, scale=1.0)[..., : self.head_width]
        return self.project((attended + query).flatten(-2))


def _compute_attention(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    q, k, v = (grid.flatten(1, 2).transpose(1, 2) for grid in (query, key, value))
    attended = F.scaled_dot_product_attention(q, k, v, scale=scale)
    return attended.transpose(1, 2).unflatten(1, query.shape[1:3])
