import math

import pytest

from tests.support import require_module

torch = require_module("torch")

from sfdt_model.nn.attention import PoolingAttention  # noqa: E402


@pytest.mark.parametrize("improved", [True, False])
@pytest.mark.parametrize(("q_stride", "kv_stride"), [(1, 1), (2, 1), (1, 4), (2, 2)])
def test_fused_attention_equals_the_formula(improved, q_stride, kv_stride):
    heads, width = 2, 6
    attention = PoolingAttention(
        5, heads * width, heads, size=8, q_stride=q_stride, kv_stride=kv_stride, improved=improved
    )
    for parameter in attention.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    grid = torch.randn(1, 8, 8, 5)

    parts = attention.qkv(grid[0]).view(8, 8, 3, heads, width).permute(2, 3, 4, 0, 1)
    pools = (attention.pool_q, attention.pool_k, attention.pool_v)
    q, k, v = (
        pool.norm(pool.conv(part).permute(0, 2, 3, 1)) for pool, part in zip(pools, parts, strict=True)
    )
    logits = torch.einsum("hyxc,hijc->hyxij", q, k) / math.sqrt(width)
    query_size, key_size = q.shape[1], k.shape[1]
    if improved:
        query_offsets = torch.arange(query_size) * max(key_size / query_size, 1)
        key_offsets = (key_size - 1 - torch.arange(key_size)) * max(query_size / key_size, 1)
        offsets = (query_offsets[:, None] + key_offsets).long()
        logits += torch.einsum("hyxc,yic->hyxi", q, attention.positions.rows[offsets])[..., None]
        logits += torch.einsum("hyxc,xjc->hyxj", q, attention.positions.columns[offsets])[..., None, :]
    attended = logits.flatten(3).softmax(dim=-1) @ v.flatten(1, 2)[:, None] + improved * q
    expected = attention.project(attended.permute(1, 2, 0, 3).flatten(2))
    torch.testing.assert_close(attention(grid)[0], expected, atol=1e-4, rtol=1e-4)
