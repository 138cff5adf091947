"""A convolutional network, a transformer layer and an If, as small ONNX models, and data for them."""

import numpy as np
from graphs import batches, build, normal, weight
from onnx.numpy_helper import from_array

IMAGES = batches(2, 3, 24, 24)
TOKENS = batches(2, 24, 64)


def residual_network(spread=1.0):
    """A stem, a block with a projection, one without, and a head. Channels differ in size by `spread`."""
    text = """(float[N, 3, 24, 24] x) => (float[N, 10] y) {
        stem = Conv<pads = [1, 1, 1, 1]>(x, w0)  normed = BatchNormalization(stem, gain, shift, mean, variance)
        r0 = Relu(normed)  pooled = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(r0)
        c1 = Conv<auto_pad = "SAME_UPPER">(pooled, w1, b1)  r1 = Relu(c1)  c2 = Conv(r1, w2, b2)
        side = Conv(pooled, w3)  s1 = Add(side, c2)  block = Relu(s1)
        c4 = Conv<pads = [1, 1, 1, 1], group = 32>(block, w4, b2)  r4 = Clip(c4, zero, six)  c5 = Conv(r4, w5)
        s2 = Add(c5, block)  r5 = Relu(s2)  c6 = Conv<strides = [2, 2]>(r5, w6)  r6 = Relu(c6)
        mean6 = GlobalAveragePool(r6)  flat = Flatten(mean6)  y = Gemm(flat, w7, b7) }"""
    sizes = np.geomspace(1, spread, 16, dtype=np.float32)
    shapes = {
        "w0": (16, 3, 3, 3),
        "w2": (32, 16, 1, 1),
        "w4": (32, 1, 3, 3),
        "w5": (32, 32, 1, 1),
        "w6": (32, 32, 3, 3),
    }
    return build(
        text,
        **{name: weight(*shape) for name, shape in shapes.items()},
        w1=weight(16, 16, 3, 3) / sizes[:, None, None],
        w3=weight(32, 16, 1, 1, seed=1) / sizes[:, None, None],
        w7=weight(32, 10),
        gain=sizes,
        shift=normal(16) * sizes / 4,
        mean=normal(16, seed=1) / 4,
        variance=np.full(16, 0.8, np.float32),
        b1=normal(16) / 4,
        b2=normal(32) / 4,
        b7=normal(10) / 4,
        zero=np.float32(0),
        six=np.float32(6),
    )


def encoder_layer(outlier=1.0, sizes="N, T"):
    text = f"""(float[{sizes}, 64] x) => (float[{sizes}, 64] y) {{
        n1 = LayerNormalization(x, gain, shift)  q = MatMul(n1, wq)  k = MatMul(n1, wk)  v = MatMul(n1, wv)
        kt = Transpose<perm = [0, 2, 1]>(k)  dots = MatMul(q, kt)  scores = Mul(dots, eighth)  p = Softmax(scores)
        mixed = MatMul(p, v)  o = MatMul(mixed, wo)  ob = Add(o, b)  h = Add(x, ob)
        n2 = LayerNormalization(h, gain, shift)  up = MatMul(n2, wu)  ub = Add(up, bu)
        d = Div(ub, root)  e = Erf(d)  e1 = Add(e, one)  m = Mul(ub, e1)  act = Mul(m, half)
        down = MatMul(act, wd)  db = Add(down, b)  y = Add(h, db) }}"""
    gain = np.where(np.arange(64) % 32 == 5, outlier, 1).astype(np.float32)
    readers = {
        name: weight(64, 64, seed=seed) / gain[:, None] for seed, name in enumerate(["wq", "wk", "wv"])
    }
    numbers = {"eighth": 0.125, "root": np.sqrt(2), "one": 1, "half": 0.5}
    return build(
        text,
        **readers,
        **{name: np.float32(value) for name, value in numbers.items()},
        wo=weight(64, 64, seed=5),
        wu=weight(64, 256) / gain[:, None],
        wd=weight(256, 64),
        gain=gain,
        shift=normal(64) * gain,
        b=normal(64) / 4,
        bu=normal(256) / 4,
    )


def branching():
    text = """(float[N, 64] x, bool flag) => (float[N, 64] y) {
        y = If(flag) <
            then_branch = first () => (float[N, 64] a) { p = MatMul(x, outer)  a = MatMul(p, w) },
            else_branch = second () => (float[N, 64] a) { p = MatMul(x, outer)  t = Tanh(p)  a = MatMul(t, w) }> }"""
    model = build(text, outer=weight(64, 64))
    for seed, branch in enumerate(model.graph.node[0].attribute, 1):
        branch.g.initializer.append(from_array(weight(64, 64, seed=seed), "w"))
    return model
