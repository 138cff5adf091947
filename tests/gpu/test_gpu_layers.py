"""Single layers and plain modules on the GPU."""

import copy
from pathlib import Path

import pytest
import torch
from gpu_checks import FLOATS, Sqnr, assert_same_bits, never_waiting, ops_of
from hard_models import PRESETS, applied, batches, correlated, features, linear, mlp, normal, notes
from torch import nn

import wrapq

pytestmark = pytest.mark.usefixtures("no_gradients")

GEMMS = [
    ("uint8", wrapq.Spec("int8"), "aten::_int_mm"),
    ("int8", wrapq.Spec("int8", granularity="tensor"), "aten::_int_mm"),
    ("uint8", wrapq.Spec("int4"), "aten::_int_mm"),
    ("fp8_e4m3", wrapq.Spec("fp8_e4m3"), "aten::_scaled_mm"),
]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(("inputs", "weights", "op"), GEMMS, ids=str)
@pytest.mark.parametrize("sizes", [(64, 128), (1040, 48), (16, 16), (50, 36)], ids=str)
def test_products_of_codes(
    sizes: tuple[int, int], inputs: str, weights: wrapq.Spec, op: str, dtype: torch.dtype, sqnr: Sqnr
) -> None:
    is_fp8 = inputs.startswith("fp8")
    if is_fp8 and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8")
    layer, x = linear(*sizes).to("cuda", dtype), (normal(300, sizes[0]) + 1).to("cuda", dtype)
    q = wrapq.quantize(nn.Sequential(layer), wrapq.Recipe(inputs=inputs, weights=weights, steps=[]), [x])
    of_input, of_weight = wrapq.quantizers(q).values()
    fits = sizes[0] % 16 == 0
    assert (op in ops_of(lambda: q(x))) == fits
    # FP8 products are summed in fewer bits than float32 has. A half type rounds the result.
    least_db = {torch.float32: 65 if is_fp8 else 120, torch.float16: 60, torch.bfloat16: 44}[dtype]
    for rows in (x, x[0], x[:1], x[:16], x[:17], x.view(3, 100, -1).transpose(0, 1), x.T.contiguous().T):
        exact = of_input(rows.float()).double() @ of_weight.dequantized().cuda().double().T + layer.bias
        with never_waiting():
            found = q(rows)
        assert found.dtype == dtype
        assert sqnr(exact, found) > least_db
    assert q(x[:0]).shape == (0, sizes[1])


@pytest.mark.parametrize(
    "spec",
    [
        *(wrapq.Spec(format) for format in ("int8", "int4", "fp8_e4m3")),
        *(wrapq.Spec(format, group_size=32) for format in ("int4", "uint4", "nf4", "fp4")),
        wrapq.Spec("int3", group_size=56),
    ],
    ids=str,
)
@pytest.mark.parametrize("rows", [4, 256])
def test_gptq_is_as_good_as_on_the_cpu(rows: int, spec: wrapq.Spec, sqnr: Sqnr) -> None:
    layer, data, fresh = linear(288, 300), batches(correlated, rows=rows, width=288), correlated(512, 288, 99)
    recipe, quality = wrapq.Recipe("w4a16", weights=spec, steps=["gptq"]), {}
    for device in ("cpu", "cuda"):
        q = wrapq.quantize(nn.Sequential(layer).to(device), recipe, [x.to(device) for x in data])
        assert notes(q, "gptq")["0"].applied
        weight = wrapq.quantizers(q)["0.weight_quantizer"].dequantized()
        quality[device] = sqnr(fresh @ layer.weight.cpu().T, fresh @ weight.T)
    assert quality["cuda"] == pytest.approx(quality["cpu"], abs=0.3)


def test_hadamard_spreads_spikes_and_keeps_the_function(sqnr: Sqnr) -> None:
    model = nn.Sequential(linear(128, 512)).cuda()
    data = [(x * (1 + 30 * (x.abs() > 3))).cuda() for x in (normal(256, 128, seed=seed) for seed in range(8))]
    plain, mixed = (wrapq.quantize(model, wrapq.Recipe(steps=steps), data) for steps in ([], ["hadamard"]))
    assert applied(mixed) == {"hadamard"}
    assert sqnr(model(data[0]), mixed(data[0])) > sqnr(model(data[0]), plain(data[0])) + 3
    with wrapq.DisabledScope(wrapq.quantizers(mixed)):
        assert sqnr(model(data[0]), mixed(data[0])) > 100


@pytest.mark.parametrize("preset", PRESETS)
def test_a_module_with_steps(preset: str, sqnr: Sqnr, tmp_path: Path) -> None:
    model, data, x = mlp(), batches(features), features(seed=99)
    on_gpu = copy.deepcopy(model).cuda()
    q = wrapq.quantize(on_gpu, preset, [batch.cuda() for batch in data])
    expected = sqnr(model(x), wrapq.quantize(model, preset, data)(x))
    assert sqnr(model(x), q(x.cuda()).cpu()) > expected - 2
    wrapq.save(q, tmp_path)
    assert torch.equal(wrapq.load(tmp_path, on_gpu)(x.cuda()), q(x.cuda()))


@pytest.mark.parametrize("preset", PRESETS)
def test_convolutions(preset: str, sqnr: Sqnr) -> None:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(16, 32, 3), nn.ReLU(), nn.ConvTranspose2d(32, 16, 2))
    x, recipe = normal(8, 16, 12, 12), wrapq.Recipe(preset, weights="int8")
    expected = sqnr(model(x), wrapq.quantize(model, recipe, [x])(x))
    model, x = model.cuda(), x.cuda().contiguous(memory_format=torch.channels_last)
    assert sqnr(model(x), wrapq.quantize(model, recipe, [x])(x)) == pytest.approx(expected, abs=0.5)


@pytest.mark.parametrize("format", ["int8", "int4", "uint16", "fp8_e4m3", "nf4"])
@pytest.mark.parametrize("width", [64, 33])
def test_a_table(format: str, width: int) -> None:
    model, ids = nn.Sequential(nn.Embedding.from_pretrained(normal(50, width))), torch.arange(49, 0, -2)
    recipe = wrapq.Recipe("w4a16", tables=format, steps=[])
    expected = wrapq.quantize(model, recipe)(ids)
    assert_same_bits(wrapq.quantize(model.cuda(), recipe)(ids.cuda()), expected)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("home", "away"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_codes_outlast_a_move(home: str, away: str, sqnr: Sqnr) -> None:
    q = wrapq.quantize(mlp().to(home), "w4a16", [x.to(home) for x in batches(features)])
    weights, x = wrapq.quantizers(q)["0.weight_quantizer"], features(seed=99)
    codes, expected = weights.codes().clone(), q(x.to(home)).cpu()
    q.to(away).load_state_dict(copy.deepcopy(q.state_dict()), assign=True)
    assert sqnr(expected, q(x.to(away)).cpu()) > 50
    assert torch.equal(weights.codes(), codes)


@pytest.mark.filterwarnings("ignore:the weight of")
@pytest.mark.parametrize("preset", ["w8a8", "w4a16", "fp8"])
def test_a_changed_weight_is_rounded_again(preset: str, sqnr: Sqnr) -> None:
    x = normal(32, 64).cuda()
    q = wrapq.quantize(nn.Sequential(linear(bias=False)).cuda(), wrapq.Recipe(preset, steps=[]), [x])
    before = q(x)
    q.get_parameter("0.weight").neg_()
    assert sqnr(-before, q(x)) > 60
