"""Distillation moves only scales, and only where that brings the output nearer the float model's."""

import pytest
import torch
from hard_models import batches, calibrated, features, harden, mlp, notes, outcome, texts, without_rounding

import wrapq

pytestmark = pytest.mark.usefixtures("no_gradients")
# Plain rounding on the scales of min/max leaves the most to win.
COARSE = wrapq.Recipe("w4a16", weights=wrapq.Spec("int3", group_size=20), tables=None)


def with_steps(recipe, *steps):
    copy = wrapq.Recipe.from_json(recipe.to_json())
    copy.steps = list(steps)
    return copy


def divergence(model, quantized, ids):
    expected, actual = (each(ids).logits.log_softmax(-1) for each in (model, quantized))
    return (expected.exp() * (expected - actual)).sum(-1).mean().item()


@pytest.fixture(scope="module")
def student(make_model):
    model = make_model()
    with torch.no_grad():
        return model, wrapq.quantize(model, with_steps(COARSE, "gptq", "distill"), texts(16))


def test_it_lowers_the_divergence_on_fresh_text(student):
    model, distilled = student
    note = notes(distilled, "distill")["model"]
    assert note.applied
    assert note.error_after < note.error_before
    solved = wrapq.quantize(model, with_steps(COARSE, "gptq"), texts(16))
    fresh = texts(32, seed=9)
    assert divergence(model, distilled, fresh) < 0.95 * divergence(model, solved, fresh)


def test_its_note_gives_the_divergence_of_the_converted_model(student):
    model, distilled = student
    held_out = texts(16)[3::4]
    expected = notes(distilled, "distill")["model"].error_after
    assert divergence(model, distilled, held_out) == pytest.approx(expected, rel=0.01)


def test_scales_still_fit_float16_and_parameters_get_no_gradient(student):
    _, distilled = student
    assert all(torch.equal(q.scale.half().float(), q.scale) for q in wrapq.quantizers(distilled).values())
    assert all(parameter.grad is None for parameter in distilled.parameters())


def test_the_model_is_float_until_it_is_converted(llama, sqnr):
    prepared = calibrated(
        harden(llama), with_steps(wrapq.Recipe("w4a8"), "rotate", "gptq", "distill"), texts()
    )
    fresh = texts(seed=9)
    assert sqnr(llama(fresh).logits, prepared(fresh).logits) > 80
    assert sqnr(llama(fresh).logits, without_rounding(wrapq.convert(prepared))(fresh).logits) > 80


def test_a_plain_module_keeps_its_codes_and_gains(sqnr):
    model, data, fresh = mlp(), batches(features), features(seed=99)
    solved, distilled = (
        wrapq.quantize(model, with_steps(COARSE, "gptq", *more), data) for more in ([], ["distill"])
    )
    for before, after in zip(*(wrapq.quantizers(q).values() for q in (solved, distilled)), strict=True):
        assert torch.equal(before.codes(), after.codes())
    assert notes(distilled, "distill")["model"].applied
    assert sqnr(model(fresh), distilled(fresh)) > sqnr(model(fresh), solved(fresh))


def test_without_rounded_weights_it_says_so():
    q = wrapq.quantize(mlp(), with_steps(COARSE, "distill"), batches(features))
    note = notes(q, "distill")["model"]
    assert not note.applied
    assert "no step has rounded" in note.detail


def test_it_is_never_judged_on_what_it_fitted():
    q = wrapq.quantize(mlp(), with_steps(COARSE, "gptq", "distill"), [features(8)])
    note = notes(q, "distill")["model"]
    assert not note.applied
    assert "four samples" in note.detail


def test_it_runs_in_inference_mode(student):
    model, distilled = student
    with torch.inference_mode():
        again = wrapq.quantize(model, with_steps(COARSE, "gptq", "distill"), texts(16))
    assert outcome(again) == outcome(distilled)


def test_a_run_stopped_while_distilling_resumes_to_the_same_model(student, tmp_path):
    model, distilled = student
    recipe = with_steps(COARSE, "gptq", "distill")

    def stop(stage, done, _total):
        if (stage, done) == ("distilling", 2):
            raise InterruptedError

    prepared = wrapq.prepare(model, recipe)
    with pytest.raises(InterruptedError):
        wrapq.calibrate(prepared, texts(16), resume=tmp_path, progress=stop)
    stages = []
    wrapq.calibrate(prepared, texts(16), resume=tmp_path, progress=lambda stage, *_: stages.append(stage))
    assert stages.count("resuming") == 8
    assert outcome(wrapq.convert(prepared)) == outcome(distilled)


def test_continued_text_keeps_its_prompt_and_follows_the_model(checkpoint):
    model = wrapq.QuantTextModel.from_pretrained(checkpoint)
    prompts = texts(1, 5).expand(2000, 5)
    written = wrapq.continue_text(model, prompts, 1)
    assert torch.equal(written[:, :5], prompts)
    expected = model(prompts[:1])[0, -1].softmax(-1)
    assert (written[:, 5].bincount(minlength=128) / 2000 - expected).abs().max() < 0.03
