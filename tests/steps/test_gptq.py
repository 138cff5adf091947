"""GPTQ against the paper's algorithm, and on data that breaks other implementations."""

import pytest
import torch
from hard_models import PRESETS, batches, correlated, harden, linear, normal, notes, texts
from torch import nn

import wrapq

pytestmark = pytest.mark.usefixtures("no_gradients")


def textbook_gptq(weight, x, bits, group_size):
    """Frantar et al.'s update, a column at a time, with the inverse Hessian shrunk after each."""
    weight, highest = weight.double().clone(), 2 ** (bits - 1) - 1
    hessian = x.double().T @ x.double()
    inverse = torch.linalg.inv(hessian + 0.01 * hessian.diagonal().mean() * torch.eye(len(hessian)))
    for column in range(weight.shape[1]):
        if column % group_size == 0:
            scale = weight[:, column : column + group_size].abs().amax(1) / highest
        rounded = (weight[:, column] / scale).round().clamp(-highest - 1, highest) * scale
        weight -= torch.outer(weight[:, column] - rounded, inverse[column] / inverse[column, column])
        inverse = inverse - torch.outer(inverse[:, column], inverse[column]) / inverse[column, column]
    return weight.float()


def rounded_weight(layer, data, spec="int4", steps=("gptq",)):
    q = wrapq.quantize(nn.Sequential(layer), wrapq.Recipe("w4a16", weights=spec, steps=list(steps)), data)
    return wrapq.quantizers(q)["0.weight_quantizer"].dequantized(), q


@pytest.mark.parametrize(("bits", "group_size"), [(3, 0), (4, 0), (8, 0), (3, 32), (4, 32), (4, 64), (4, 56)])
def test_as_good_as_the_textbook(bits, group_size, sqnr):
    layer, data, fresh = (
        linear(160, 72),
        batches(correlated, 16, rows=256, width=160),
        correlated(512, 160, 99),
    )
    ours, _ = rounded_weight(layer, data, wrapq.Spec(f"int{bits}", group_size=group_size))
    theirs = textbook_gptq(layer.weight, torch.cat(data), bits, group_size or 160)
    ours_db, theirs_db = (sqnr(fresh @ layer.weight.T, fresh @ weight.T) for weight in (ours, theirs))
    # Groups have their scales searched as well.
    assert ours_db > theirs_db + (0.3 if group_size else -0.3)


def damped_gptq(weight, x, scale):
    """int4 on given scales, with the documented damping and order. `x` has rows of one length."""
    hessian = x.double().T @ x.double()
    diagonal = hessian.diagonal()
    hessian = hessian + torch.diag(diagonal + diagonal.median()) / 2 * (0.01 + x.shape[1] / len(x))
    weight, inverse, result = weight.double().clone(), torch.linalg.inv(hessian), torch.empty_like(weight)
    for column in diagonal.argsort(descending=True):
        result[:, column] = (weight[:, column] / scale).round().clamp(-8, 7) * scale
        share = inverse[column] / inverse[column, column]
        weight -= torch.outer(weight[:, column] - result[:, column], share)
        inverse = inverse - torch.outer(inverse[:, column], share)
    return result


@pytest.mark.parametrize("rows", [4, 32], ids=["kept as rows", "summed"])
def test_few_rows_and_many_give_the_formula_s_codes(rows):
    fitted = []

    class Watch(wrapq.Step):
        def begin(self, fit):
            fitted.extend(batch.args[0] for batch in fit.fitted)

    layer = linear(600, 24)
    data = [nn.functional.normalize(x) for x in batches(correlated, rows=rows, width=600)]
    ours, q = rounded_weight(layer, data, steps=[Watch, "gptq"])
    scale = wrapq.quantizers(q)["0.weight_quantizer"].scale.flatten()
    same = torch.isclose(ours, damped_gptq(layer.weight, torch.cat(fitted), scale)).all(1)
    # One tie that falls otherwise in float32 changes the rest of its output.
    assert same.sum() >= 22


def test_a_flattened_image_needs_no_hessian(sqnr):
    """Its Hessian would take 160 GB."""
    layer, fresh = linear(200_000, 8), correlated(32, 200_000, 99)
    weight, _ = rounded_weight(layer, batches(correlated, rows=4, width=200_000))
    plain, _ = rounded_weight(layer, None, steps=[])
    assert sqnr(fresh @ layer.weight.T, fresh @ weight.T) > sqnr(fresh @ layer.weight.T, fresh @ plain.T) + 1


def dead_columns(seed):
    return correlated(64, seed=seed) * (torch.arange(64) % 4 == 0)


def duplicate_columns(seed):
    return correlated(64, 16, seed).repeat(1, 4)


AWKWARD = {
    "fewer rows than columns": [correlated(4, seed=seed) for seed in range(6)],
    "one sample": [correlated(40)],
    "two rows": [correlated(2)],
    "one row": [correlated(1)],
    "one row a sample": [correlated(1, seed=seed)[0] for seed in range(5)],
    "the same row": [correlated(1).expand(32, 64)] * 4,
    "dead columns": batches(dead_columns),
    "duplicate columns": batches(duplicate_columns),
    "zeros": [torch.zeros(16, 64)] * 4,
    "tiny values": [1e-25 * x for x in batches(correlated, rows=32)],
    "large values": [1e12 * x for x in batches(correlated, rows=32)],
}


