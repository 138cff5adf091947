"""How calibration with steps treats its data, its model, failures and earlier runs."""

import copy

import pytest
import torch
from hard_models import (
    applied,
    batches,
    calibrated,
    features,
    harden,
    mlp,
    notes,
    outcome,
    texts,
    without_rounding,
)
from torch import nn

import wrapq


@pytest.fixture
def hard_llama(llama):
    return harden(llama)


@pytest.fixture(params=["text w8a8", "text w4a16", "text npu", "mlp w4a8"])
def job(request, hard_llama):
    """A model, a preset and data."""
    kind, preset = request.param.split()
    return (
        (hard_llama, preset, list(texts().split(2))) if kind == "text" else (mlp(), preset, batches(features))
    )


def output(model, batch):
    with torch.no_grad():
        result = model(batch)
    return getattr(result, "logits", result)


class Stop:
    """A progress callback that interrupts the work at its `count`th report of `stage`."""

    def __init__(self, stage, count):
        self.stage, self.left = stage, count

    def __call__(self, stage, done, total):
        self.left -= stage == self.stage
        if self.left == 0:
            raise KeyboardInterrupt


def test_parameters_and_data_are_never_written(job):
    model, preset, data = job
    before, data_before = copy.deepcopy(model.state_dict()), copy.deepcopy(data)
    q = wrapq.quantize(model, preset, data)
    assert applied(q) >= {"smooth", "gptq"}
    output(q, data[0])
    for each in (model, q):
        torch.testing.assert_close({name: each.state_dict()[name] for name in before}, before, rtol=0, atol=0)
    torch.testing.assert_close(data, data_before, rtol=0, atol=0)


def test_the_same_inputs_give_the_same_result_whatever_the_seed(job):
    results = []
    for seed in (1, 2):
        state = torch.manual_seed(seed).get_state()
        results.append(outcome(wrapq.quantize(*job)))
        assert torch.equal(torch.get_rng_state(), state)
    assert results[0] == results[1]


def test_a_generator_may_fill_the_same_buffer_again(job):
    model, preset, data = job
    buffer = torch.empty_like(data[0])
    refilled = (buffer.copy_(batch) for batch in data)
    assert outcome(wrapq.quantize(model, preset, refilled)) == outcome(wrapq.quantize(*job))


def test_empty_batches_count_for_nothing(job):
    model, preset, data = job
    empty = data[0][:0]
    with_gaps = [empty, *data[:2], empty, *data[2:], empty]
    assert outcome(wrapq.quantize(model, preset, with_gaps)) == outcome(wrapq.quantize(*job))
    with pytest.raises(wrapq.Error, match="empty"):
        wrapq.quantize(model, preset, [empty, empty])


@pytest.mark.parametrize("side", ["left", "right"])
def test_steps_see_no_padding(side, hard_llama):
    with torch.no_grad():
        hard_llama.get_input_embeddings().weight[0, 0] = 500
    rows = [ids[None, : 20 + index] for index, ids in enumerate(texts())]
    ids = nn.utils.rnn.pad_sequence([row[0] for row in rows], batch_first=True, padding_side=side)
    ids = torch.cat([ids, torch.zeros_like(ids[:1])])
    padded = {"input_ids": ids, "attention_mask": ids != 0}
    assert outcome(wrapq.quantize(hard_llama, "w4a16", padded)) == outcome(
        wrapq.quantize(hard_llama, "w4a16", rows)
    )


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = mlp()

    def forward(self, x, attention_mask=None):
        return self.mlp(x)


def test_padding_of_a_plain_module_sets_no_range(both_ways):
    real = [x.view(4, 32, 64) for x in batches(features)]
    mask = nn.functional.pad(torch.ones(4, 32), (0, 5))
    padded = [{"x": nn.functional.pad(x, (0, 0, 0, 5), value=1e4), "attention_mask": mask} for x in real]
    expected, actual = (
        {
            name: each.scale
            for name, each in wrapq.quantizers(
                wrapq.quantize(Masked(), wrapq.Recipe(**both_ways), data)
            ).items()
        }
        for data in (real, padded)
    )
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=0)


def test_held_out_samples_set_ranges_too():
    for place in range(8):
        data = batches(features)
        data[place] = data[place] * 50
        q = wrapq.quantize(mlp(), wrapq.Recipe(steps=["gptq"]), data)
        expected = (data[place].max() - data[place].min()) / 255
        torch.testing.assert_close(wrapq.quantizers(q)["0.input_quantizer"].scale.squeeze(), expected)


def test_a_second_calibration_only_widens_ranges(hard_llama):
    q, once = (calibrated(hard_llama, "npu", texts()) for _ in range(2))
    wrapq.calibrate(q, {"inputs_embeds": 9 * features().view(4, 32, 64)})
    before = {
        name: tuple(each.range()) for name, each in wrapq.quantizers(once).items() if "weight" not in name
    }
    after = {name: tuple(wrapq.quantizers(q)[name].range()) for name in before}
    assert all(after[name][0] <= low and after[name][1] >= high for name, (low, high) in before.items())
    assert after != before
    (first, first_notes), (second, second_notes) = (outcome(wrapq.convert(each)) for each in (once, q))
    assert first_notes == second_notes
    assert all(first[name] == second[name] for name in first.keys() - before.keys())


