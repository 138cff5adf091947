"""Writes each fuzzer's first inputs, in a folder of its name under the one given."""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import transformers

import wrapq

TESTS = Path(__file__).parents[1]
sys.path += [str(TESTS), str(TESTS / "onnx")]
import conftest  # noqa: E402
import graphs  # noqa: E402
import networks  # noqa: E402

STORED = TESTS / "stored"
# The ONNX fuzzer chooses what to do by the input's length.
ONNX_JOBS = 8
ROPES = [
    {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32},
    {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 64,
    },
]


def configs():
    for family in conftest.FAMILIES:
        yield conftest.build_model(family).config.to_json_string()
    for rope in ROPES:
        yield transformers.LlamaConfig(**conftest.SIZES, rope_parameters=rope).to_json_string()


def checkpoint():
    description = json.loads((STORED / "checkpoint-1/wrapq.json").read_text())
    tensors = (STORED / "checkpoint-1" / description["tensors"]).read_bytes()
    return (
        json.dumps(description | {"tensors": "tensors", "notes": description["notes"][:1]}).encode()
        + b"\0"
        + tensors
    )


def small_graphs():
    """With weights of a few bytes, so that most mutations meet the structure."""
    layer = """(float[N, T, 4] x, int64[N, T] ids) => (float[N, T, 4] y) {
        e = Gather(table, ids)  cut = Slice(e, start, end, axis)  s = Add(x, cut)  n = LayerNormalization(s, b, b)
        t = Transpose(w)  q = MatMul(n, t)  kt = Transpose<perm = [0, 2, 1]>(q)  d = MatMul(q, kt)  p = Softmax(d)
        bad = IsNaN(p)  g = Where(bad, half, p)  m = MatMul(g, n)  u = MatMul(m, w)  v = Add(u, b)
        r = Div(v, half)  f = Erf(r)  a = Add(f, half)  h = Mul(half, a)  y = Mul(v, h) }"""
    sizes = {"start": np.int64([0]), "end": np.int64([4]), "axis": np.int64([2])}
    b, w = graphs.normal(4), graphs.weight(4, 4)
    yield graphs.build(layer, table=graphs.weight(2, 16), w=w, b=b, half=np.float32(0.5), **sizes)
    convolutions = """(float[N, 4, 6, 6] x) => (float[N, 4] y) {
        c = Conv<pads = [0, 0, 0, 0], strides = [1, 1]>(x, k, b)  n = BatchNormalization(c, b, b, b, v)  r = Relu(n)
        d = Conv<auto_pad = "SAME_UPPER">(r, k2)  s = Add(d, r)  t = ConvTranspose(s, k)  p = GlobalAveragePool(t)
        f = Flatten(p)  y = Gemm<transB = 1>(f, w, b) }"""
    kernels = {"k": graphs.weight(4, 4, 1, 1), "k2": graphs.weight(4, 4, 1, 1, seed=1)}
    for opset in (9, 17):
        yield graphs.build(convolutions, opset, w=w, b=b, v=b * b, **kernels)
    loop = """(float[N, 4] x, int64 n, bool go) => (float[N, 4] y) { y = Loop(n, go, x) <
        body = each (int64 i, bool c, float[N, 4] h) => (bool d, float[N, 4] o) {
            d = Identity(c)  o = MatMul(h, w) }> }"""
    yield graphs.build(loop, w=w)
    called = graphs.build("(float[N, 4] x) => (float[N, 4] y) { y = own.Layer(x, w) }", w=w)
    called.opset_import.add(domain="own", version=1)
    function = '<domain: "own", opset_import: ["": 17]> Layer (a, b) => (c) { c = MatMul(a, b) }'
    called.functions.append(onnx.parser.parse_function(function))
    yield called


def onnx_files():
    models = [*small_graphs(), networks.branching()]
    with tempfile.TemporaryDirectory() as folder:
        for model, preset in ((models[0], "int8"), (models[0], "q4"), (models[2], "w8a8")):
            data = graphs.batches(1, 4, 6, 6) if preset == "w8a8" else None
            models.append(graphs.quantized(model, Path(folder), data, wrapq.Recipe(preset, steps=[])).model)
    for model in models:
        for padding in range(ONNX_JOBS):
            model.doc_string = " " * (padding + 1)
            yield model.SerializeToString()


def main(folder):
    seeds = {
        "safetensors": [
            (STORED / "logits.safetensors").read_bytes(),
            (STORED / "float/model.safetensors").read_bytes(),
        ],
        "config": configs(),
        "recipe": [
            (STORED / "recipe-1.json").read_text(),
            *(wrapq.Recipe(name, steps=[]).to_json() for name in wrapq.Recipe.presets()),
        ],
        "checkpoint": [checkpoint()],
        "onnx": onnx_files(),
    }
    for reader, inputs in seeds.items():
        Path(folder, reader).mkdir(parents=True, exist_ok=True)
        for index, seed in enumerate(inputs):
            Path(folder, reader, f"seed-{index}").write_bytes(
                seed.encode() if isinstance(seed, str) else seed
            )


if __name__ == "__main__":
    main(sys.argv[1])
