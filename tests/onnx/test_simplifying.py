"""Float parts of a file that ONNX Runtime would run slowly as their exporter spelled them."""

import numpy as np
import pytest
from graphs import batches, build, normal, quantized, weight

ATTENTION = """(float[N, 8, 64] x, bool[N, 8, 8] visible) => (float[N, 8, 64] y) {{
    q = MatMul(x, w)  k = Transpose<perm = [0, 2, 1]>(x)  scores = MatMul(q, k)
    shape = Shape(scores)  everywhere = Expand(yes, shape)  mask = Where({condition}, zero, fill)
    masked = Add(scores, mask)  p = Softmax(masked)  lost = IsNaN(p)  guarded = Where(lost, zero, p)
    y = MatMul(guarded, x) }}"""


@pytest.mark.parametrize(
    ("condition", "fill", "wheres"),
    [("everywhere", -np.inf, 1), ("visible", np.finfo(np.float32).min, 1), ("visible", -np.inf, 2)],
)
def test_the_guard_against_nan_goes_only_where_it_does_nothing(condition, fill, wheres, tmp_path):
    constants = {
        "w": weight(64, 64) / 8,
        "yes": np.bool_(True),
        "zero": np.float32(0),
        "fill": np.float32(fill),
    }
    visible = normal(2, 8, 8) > 0
    visible[0, 3] = False
    data = [batch | {"visible": visible} for batch in batches(2, 8, 64)]
    result = quantized(build(ATTENTION.format(condition=condition), **constants), tmp_path, data)
    assert result.ops()["Where"] == wheres
    assert result.sqnr(data[0]) > 30


def test_the_runtime_fuses_gelu_as_torch_exports_it(tmp_path):
    text = """(float[N, 8, 64] x) => (float[N, 8, 64] y) { u = MatMul(x, w)  d = Div(u, root)  e = Erf(d)
        s = Add(e, one)  h = Mul(half, s)  g = Mul(u, h)  y = MatMul(g, w2) }"""
    numbers = {"root": np.float32(np.sqrt(2)), "one": np.float32(1), "half": np.float32(0.5)}
    data = batches(2, 8, 64)
    result = quantized(build(text, w=weight(64, 64), w2=weight(64, 64, seed=1), **numbers), tmp_path, data)
    assert result.kernels()["Erf"] == 0
    assert result.ops()["Erf"] == 1
    assert result.sqnr(data[0]) > 30
