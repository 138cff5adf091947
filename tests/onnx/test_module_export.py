"""How the quantizers of a user's own module are lowered."""

import onnx
import pytest
import torch
from onnx_files import export, matching_share
from torch import nn

import wrapq


@pytest.fixture(autouse=True)
def seeded_without_gradients():
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        yield


@pytest.fixture
def exporter():
    """Both exporters feed one lowering, so most cases take the quick one."""
    return "trace"


BOTH_EXPORTERS = pytest.mark.parametrize("exporter", ["trace", "torch"])


@pytest.fixture
def export_and_check(exporter, both_ways, sqnr, tmp_path):
    """Quantizes, exports, and compares the file with the simulation on a batch of another size."""

    def run(model, shape, preset="w8a8", **fields):
        quantized = wrapq.quantize(
            model, wrapq.Recipe(preset, **fields, **both_ways), [torch.randn(16, *shape)]
        )
        file = export(quantized, tmp_path, example=torch.randn(2, *shape), exporter=exporter)
        x = torch.randn(11, *shape) * 1.5
        expected, actual = quantized(x), file(input=x)["output"]
        assert matching_share(expected, actual) >= 0.8
        assert sqnr(expected, actual) > 45
        return file

    return run


def mlp(bias=True):
    return nn.Sequential(nn.Linear(48, 64, bias), nn.ReLU(), nn.Linear(64, 10, bias))


@pytest.mark.parametrize("shape", [(48,), (5, 48)])
@pytest.mark.parametrize("bias", [True, False])
@BOTH_EXPORTERS
def test_linear_runs_on_integers(shape, bias, export_and_check):
    assert export_and_check(mlp(bias), shape).integer_products() == 2


@pytest.mark.parametrize(
    "spec",
    [
        wrapq.Spec("int8"),
        wrapq.Spec("int8", symmetric=False),
        wrapq.Spec("int4"),
        wrapq.Spec("uint6"),
        wrapq.Spec("int12"),
        wrapq.Spec("int16"),
        wrapq.Spec("uint8", granularity="channel"),
        wrapq.Spec("int5", granularity="channel"),
        wrapq.Spec("uint8", dynamic=True),
        wrapq.Spec("fp8_e4m3"),
        wrapq.Spec("fp8_e5m2"),
    ],
    ids=lambda spec: spec.describe(),
)
def test_activation_formats(spec, export_and_check):
    export_and_check(mlp(), (5, 48), "w8a8", overrides={"*.input_quantizer": spec})


@pytest.mark.parametrize("preset", ["w8a8", "w4a16"])
@pytest.mark.parametrize(
    "spec",
    [
        wrapq.Spec("uint8"),
        wrapq.Spec("int8", granularity="tensor"),
        wrapq.Spec("int8", axis=1),
        wrapq.Spec("int8", group_size=16),
        wrapq.Spec("int2"),
        wrapq.Spec("int4"),
        wrapq.Spec("int4", group_size=32),
        wrapq.Spec("uint4", group_size=32),
        wrapq.Spec("int3", group_size=20),
        wrapq.Spec("int6"),
        wrapq.Spec("int16"),
        wrapq.Spec("fp8_e4m3"),
    ],
    ids=lambda spec: spec.describe(),
)
def test_weight_formats(spec, preset, export_and_check):
    export_and_check(mlp(), (5, 48), preset, overrides={"*.weight_quantizer": spec})


def test_signed_activations_are_written_unsigned(export_and_check):
    file = export_and_check(mlp(), (48,), "w8a8", overrides={"*.input_quantizer": wrapq.Spec("int8")})
    zero_point = file.initializers()["0.input_quantizer.zero_point"]
    assert (zero_point.data_type, zero_point.raw_data) == (onnx.TensorProto.UINT8, bytes([128]))
    assert file.integer_products() == 2


@pytest.mark.parametrize("output", ["uint8", "int16"])
def test_rounded_outputs_keep_linears_on_integers(output, export_and_check):
    model = nn.Sequential(nn.Linear(48, 64, bias=False), nn.Linear(64, 10, bias=False))
    assert (
        export_and_check(
            model, (5, 48), "w8a8", overrides={"*.output_quantizer": wrapq.Spec(output)}
        ).integer_products()
        == 2
    )


