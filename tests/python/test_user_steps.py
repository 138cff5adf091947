"""Steps written in Python, step notes, and a recipe's target."""

import gc

import pytest
import torch
from hard_models import batches, calibrated, features, harden, mlp, outcome, texts, without_rounding

import wrapq
from wrapq.recipes import as_recipe

pytestmark = pytest.mark.usefixtures("no_gradients")


def quantized_with(*steps, preset="w8a8", **options):
    return wrapq.quantize(mlp(), wrapq.Recipe(preset, steps=steps), batches(features), **options)


class Balance(wrapq.Step):
    phase = "conditioning"

    def on_group(self, fit):
        factor = fit.group.tie(fit.statistics.mean_square.sqrt().clamp_min(1e-3))
        candidate = wrapq.Conditioning(fit.statistics.mean, factor)
        before, after = fit.error(fit.conditioning), fit.error(candidate)
        if after < before:
            fit.conditioning = candidate
        fit.note(wrapq.StepNote("balance", fit.group.name, after < before, "", before, after))


def test_a_conditioning_step_helps_and_keeps_the_float_function(llama, sqnr):
    expected = harden(llama)(texts(seed=1)).logits
    plain, own = (
        wrapq.quantize(llama, wrapq.Recipe("w8a8", steps=steps), texts()) for steps in ([], [Balance])
    )
    assert sqnr(expected, own(texts(seed=1)).logits) > sqnr(expected, plain(texts(seed=1)).logits) + 6
    assert sqnr(expected, without_rounding(own)(texts(seed=1)).logits) > 80
    notes = wrapq.step_notes(own)
    assert isinstance(notes, list)
    assert f"balance  applied at {sum(note.applied for note in notes)}, declined" in str(notes)
    first = next(layer for layer in wrapq.as_model(own).layers() if layer.name == notes[0].place)
    assert [op.kind for op in first.input_transform] == ["divide", "subtract"]


def test_a_rounding_step_decides_the_codes():
    class RoundDown(wrapq.Step):
        def phase(self):
            return "rounding"

        def on_group(self, fit):
            (layer,) = fit.group.layers
            weight, spec = fit.weight[slice(*fit.rows_of(layer))], fit.weight_spec
            scaling = wrapq.scaling_for(wrapq.slice_range(weight, spec), spec)
            values = (weight / scaling.scale).floor() * scaling.scale
            assert fit.error(layer, weight) == 0 < fit.error(layer, fit.rounded(layer))
            fit.set_rounded(layer, values, scaling)
            layer.bias_correction = (weight - values) @ fit.moments().mean_input

    model = quantized_with(RoundDown, preset="w8a16")
    quantizer = wrapq.quantizers(model)["0.weight_quantizer"]
    assert torch.equal(quantizer.codes(), (mlp()[0].weight / quantizer.scale).floor().clamp(-128, 127).char())
    assert not torch.equal(wrapq.as_model(model).layers()[0].corrected_bias(), mlp()[0].bias)


def test_hooks_run_in_order_and_see_the_model():
    calls, stages = [], []

    class Watch(wrapq.Step):
        def begin(self, fit):
            calls.append((len(fit.fitted), len(fit.held_out), [group.name for group in fit.groups()]))
            assert fit.error(lambda site: False) == 0 < fit.error(lambda site: site.role == "input")

        def on_group(self, fit):
            calls.append(fit.group.name)
            assert fit.recipe.steps == ["watch", "Balance"]

        def end(self, fit):
            calls.append([note.step for note in wrapq.step_notes(fit.model)])
            fit.groups()[0].layers[0].input_site.quantizer = None

        def tune(self, fit, progress):
            calls.append(fit.model.layers()[1].input_site.quantizer.has_data)
            progress("tuning", 1, 1)

    wrapq.register_step("watch", Watch)
    model = quantized_with("watch", Balance, progress=lambda stage, *_: stages.append(stage))
    assert calls == [(7, 1, ["0", "2"]), "0", "2", ["balance"] * 2, True]
    assert "tuning" in stages
    assert "0.input_quantizer" not in wrapq.quantizers(model)


