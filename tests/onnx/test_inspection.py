"""inspect, diff and recover_recipe, on our files and on those of ONNX Runtime's quantizer."""

import json

import numpy as np
import onnx
import pytest
from graphs import all_nodes, batches, build, mlp, normal, quantized, saved, weight
from networks import IMAGES, TOKENS, encoder_layer, residual_network
from onnxruntime import quantization as ort

import wrapq
from wrapq.cli import main

ROWS = batches(512, 64)
NETWORKS = {"mlp": (mlp, ROWS), "encoder": (encoder_layer, TOKENS), "residual": (residual_network, IMAGES)}
UNSIGNED = {"activation_type": ort.QuantType.QUInt8, "per_channel": True}
SYMMETRIC = {"extra_options": {"ActivationSymmetric": True, "QuantizeBias": False}}


class Reader(ort.CalibrationDataReader):
    def __init__(self, data):
        self.batches = iter(data)

    def get_next(self):
        return next(self.batches, None)


def foreign(model, folder, data, **options):
    """The float file, with its batch norms folded as that tool asks, and what the tool makes of it."""
    source = folder / "prepared.onnx"
    ort.quant_pre_process(saved(model, folder), source, skip_symbolic_shape=True)
    ort.quantize_static(source, folder / "foreign.onnx", Reader(data), **options)
    return source, folder / "foreign.onnx"


def ours(model, folder, name, data, **changes):
    (folder / name).mkdir()
    return quantized(model, folder / name, data, wrapq.Recipe(**{"steps": [], **changes})).path


def test_tensors_are_grouped_by_what_they_sit_on(tmp_path):
    found = wrapq.inspect(ours(encoder_layer(), tmp_path, "a", TOKENS, target="tensorrt"))
    assert found.summary == "6 weights, 2 LayerNorm outputs, 1 attention output, 1 GELU output"
    assert (found.quantize_nodes, found.dequantize_nodes, found.float_layers) == (4, 10, [])
    assert {(t.type, t.granularity, t.symmetric) for t in found.tensors} == {
        ("INT8", "channel", True),
        ("INT8", "tensor", True),
    }
    assert found.problems["tensorrt"] == []
    assert found.recipe == wrapq.Recipe(target="tensorrt", steps=[])


def test_what_steps_add_hides_nothing(tmp_path):
    text = "(float[N, 64] x) => (float[N, 2048] y) { t = Elu(x)  y = MatMul(t, w) }"
    spikes = [{"x": 1 + np.abs(batch["x"]) ** 3} for batch in ROWS]
    path = ours(build(text, w=weight(64, 2048)), tmp_path, "a", spikes, steps=["smooth", "hadamard"])
    assert sum(node.op_type == "MatMul" for node in onnx.load(path).graph.node) == 2
    found = wrapq.inspect(path)
    assert (found.groups, found.float_layers) == ({"Elu outputs": 1, "weights": 1}, [])


def test_a_spelled_out_norm_and_a_gate_are_known(tmp_path):
    text = """(int64[N] ids) => (float[N, 64] y) {
        x = Gather(table, ids)  square = Mul(x, x)  mean = ReduceMean<axes = [-1]>(square)  safe = Add(mean, tiny)
        root = Sqrt(safe)  unit = Div(x, root)  n = Mul(gain, unit)  g = MatMul(n, w1)  s = Sigmoid(g)
        silu = Mul(g, s)  up = MatMul(n, w2)  gated = Mul(silu, up)  y = MatMul(gated, w3) }"""
    weights = {f"w{seed}": weight(64, 64, seed=seed) for seed in (1, 2, 3)}
    model = build(text, table=normal(9, 64), tiny=np.float32(1e-6), gain=normal(64), **weights)
    found = wrapq.inspect(ours(model, tmp_path, "a", [{"ids": np.arange(9)}], skip=["up"]))
    assert found.groups == {"weights": 2, "tables": 1, "RMSNorm outputs": 1, "gated SiLU outputs": 1}
    assert found.float_layers == ["/up/MatMul"]


@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.parametrize("target", ["onnxruntime", "tensorrt"])
def test_our_files_have_no_problem_on_their_target_only(network, target, tmp_path):
    make, data = NETWORKS[network]
    problems = wrapq.inspect(ours(make(), tmp_path, "a", data, target=target)).problems
    assert {name for name, lines in problems.items() if not lines} == {target}


def test_a_foreign_files_problems_are_named(tmp_path):
    only_inputs = {
        "op_types_to_quantize": ["MatMul"],
        "extra_options": {"OpTypesToExcludeOutputQuantization": ["MatMul"]},
    }
    problems = wrapq.inspect(foreign(encoder_layer(), tmp_path, TOKENS, **only_inputs)[1]).problems
    assert (
        "An int8 input that several nodes read leaves them in float on x86: '/q/MatMul' and 2 more"
        in problems["onnxruntime"]
    )
    assert any("saturate" in line for line in problems["onnxruntime"])
    assert any("no zero point but 0" in line for line in problems["tensorrt"])


def test_integer_operators_are_read_too(tmp_path):
    source, operators = foreign(
        residual_network(), tmp_path, IMAGES, quant_format=ort.QuantFormat.QOperator, **UNSIGNED
    )
    found = wrapq.inspect(operators)
    assert (found.groups["weights"], found.float_layers) == (8, [])
    assert any("no QLinearConv" in line for line in found.problems["tensorrt"])
    ort.quantize_dynamic(saved(encoder_layer(), tmp_path), source)
    found = wrapq.inspect(source)
    assert found.summary == "6 weights, 2 LayerNorm outputs, 1 attention output, 1 GELU output"
    assert sum(tensor.dynamic for tensor in found.tensors) == 4