@pytest.mark.parametrize("preset", ["w8a8", "w8a16", "w4a16"])
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Conv1d(4, 6, 3, stride=2, padding=1), (4, 17)),
        (lambda: nn.Conv1d(4, 6, 4, padding="same", bias=False), (4, 17)),
        (lambda: nn.Conv2d(4, 6, (3, 2), dilation=(2, 1), groups=2), (4, 9, 8)),
        (lambda: nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect", groups=4), (4, 9, 8)),
        (lambda: nn.Conv2d(4, 6, 3, padding=(1, 2), padding_mode="circular"), (4, 9, 8)),
        (lambda: nn.Conv3d(2, 4, 2, padding=1, padding_mode="replicate"), (2, 4, 5, 6)),
        (lambda: nn.ConvTranspose1d(4, 6, 3, stride=2, output_padding=1), (4, 9)),
        (lambda: nn.ConvTranspose2d(4, 6, 3, stride=2, padding=1, groups=2), (4, 5, 6)),
    ],
)
def test_convolutions(make, shape, preset, export_and_check):
    layer = make()
    file = export_and_check(nn.Sequential(layer), shape, preset)
    if preset == "w8a8" and not layer.transposed:
        assert file.kernels()["QLinearConv"] == 1


def convolutions():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 4, 1)
    )


@BOTH_EXPORTERS
def test_chained_convolutions_run_on_integers(export_and_check):
    file = export_and_check(convolutions(), (3, 12, 12))
    assert file.kernels()["QLinearConv"] == 3
    assert file.initializers()["0.bias.codes"].data_type == onnx.TensorProto.INT32


@BOTH_EXPORTERS
def test_skipped_convolution_stays_float(export_and_check):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 1))
    file = export_and_check(model, (3, 12, 12), "w8a8", skip=["1"])
    assert file.kernels()["QLinearConv"] == 2


def test_skipped_linear_stays_float(export_and_check):
    model = nn.Sequential(nn.Linear(48, 32), nn.Linear(32, 32), nn.Linear(32, 10))
    file = export_and_check(model, (48,), "w8a8", placement="everything", skip=["1"])
    assert file.integer_products() == 2
    assert "QGemm" not in file.kernels()


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(64, 64)

    def forward(self, x):
        return self.layer(self.layer(x).tanh())


def square_matrices(file):
    return sum(list(tensor.dims) == [64, 64] for tensor in file.initializers().values())


@BOTH_EXPORTERS
def test_layer_called_twice_is_stored_once(export_and_check):
    file = export_and_check(Twice(), (5, 64))
    assert (file.integer_products(), square_matrices(file)) == (2, 1)


@pytest.mark.parametrize(
    "spec",
    [
        wrapq.Spec("int4", group_size=32),
        wrapq.Spec("uint4", group_size=32),
        wrapq.Spec("int4"),
        wrapq.Spec("int8"),
        wrapq.Spec("int8", granularity="tensor"),
    ],
    ids=lambda spec: spec.describe(),
)
def test_each_use_of_a_weight_alone_runs_as_matmul_n_bits(spec, export_and_check):
    model = nn.Sequential(Twice(), nn.Linear(64, 64))
    model[1].weight = model[0].layer.weight
    for module, uses in ((model[0], 2), (model, 3)):
        file = export_and_check(module, (5, 64), "w4a16", weights=spec)
        assert (file.kernels()["MatMulNBits"], square_matrices(file)) == (uses, 1)


def test_norm_gains_are_stored_as_codes(export_and_check):
    norm = nn.LayerNorm(48)
    norm.weight.uniform_(0.5, 1.5)
    model = nn.Sequential(wrapq.QuantLayerNorm(norm), nn.Linear(48, 10))
    file = export_and_check(model, (5, 48), "w8a8", placement="everything")
    assert "0.weight_quantizer.codes" in file.initializers()


def test_gain_changed_after_conversion_is_exported_as_it_is_now(sqnr, tmp_path):
    x = torch.randn(16, 48)
    quantized = wrapq.quantize(wrapq.QuantLayerNorm(nn.LayerNorm(48)), "npu", x)
    quantized.weight.uniform_(0.2, 0.8)
    assert sqnr(quantized(x), export(quantized, tmp_path, example=x)(input=x)["output"]) > 80


def test_decoder_layer_alone(make_model, export_and_check):
    file = export_and_check(make_model("mistral").model.layers[0], (9, 64), "w8a16")
    assert file.shapes() == {"input": ["batch_size", 9, 64], "output": ["batch_size", 9, 64]}


@pytest.mark.parametrize(
    ("site", "spec", "reason"),
    [
        ("0.weight_quantizer", wrapq.Spec("nf4"), "no FP4 or NF4"),
        ("2.input_quantizer", wrapq.Spec("fp4_e2m1"), "no FP4 or NF4"),
        ("2.input_quantizer", wrapq.Spec("int8", dynamic=True), "only dynamic"),
        ("0.input_quantizer", wrapq.Spec("uint8", granularity="token", dynamic=True), "only dynamic"),
    ],
)
def test_spec_without_a_form_is_refused_before_calibration(site, spec, reason):
    prepared = wrapq.prepare(mlp(), wrapq.Recipe("w8a8", overrides={site: spec}))
    with pytest.raises(wrapq.Error, match=f"'{site}'.*{reason}"):
        wrapq.check_exportable(prepared)