def test_calls_before_calibration_leave_no_range(job):
    model, preset, data = job
    q = wrapq.prepare(model, preset)
    output(q, data[0].flip(-1))
    with pytest.raises(wrapq.Error, match="steps have not run"):
        wrapq.convert(q)
    wrapq.calibrate(q, data)
    assert outcome(wrapq.convert(q)) == outcome(wrapq.quantize(*job))


@pytest.mark.parametrize(("stage", "count"), [("running steps", 2), ("running steps", 3), ("calibrating", 2)])
def test_an_interrupted_calibration_leaves_the_model_as_it_was(job, stage, count):
    model, preset, data = job
    if stage == "calibrating" and hasattr(model, "lm_head"):  # Its steps leave nothing to observe.
        stage, count = "running steps", 9
    q = wrapq.prepare(model, preset)
    before = output(q, data[0])
    with pytest.raises(KeyboardInterrupt):
        wrapq.calibrate(q, data, progress=Stop(stage, count))
    assert not wrapq.step_notes(q)
    assert all(each.enabled and not each.has_codes for each in wrapq.quantizers(q).values())
    assert torch.equal(output(q, data[0]), before)
    wrapq.calibrate(q, data)
    assert outcome(wrapq.convert(q)) == outcome(wrapq.quantize(*job))


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("place", [0, 7], ids=["fitted", "held out"])
@pytest.mark.parametrize("preset", ["w8a8", "w4a16"])
def test_a_failed_calibration_names_the_tensor_and_can_be_run_again(preset, place, value):
    data, q = batches(features), wrapq.prepare(mlp(), preset)
    data[place][3, 3] = value
    with pytest.raises(wrapq.Error, match=r"(NaN|infinity).*'0\.input_quantizer'"):
        wrapq.calibrate(q, data)
    wrapq.calibrate(q, batches(features))
    assert outcome(wrapq.convert(q)) == outcome(wrapq.quantize(mlp(), preset, batches(features)))


def resumed(model, preset, data, folder):
    """The converted model, and the number of groups that it took from the folder."""
    stages = []
    q = calibrated(model, preset, data, resume=folder, progress=lambda stage, *_: stages.append(stage))
    return wrapq.convert(q), stages.count("resuming")


def interrupt(model, preset, data, folder, groups):
    with pytest.raises(KeyboardInterrupt):
        calibrated(model, preset, data, resume=folder, progress=Stop("running steps", groups + 1))


def test_a_resumed_run_gives_the_same_model(job, tmp_path):
    model, _, data = job
    whole = wrapq.quantize(*job)
    for groups in (1, 2) if isinstance(model, nn.Sequential) else (1, 2, 3, 8):
        interrupt(*job, tmp_path / str(groups), groups)
        q, skipped = resumed(*job, tmp_path / str(groups))
        assert skipped == groups
        assert outcome(q) == outcome(whole)
        assert torch.equal(output(q, data[0]), output(whole, data[0]))


def test_a_resumed_run_promotes_the_same_inputs(make_model, tmp_path):
    job = harden(make_model(num_hidden_layers=5)), wrapq.Recipe(steps=["promote"]), texts()
    interrupt(*job, tmp_path, 12)
    q, _ = resumed(*job, tmp_path)
    assert applied(q) == {"promote"}
    assert outcome(q) == outcome(wrapq.quantize(*job))


@pytest.mark.parametrize("change", ["data", "weight", "gain", "recipe"])
def test_the_journal_of_another_job_is_ignored(change, hard_llama, tmp_path):
    data, recipe = texts(), "w8a8"
    interrupt(hard_llama, recipe, data, tmp_path, 4)
    layer = hard_llama.model.layers[0]
    if change == "data":
        data[3, 3] += 1
    elif change == "recipe":
        recipe = "w4a8"
    else:
        (layer.mlp.up_proj if change == "weight" else layer.input_layernorm).weight.data[2] += 1
    q, skipped = resumed(hard_llama, recipe, data, tmp_path)
    assert skipped == 0
    assert outcome(q) == outcome(wrapq.quantize(hard_llama, recipe, data))


def test_a_damaged_journal_is_named(hard_llama, tmp_path):
    interrupt(hard_llama, "w8a8", texts(), tmp_path, 4)
    file = sorted(tmp_path.iterdir())[2]
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(wrapq.Error, match=f"{file.name}.*Delete"):
        resumed(hard_llama, "w8a8", texts(), tmp_path)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("preset", ["w8a8", "w4a16", "npu"])
