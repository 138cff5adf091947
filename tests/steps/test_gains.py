"""A step lowers the error on fresh data where it should, and is declined where it cannot help."""

import pytest
import torch
from hard_models import PRESETS, applied, batches, correlated, harden, linear, normal, notes, texts
from torch import nn

import wrapq

pytestmark = pytest.mark.usefixtures("no_gradients")


def gaussian(seed):
    return normal(128, 64, seed=seed)


def outlier_channel(seed):
    return gaussian(seed) * torch.tensor([100.0] + [1] * 63)


def offsets(seed):
    return gaussian(seed) + 30 * normal(64, seed=1000).sign()


def spikes(seed):
    """Each row has its own outlier channel, which no factor for a channel can tame."""
    sizes = 40 * normal(128, 1, seed=seed + 600).sign()
    return gaussian(seed) + sizes * nn.functional.one_hot(gaussian(seed + 500).argmax(1), 64)


def few_directions(seed):
    return correlated(128, seed=seed)


@pytest.fixture
def gain_db(sqnr):
    """The quantized model, and by how much it beats plain rounding on `fresh`."""

    def measure(model, data, fresh, preset, **fields):
        def output(each):
            result = each(fresh)
            return getattr(result, "logits", result)

        q = wrapq.quantize(model, wrapq.Recipe(preset, **fields), data)
        plain = wrapq.quantize(model, wrapq.Recipe(preset, **fields | {"steps": []}), data)
        return q, sqnr(output(model), output(q)) - sqnr(output(model), output(plain))

    return measure


@pytest.mark.parametrize(
    ("step", "make", "fields", "least_db"),
    [
        ("smooth", outlier_channel, {}, 3),
        ("smooth", offsets, {"inputs": "uint4"}, 15),
        ("hadamard", spikes, {"inputs": "uint5"}, 3),
        ("gptq", few_directions, {"weights": "int4"}, 5),
        ("gptq", few_directions, {"inputs": "uint16"}, 5),
        ("correct_bias", offsets, {"weights": "int4"}, 15),
    ],
)
def test_a_step_mends_what_it_is_for(step, make, fields, least_db, gain_db):
    q, gain = gain_db(nn.Sequential(linear()), batches(make), make(99), "w8a8", steps=[step], **fields)
    note = notes(q, step)["0"]
    assert note.applied
    assert note.error_after < note.error_before
    assert gain > least_db


@pytest.mark.parametrize("step", ["rotate", "smooth", "hadamard", "correct_bias", "promote"])
def test_a_step_that_cannot_help_is_declined(step, gain_db):
    q, gain = gain_db(nn.Sequential(linear()), batches(gaussian), gaussian(99), "w8a8", steps=[step])
    assert notes(q, step)
    assert not applied(q)
    assert gain == pytest.approx(0, abs=1e-3)


def test_a_mix_must_earn_its_operations():
    def is_mixed(outputs):
        data = [gaussian(seed) + (spikes(seed) - gaussian(seed)) / 2 for seed in range(8)]
        return bool(applied(wrapq.quantize(linear(64, outputs), wrapq.Recipe(steps=["hadamard"]), data)))

    assert (is_mixed(512), is_mixed(4)) == (True, False)


def test_rotation_mends_outlier_channels(tiny_model, gain_db):
    q, gain = gain_db(harden(tiny_model), texts(), texts(seed=9), "w8a8", steps=["rotate"])
    assert applied(q) == {"rotate"}
    assert gain > 2


def test_a_declined_rotation_leaves_no_trace(llama, gain_db):
    # Weights of one size are exact as they are, and would not be after a rotation.
    for layer in llama.model.layers.modules():
        if isinstance(layer, nn.Linear):
            layer.weight.copy_(layer.weight.sign() / 8)
    q, gain = gain_db(llama, texts(), texts(seed=9), "w8a16", steps=["rotate"])
    assert not notes(q, "rotate")["model"].applied
    assert gain == pytest.approx(0, abs=0.01)


@pytest.mark.parametrize("preset", PRESETS)
def test_each_preset_beats_plain_rounding(tiny_model, preset, gain_db):
    _, gain = gain_db(harden(tiny_model), texts(16), texts(seed=9), preset, tables=None)
    # A float format does not mind outliers, so there is less to win.
    assert gain > (0.5 if preset == "fp8" else 5)


class Parallel(nn.Module):
    """Layers that each read their own slice of the input."""

    def __init__(self, count):
        super().__init__()
        self.layers = nn.ModuleList(linear(16, 16, seed=2 * index) for index in range(count))

    def forward(self, x):
        return torch.stack([layer(x[:, index]) for index, layer in enumerate(self.layers)], 1)


def with_massive_rows(count, seed=0):
    """A few values far above the rest, the further the earlier the layer, at the first three inputs."""
    x = normal(64, count, 16, seed=seed)
    x[0, :3, 0] = torch.tensor([400.0, 200, 100])
    return x


def promoted(model):
    return [place for place, note in notes(model, "promote").items() if note.applied]


@pytest.mark.parametrize(
    ("count", "expected"), [(19, []), (20, [0]), (39, [0]), (40, [0, 1]), (100, [0, 1, 2])]
)
def test_only_the_worst_twentieth_of_inputs_is_promoted(count, expected, gain_db):
    data = [with_massive_rows(count, seed) for seed in range(4)]
    q, gain = gain_db(Parallel(count), data, normal(64, count, 16, seed=99), "w8a8", steps=["promote"])
    assert promoted(q) == [f"layers.{index}" for index in expected]
    in_float = [
        index for index in range(count) if f"layers.{index}.input_quantizer" not in wrapq.quantizers(q)
    ]
    assert in_float == expected
    assert gain > 3 if expected else gain == pytest.approx(0, abs=1e-3)


def test_an_overridden_input_is_never_promoted():
    recipe = wrapq.Recipe(steps=["promote"], overrides={"layers.0.input_quantizer": "uint8"})
    q = wrapq.quantize(Parallel(30), recipe, [with_massive_rows(30, seed) for seed in range(4)])
    assert promoted(q) == ["layers.1"]
    assert wrapq.quantizers(q)["layers.0.input_quantizer"].spec.format == "uint8"


def test_an_error_counts_by_what_its_branch_adds_to_the_stream(make_model):
    model = make_model(num_hidden_layers=5).requires_grad_(False)
    for index, layer in enumerate(model.model.layers):
        layer.self_attn.o_proj.weight /= 100
        layer.mlp.down_proj.weight /= 1 if index == 3 else 100
    q = wrapq.quantize(model, wrapq.Recipe("fp8", steps=["promote"]), texts())
    (place,) = promoted(q)
    assert place.startswith("model.layers.3.mlp.")
    assert {note.step for note in wrapq.step_notes(q)} == {"promote"}


def test_under_npu_a_promoted_input_has_16_bits(make_model):
    q = wrapq.quantize(
        harden(make_model(num_hidden_layers=5)), wrapq.Recipe("npu", steps=["promote"]), texts()
    )
    formats = {
        name: each.spec.format
        for name, each in wrapq.quantizers(q).items()
        if name.endswith("proj.input_quantizer")
    }
    (place,) = promoted(q)
    assert formats.pop(f"{place}.input_quantizer") == "uint16"
    assert list(formats.values()) == ["uint8"] * 19
