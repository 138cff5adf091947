"""Opens exported files the way their users do."""

from collections import Counter

import onnx
import onnxruntime
import torch

import wrapq


class Exported:
    """A file that passed ONNX's full check, in ONNX Runtime with default options unless `optimize` is off."""

    def __init__(self, path, optimize=True):
        onnx.checker.check_model(path, full_check=True)
        self.path = path
        self.model = onnx.load(path, load_external_data=False)
        options = onnxruntime.SessionOptions()
        if not optimize:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        self.session = onnxruntime.InferenceSession(path, options)

    def __call__(self, **inputs):
        outputs = self.session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})
        names = [output.name for output in self.session.get_outputs()]
        return dict(zip(names, map(torch.from_numpy, outputs), strict=True))

    def shapes(self):
        values = [*self.model.graph.input, *self.model.graph.output]
        return {v.name: [d.dim_param or d.dim_value for d in v.type.tensor_type.shape.dim] for v in values}

    def ops(self):
        return Counter(node.op_type for node in self.model.graph.node)

    def initializers(self):
        return {tensor.name: tensor for tensor in self.model.graph.initializer}

    def kernels(self):
        """The ops that ONNX Runtime runs, once it has optimized the graph."""
        options = onnxruntime.SessionOptions()
        options.optimized_model_filepath = str(self.path.with_suffix(".optimized.onnx"))
        options.log_severity_level = 3
        onnxruntime.InferenceSession(self.path, options)
        return Counter(node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node)

    def integer_products(self):
        kernels = self.kernels()
        return sum(kernels[op] for op in ("MatMulIntegerToFloat", "QLinearMatMul", "DynamicQuantizeMatMul"))

    def decode(self, ids, mask=None, past=None):
        """One step of a text model. `past` is what the step before returned."""
        mask = torch.ones_like(ids) if mask is None else mask
        inputs = {
            "input_ids": ids,
            "attention_mask": mask,
            "position_ids": positions(mask)[:, -ids.shape[1] :],
        }
        for name, shape in self.shapes().items():
            if name.startswith("past_key_values"):
                empty = torch.zeros(len(ids), shape[1], 0, shape[3])
                inputs[name] = past[name.replace("past_key_values", "present")] if past else empty
        return self(**inputs)


def export(model, folder, *, optimize=True, **options):
    wrapq.export_onnx(model, folder / "model.onnx", **options)
    return Exported(folder / "model.onnx", optimize)


def positions(mask):
    return (mask.cumsum(-1) - 1).clamp(min=0)


def matching_share(expected, actual):
    """The share of rows, along the last axis, that agree to 60 dB.

    Runtimes add floats in different orders, so now and then a value rounds the other way, and its row moves by
    as much as quantization itself moves it. A wrong graph moves every row.
    """
    assert expected.shape == actual.shape
    error = (actual - expected).double().square().sum(-1)
    return float((error <= 1e-6 * expected.double().square().sum(-1)).double().mean())


def assert_same(expected, actual):
    """Most rows agree, and the rest differ by less than 30 dB in all."""
    assert matching_share(expected, actual) >= 0.6
    assert (actual - expected).double().square().sum() < 1e-3 * expected.double().square().sum()