def test_gradients_follow_the_float_models(preset, mode, hard_llama):
    q, ids = wrapq.prepare(hard_llama, preset), texts(seed=9)
    with mode():
        wrapq.calibrate(q, texts())
        wrapq.convert(q)(ids)
    assert applied(q) >= {"rotate", "smooth", "gptq"}
    for each in (hard_llama, q):
        each(ids, labels=ids).loss.backward()
    for name, parameter in hard_llama.named_parameters():
        if parameter.dim() == 2:
            found = q.get_parameter(name).grad
            assert torch.cosine_similarity(found.flatten(), parameter.grad.flatten(), 0) > 0.5, name


def test_the_gradient_of_a_centred_layer_is_that_of_the_plain_one(sqnr):
    model, x = mlp()[:1], features(seed=99)
    q = wrapq.quantize(model, wrapq.Recipe(steps=["smooth"], inputs="uint5"), batches(features))
    assert "centred" in notes(q, "smooth")["0"].detail
    for each in (model, q):
        each(x).sum().backward()
    assert sqnr(model[0].weight.grad, q[0].weight.grad) > 40


def test_changed_weights_are_rounded_again_and_the_same_ones_are_not(sqnr):
    model, x = mlp(), features(seed=99)
    q = wrapq.quantize(model, "w8a8", batches(features))
    before = outcome(q)
    q.load_state_dict(model.state_dict())
    output(q, x)
    assert outcome(q) == before
    with torch.no_grad():
        model[0].weight.mul_(-0.5)
    q.load_state_dict(model.state_dict())
    assert sqnr(output(model[0], x), output(q[0], x)) > 25
    assert sqnr(output(model, x), output(without_rounding(q), x)) > 80


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_weights_that_passed_through_a_half_type_keep_their_codes(dtype):
    model = mlp()
    q = wrapq.quantize(model, "w4a16", batches(features))
    before = outcome(q)
    for weights in (copy.deepcopy(model).to(dtype), model):
        q.load_state_dict(weights.state_dict())
        output(q, features())
        assert outcome(q) == before


def test_changed_weights_are_not_rounded_plainly_in_silence():
    q = wrapq.quantize(mlp(), "w4a16", batches(features))
    q.load_state_dict({name: value * 0.9 for name, value in q.named_parameters()})
    torch.set_warn_always(True)
    try:
        with pytest.warns(UserWarning, match="has changed since convert"):
            output(q, features())
    finally:
        torch.set_warn_always(False)


def test_a_weight_that_gptq_declined_fills_its_range(hard_llama):
    q = wrapq.quantize(hard_llama, wrapq.Recipe("w8a16", steps=["smooth", "gptq"], tables=None), texts(4, 8))
    declined = [place for place, note in notes(q, "gptq").items() if not note.applied]
    assert any(place.endswith("up_proj") for place in declined)
    for place in declined:
        peaks = wrapq.quantizers(q)[f"{place}.weight_quantizer"].codes().abs().amax(1)
        assert set(peaks.tolist()) <= {0, 127}


class Pooled(nn.Module):
    """Eight tokens of eight channels, so that any axis could be taken for the tokens."""

    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv1d(8, 8, 1), nn.Linear(8, 8)

    def forward(self, x, attention_mask):
        return self.conv(x.transpose(1, 2))[:, :, 0] + self.head(x[:, 0])


@pytest.mark.parametrize("steps", [[], ["gptq"]], ids=str)
def test_padding_is_not_cut_from_an_axis_of_channels(steps):
    x, mask = torch.zeros(16, 8, 8), torch.ones(16, 8)
    x[:, :, 0], x[:, 0, 7] = -1, 50
    x[:, 6:, 0], mask[:, 6:] = -1000, 0
    q = wrapq.quantize(Pooled(), wrapq.Recipe(steps=steps), {"x": x, "attention_mask": mask})
    for layer in ("conv", "head"):
        assert wrapq.quantizers(q)[f"{layer}.input_quantizer"].scale.item() == pytest.approx(51 / 255)


@pytest.mark.parametrize(
    ("step_samples", "observer"), [(256, "minmax"), (5, "minmax"), (256, "moving_average")]
)
def test_ranges_set_during_the_steps_are_those_of_a_pass_of_its_own(llama, step_samples, observer):
    data = list(texts().split(2))
    recipe = wrapq.Recipe(step_samples=step_samples, inputs=wrapq.Spec("uint8", observer=observer))
    during, after = (calibrated(harden(copy.deepcopy(llama)), recipe, data) for _ in range(2))
    inputs = [name for name in wrapq.quantizers(after) if name.endswith("input_quantizer")]
    for name in inputs:
        wrapq.quantizers(after)[name].reset()
    wrapq.calibrate(after, data)
    scales = (
        [wrapq.quantizers(q)[name].scale for name in inputs] for q in map(wrapq.convert, (during, after))
    )
    torch.testing.assert_close(*scales, rtol=1e-4, atol=0)