def test_what_a_step_keeps_is_safe_after_the_model_is_gone(llama):
    kept = {}

    class Hoard(wrapq.Step):
        def begin(self, fit):
            kept.update(model_fit=fit)
            fit.error(lambda site: kept.update(site=site))

        def on_group(self, fit):
            kept.update(fit=fit, layer=fit.group.layers[0], moments=fit.moments(), statistics=fit.statistics)

    wrapq.quantize(llama, wrapq.Recipe("w8a8", steps=[Hoard]), texts())
    gc.collect()
    for use in (lambda: kept["fit"].weight, lambda: kept["fit"].moments(), lambda: kept["model_fit"].model):
        with pytest.raises(wrapq.Error, match="only during the call"):
            use()
    assert torch.equal(kept["layer"].float_weight(), llama.model.layers[1].mlp.down_proj.weight)
    assert kept["site"].name.endswith("_quantizer")
    assert (kept["moments"].hessian.shape, kept["statistics"].low.shape) == ((96, 96), (96,))


def test_a_failing_step_leaves_the_model_ready_to_resume(tmp_path):
    seen = []

    class FailOnce(wrapq.Step):
        def on_group(self, fit):
            seen.append(fit.group.name)
            if seen == ["0", "2"]:
                raise KeyError("mine")

    recipe = wrapq.Recipe("w8a8", steps=[Balance, "gptq", FailOnce])
    model = wrapq.prepare(mlp(), recipe)
    with pytest.raises(KeyError, match="mine"):
        wrapq.calibrate(model, batches(features), resume=tmp_path)
    wrapq.calibrate(model, batches(features), resume=tmp_path)
    assert seen == ["0", "2", "2"]
    assert outcome(wrapq.convert(model)) == outcome(wrapq.quantize(mlp(), recipe, batches(features)))


def condition(**parts):
    return lambda fit: setattr(fit, "conditioning", wrapq.Conditioning(**parts))


@pytest.mark.parametrize(
    ("phase", "act", "message"),
    [
        ("early", None, "not 'early'"),
        ("conditioning", lambda fit: fit.moments(), "depends on the conditioning"),
        ("rounding", condition(), "only a step of the phase"),
        ("conditioning", condition(factor=torch.ones(3)), "each of its 64 inputs"),
        ("conditioning", condition(factor=torch.zeros(64)), "not zero"),
        ("conditioning", condition(mix=torch.eye(5)), "divides 64"),
        ("conditioning", condition(mix=torch.ones(4, 4)), "orthogonal"),
        (
            "correction",
            lambda fit: setattr(fit.group.layers[0], "bias_correction", torch.ones(3)),
            "128 outputs",
        ),
        ("correction", lambda fit: wrapq.ChannelOp("mix", torch.eye(2), 0), "stride"),
    ],
)
def test_a_step_that_breaks_the_rules_is_told(phase, act, message):
    step = type("Broken", (wrapq.Step,), {"phase": phase, "on_group": staticmethod(act)})
    with pytest.raises(wrapq.Error, match=message):
        quantized_with(step)


@pytest.mark.parametrize("step", [int, 3, Balance(), lambda: None])
def test_only_steps_are_taken(step):
    with pytest.raises(wrapq.Error, match=r"wrapq\.Step"):
        wrapq.Recipe(steps=[step])


def test_classes_of_one_name_stay_apart():
    first, second, third = (type(name, (wrapq.Step,), {}) for name in ("Twin", "Twin", "gptq"))
    recipe = wrapq.Recipe()
    recipe.steps = [first, second, first, third, "gptq"]
    assert recipe.steps[0] == recipe.steps[2] == "Twin"
    assert len(set(recipe.steps)) == 4


def test_devices(llama):
    on_cpu = wrapq.convert(calibrated(llama, "w8a8", texts(), device="cpu"))
    assert outcome(on_cpu) == outcome(wrapq.quantize(llama, "w8a8", texts(), device=torch.device("cpu")))
    for device in ("gpu", "cuda:99"):
        with pytest.raises(wrapq.Error, match=device):
            calibrated(llama, "w8a8", texts(), device=device)


def test_a_new_target_changes_only_what_the_preset_chose(tmp_path):
    recipe = wrapq.Recipe("npu", inputs=wrapq.Spec("uint8", observer="mse"), kv_cache="fp8_e4m3")
    (tmp_path / "recipe.json").write_text(recipe.to_json())
    recipe.target = "tensorrt"
    assert recipe == wrapq.Recipe(
        "npu", "tensorrt", inputs=wrapq.Spec("int8", observer="mse"), kv_cache="fp8_e4m3"
    )
    assert as_recipe(tmp_path / "recipe.json", "tensorrt") == recipe
