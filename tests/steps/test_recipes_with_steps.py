"""Skips and overrides hold when steps run."""

import pytest
import torch
from hard_models import applied, harden, notes, texts, without_rounding

import wrapq

pytestmark = pytest.mark.usefixtures("no_gradients")


@pytest.fixture
def check(llama, sqnr):
    """Quantizes with steps, which must beat plain rounding and keep the float function."""
    model, ids = harden(llama), texts(seed=9)
    expected = model(ids).logits

    def run(preset, **fields):
        q = wrapq.quantize(model, wrapq.Recipe(preset, tables=None, **fields), texts(16))
        plain = wrapq.quantize(model, wrapq.Recipe(preset, tables=None, steps=[], **fields), texts(16))
        assert applied(q) >= {"smooth", "gptq"}
        assert sqnr(expected, q(ids).logits) > sqnr(expected, plain(ids).logits) + 2
        specs = [{name: each.spec for name, each in wrapq.quantizers(side).items()} for side in (q, plain)]
        assert specs[0] == specs[1]
        assert sqnr(expected, without_rounding(q)(ids).logits) > 80
        return q

    return run


@pytest.mark.parametrize("preset", ["w8a8", "w4a16", "npu"])
@pytest.mark.parametrize(
    "skip",
    ["*.q_proj", "*.v_proj", "*.up_proj", "*.down_proj", "*.layers.0", "*.k_proj.weight_quantizer"],
)
def test_skipped_layers_stay_in_float(skip, preset, check):
    q = check(preset, skip=[skip])
    part = skip.removeprefix("*").removesuffix(".weight_quantizer") + "."
    assert not [name for name in wrapq.quantizers(q) if part in name and name.endswith("weight_quantizer")]
    assert not [place for place in notes(q, "gptq") if part in f"{place}."]


def test_a_skipped_input_stays_in_float(check):
    found = wrapq.quantizers(check("w8a8", skip=["*.gate_proj.input_quantizer"]))
    assert "model.layers.0.mlp.gate_proj.input_quantizer" not in found
    assert "model.layers.0.mlp.gate_proj.weight_quantizer" in found


@pytest.mark.parametrize("preset", ["w8a8", "w4a16"])
@pytest.mark.parametrize("pattern", ["*_proj.weight_quantizer", "*.up_proj.weight_quantizer"])
@pytest.mark.parametrize(
    "spec",
    [
        wrapq.Spec("int8", granularity="tensor"),
        wrapq.Spec("uint8"),
        wrapq.Spec("uint4", group_size=32),
        wrapq.Spec("int4", group_size=32, symmetric=False),
        wrapq.Spec("int8", power_of_two=True),
        wrapq.Spec("fp4_e2m1", group_size=32, power_of_two=True),
        wrapq.Spec("nf4", group_size=32),
        wrapq.Spec("int4", group_size=40),
    ],
    ids=lambda spec: spec.describe(),
)
def test_overridden_weights(spec, pattern, preset, check):
    target = "tensorrt" if spec.format == "fp4_e2m1" else "onnxruntime"
    quantizer = wrapq.quantizers(check(preset, target=target, overrides={pattern: spec}))[
        "model.layers.1.mlp.up_proj.weight_quantizer"
    ]
    groups = -(-64 // spec.group_size) if spec.group_size else 1
    assert quantizer.scale.numel() == (1 if spec.granularity == "tensor" else 96 * groups)
    if spec.power_of_two:
        assert torch.equal(quantizer.scale, quantizer.scale.log2().round().exp2())


@pytest.mark.parametrize(
    "spec",
    [
        wrapq.Spec("int8"),
        wrapq.Spec("int8", power_of_two=True),
        wrapq.Spec("uint8", observer="mse"),
        wrapq.Spec("uint8", granularity="channel"),
        wrapq.Spec("uint8", dynamic=True),
        wrapq.Spec("int8", granularity="token", dynamic=True),
        wrapq.Spec("int8", group_size=40, dynamic=True),
    ],
    ids=lambda spec: spec.describe(),
)
def test_overridden_inputs(spec, check):
    check("w8a8", overrides={"*_proj.input_quantizer": spec})


def test_the_order_of_phases_does_not_follow_the_recipe(llama):
    model, steps = harden(llama), ["correct_bias", "gptq", "smooth"]
    first, second = (
        wrapq.quantize(model, wrapq.Recipe("w4a8", steps=steps[::order]), texts()) for order in (1, -1)
    )
    assert torch.equal(first(texts()).logits, second(texts()).logits)