def test_a_float_file_has_nothing_to_recover(tmp_path):
    found = wrapq.inspect(saved(mlp(), tmp_path))
    assert (found.tensors, found.recipe, len(found.float_layers)) == ([], None, 2)
    with pytest.raises(wrapq.Error, match="is not quantized"):
        wrapq.recover_recipe(tmp_path / "float.onnx")


def test_diff_matches_by_structure(tmp_path):
    renamed = encoder_layer()
    nodes = list(renamed.graph.node)
    nodes[1:4] = nodes[3:0:-1]
    reordered = [onnx.NodeProto.FromString(node.SerializeToString()) for node in nodes]
    renamed.graph.ClearField("node")
    renamed.graph.node.extend(reordered)
    for index, node in enumerate(all_nodes(renamed.graph)):
        node.name = f"n{index}"
    first = ours(encoder_layer(), tmp_path, "a", TOKENS)
    same = wrapq.diff(first, ours(renamed, tmp_path, "b", TOKENS))
    assert (same.same_layout, same.matched, same.scales, same.forms) == (True, 12, [], [])

    changed = wrapq.diff(
        first, ours(renamed, tmp_path, "c", TOKENS, skip=["n1"], overrides={"n5.input_quantizer": "uint8"})
    )
    assert [(entry.place, entry.second) for entry in changed.layout] == [
        ("the weight of v", "float"),
        ("the input of v", "float"),
        ("input 0 of n5", "UINT8 per tensor"),
    ]


def test_diff_ranks_the_scales(tmp_path):
    louder = [{"x": 3 * batch["x"]} for batch in ROWS]
    difference = wrapq.diff(ours(mlp(), tmp_path, "a", ROWS), ours(mlp(), tmp_path, "b", louder))
    assert difference.same_layout
    assert [entry.place for entry in difference.scales] == ["the input of product", "the input of y"]
    assert difference.scales[0].ratio == pytest.approx(3)


def test_diff_tells_of_another_network(tmp_path):
    difference = wrapq.diff(ours(mlp(), tmp_path, "a", ROWS), ours(encoder_layer(), tmp_path, "b", TOKENS))
    assert "no such layer" in str(difference)


@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.parametrize(
    "options",
    [
        {},
        UNSIGNED,
        SYMMETRIC,
        {"op_types_to_quantize": ["MatMul", "Conv", "Gemm"], "nodes_to_exclude": ["/k/MatMul"]},
    ],
    ids=["defaults", "unsigned", "symmetric", "some nodes"],
)
def test_the_recovered_recipe_gives_the_layout(network, options, tmp_path):
    make, data = NETWORKS[network]
    source, theirs = foreign(make(), tmp_path, data, **options)
    recovered = wrapq.recover_recipe(theirs)
    assert recovered.unreproduced == []
    result = quantized(source, tmp_path, data, recovered.recipe)
    assert wrapq.diff(theirs, result.path).layout == []
    assert result.sqnr(data[0]) > 15


@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.parametrize(
    ("method", "settings", "observer"),
    [
        (ort.CalibrationMethod.MinMax, {}, "minmax"),
        (ort.CalibrationMethod.MinMax, {"CalibMovingAverage": True}, "moving_average"),
        (ort.CalibrationMethod.Percentile, {}, "percentile"),
        (ort.CalibrationMethod.Percentile, {"CalibPercentile": 99.9}, "percentile"),
    ],
)
def test_the_calibration_method_is_named(network, method, settings, observer, tmp_path):
    make, data = NETWORKS[network]
    source, theirs = foreign(make(), tmp_path, data, calibrate_method=method, extra_options=settings)
    recovered = wrapq.recover_recipe(theirs, source, data)
    assert recovered.observers[0].observer == recovered.recipe.inputs.observer == observer
    if observer == "percentile":
        assert recovered.observers[0].options["percentile"] == settings.get("CalibPercentile", 99.999)


@pytest.mark.parametrize(
    "changes", [{}, {"target": "tensorrt"}, {"placement": "attention", "skip": ["o"]}], ids=str
)
def test_our_own_recipe_is_recovered_without_its_metadata(changes, tmp_path):
    recipe = wrapq.recover_recipe(ours(encoder_layer(), tmp_path, "a", TOKENS, **changes)).recipe
    expected = wrapq.Recipe(**changes)
    assert (recipe.target, recipe.placement, recipe.skip, recipe.overrides) == (
        expected.target,
        expected.placement,
        expected.skip,
        {},
    )


def test_the_commands_reproduce_a_foreign_file(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    foreign(mlp(), tmp_path, ROWS)
    (tmp_path / "data").mkdir()
    for index, batch in enumerate(ROWS):
        np.savez(f"data/{index:02}.npz", **batch)

    def run(line):
        assert main([*line.split(), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    assert run("inspect foreign.onnx")["groups"]["weights"] == 2
    ranked = run("inspect foreign.onnx --recover-recipe --float prepared.onnx --data data -o recipe.json")
    assert ranked["observers"][0]["observer"] == "minmax"
    run("quantize prepared.onnx -o ours.onnx --recipe recipe.json --calibration data --no-verdict")
    assert run("diff foreign.onnx ours.onnx")["same_layout"]
    assert main(["inspect", "foreign.onnx", "--recover-recipe", "-o", "foreign.onnx"]) == 2
    assert "would overwrite" in capsys.readouterr().err