@pytest.mark.parametrize(
    "spec", [wrapq.Spec("int4"), wrapq.Spec("int4", group_size=32)], ids=["rows", "groups"]
)
@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_data_does_no_harm_and_nothing_is_silent(name, spec, sqnr):
    layer = linear()
    weight, q = rounded_weight(layer, AWKWARD[name], spec)
    plain, _ = rounded_weight(layer, None, spec, steps=[])
    (note,) = wrapq.step_notes(q)
    assert note.applied or ("rounded plainly" in note.detail and torch.equal(weight, plain))
    # On directions that the data never took, the weight is still about as good as a plain one.
    assert sqnr(layer.weight, weight) > sqnr(layer.weight, plain) - 5


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("name", AWKWARD)
def test_whole_presets_survive_awkward_data(name, preset, sqnr):
    layer, x = linear(), AWKWARD[name][0]
    assert sqnr(layer(x), wrapq.quantize(layer, preset, AWKWARD[name])(x)) > 15


@pytest.mark.parametrize("make", [dead_columns, duplicate_columns, lambda seed: correlated(6, seed=seed)])
def test_a_singular_hessian_is_still_solved(make, sqnr):
    layer, fresh = linear(), torch.cat([make(seed) for seed in range(90, 99)])
    weight, q = rounded_weight(layer, batches(make))
    plain, _ = rounded_weight(layer, None, steps=[])
    assert notes(q, "gptq")["0"].applied
    assert sqnr(fresh @ layer.weight.T, fresh @ weight.T) > sqnr(fresh @ layer.weight.T, fresh @ plain.T) + 1


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("zeros", [slice(None), slice(3, 9)], ids=["all", "some rows"])
def test_weights_of_zero_stay_zero(zeros, preset):
    layer, x = linear(), correlated(8, seed=99)
    layer.weight[zeros] = 0
    q = wrapq.quantize(layer, preset, batches(correlated, rows=64))
    assert not wrapq.quantizers(q)["weight_quantizer"].dequantized()[zeros].any()
    assert q(x).isfinite().all()
    # Under npu the output is rounded too.
    torch.testing.assert_close(q(x)[:, zeros], layer(x)[:, zeros], rtol=0, atol=1e-3)


@pytest.mark.parametrize("preset", ["w4a16", "npu"])
@pytest.mark.parametrize("shape", [(1, 1), (1, 2), (1, 20), (5, 1)], ids=str)
def test_a_text_model_survives_very_little_data(llama, shape, preset):
    q = wrapq.quantize(harden(llama), preset, texts(*shape))
    assert q(texts(2, 9, seed=9)).logits.isfinite().all()
    assert len(notes(q, "gptq")) == 14


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = linear()

    def forward(self, x):
        return torch.stack([self.layer(x), self.layer(x.flip(-1))])


def test_a_layer_called_twice_is_fitted_to_both_calls(sqnr):
    model, fresh, data = Twice(), correlated(128, seed=99), batches(correlated, rows=128)
    q, plain = (wrapq.quantize(model, wrapq.Recipe("w4a16", steps=steps), data) for steps in (["gptq"], []))
    for expected, solved, rounded in zip(model(fresh), q(fresh), plain(fresh), strict=True):
        assert sqnr(expected, solved) > sqnr(expected, rounded) + 3


def test_scales_along_the_inputs_are_rounded_plainly_with_a_note():
    _, q = rounded_weight(linear(), batches(correlated, rows=64), wrapq.Spec("int8", axis=1))
    assert "rounded plainly" in notes(q, "gptq")["0"].detail


def tied_layers():
    model = nn.Sequential(linear(64, 64), linear(64, 64))
    model[1].weight = model[0].weight
    return model


@pytest.mark.parametrize(
    "make",
    [tied_layers, lambda: nn.Sequential(nn.Unflatten(1, (8, 8)), nn.Conv1d(8, 8, 3, groups=2))],
    ids=["tied", "grouped conv"],
)
def test_a_layer_that_steps_pass_over_has_a_note(make):
    model = make()
    q = wrapq.quantize(model, "w4a16", batches(correlated, rows=64))
    assert "1" in {note.place for note in wrapq.step_notes(q) if "rounded plainly" in note.detail}


@pytest.mark.parametrize("preset", ["w8a8", "npu"])
@pytest.mark.parametrize("shift", [0, 0.3], ids=["both signs", "one sign"])
def test_neighbouring_codes_cannot_saturate(shift, preset, llama):
    layer = linear(65, 40)
    layer.weight += shift + normal(40, 1) / 10
    for model, data in ((layer, batches(correlated, rows=64, width=65)), (harden(llama), texts())):
        q = wrapq.quantize(model, preset, data)
        assert any(note.applied for note in notes(q, "gptq").values())
        for name in notes(q, "gptq"):
            codes = wrapq.quantizers(q)[f"{name}.weight_quantizer".lstrip(".")].codes().int()
            assert 120 <= (codes[:, :-1:2] + codes[:, 1::2]).abs().max() <= 128
