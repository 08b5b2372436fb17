import math

from tests.support import require_module

torch = require_module("torch")

from sfdt_model.nn.cmf import CMF  # noqa: E402


def test_cmf_equals_the_formula():
    cmf, spatial, frequency = CMF(8), torch.randn(2, 8, 3, 3), torch.randn(2, 8, 3, 3)
    q, k, v = cmf.query(spatial).flatten(2), cmf.key(frequency).flatten(2), cmf.value(frequency).flatten(2)
    attended = torch.einsum("npq,ncq->ncp", (q.mT @ k / math.sqrt(8)).softmax(dim=-1), v)
    torch.testing.assert_close(cmf(spatial, frequency), spatial + cmf.merge(attended.reshape(2, 8, 3, 3)))
