"""What `w4a16_thorough` adds: the step `weigh`, and samples that the model writes."""

import pytest
import torch
from hard_models import FIRST_TOKEN, batches, features, harden, mlp, notes, outcome, texts, with_image

import wrapq

pytestmark = pytest.mark.usefixtures("no_gradients")

FRESH = texts(64, seed=9)


def thorough(**changes):
    return wrapq.Recipe("w4a16_thorough", **{"written_samples": 8} | changes)


def divergence(model, q):
    expected, actual = (each(FRESH).logits.log_softmax(-1) for each in (model, q))
    return float((expected.exp() * (expected - actual)).sum(-1).mean())


def fisher_in_transformers(model, ids):
    outputs = {}
    hooks = [
        module.register_forward_hook(lambda _module, _x, y, name=name: outputs.update({name: y}))
        for name, module in model.named_modules()
        if name.endswith("_proj")
    ]
    with torch.enable_grad():
        logits = model(ids).logits.flatten(0, 1)
        drawn = torch.multinomial(logits.softmax(-1), 1, generator=torch.Generator().manual_seed(1))
        loss = torch.nn.functional.cross_entropy(logits, drawn.flatten(), reduction="sum")
        gradients = torch.autograd.grad(loss, list(outputs.values()))
    for hook in hooks:
        hook.remove()
    rows = [each.flatten(0, 1) for each in gradients]
    return {name: each.T @ each for name, each in zip(outputs, rows, strict=True)}


def seen_by_a_step(model, data, steps=(), **changes):
    seen = {"curvature": {}}

    class Spy(wrapq.Step):
        def survey(self, fit, progress):
            seen["fitted"], seen["held_out"] = fit.fitted, fit.held_out

        def on_group(self, fit):
            seen["curvature"] |= {layer.name: layer.curvature for layer in fit.group.layers}

    seen["model"] = wrapq.quantize(model, thorough(steps=[*steps, Spy], **changes), data)
    return seen


def ids_of(samples):
    return [(*each.args, *each.kwargs.values())[0][0].tolist() for each in samples]


def test_the_curvature_is_that_of_transformers(tiny_model):
    ids = texts(256)
    found = seen_by_a_step(tiny_model, [ids], ["weigh"], written_samples=0)["curvature"]
    expected = fisher_in_transformers(tiny_model, ids)
    assert found.keys() == expected.keys()
    for name, (block,) in found.items():
        # The diagonal alone would make any two of them alike. The rest is small, and each side has its own draws.
        pair = (each.triu(1).flatten() for each in (block, expected[name]))
        assert torch.cosine_similarity(*pair, 0) > 0.65, name


@pytest.mark.parametrize(
    "weights", [wrapq.Spec("int4", group_size=32), "int3", wrapq.Spec("uint4", granularity="tensor")], ids=str
)
def test_weighing_brings_the_predictions_closer(llama, weights):
    data = [texts(128)]
    plain, weighed = (
        wrapq.quantize(llama, thorough(weights=weights, steps=steps, written_samples=0), data)
        for steps in (["gptq"], ["weigh", "gptq"])
    )
    assert divergence(llama, weighed) < 0.97 * divergence(llama, plain)


def test_a_wide_layer_is_weighed_in_blocks(make_model):
    model = make_model(intermediate_size=2081, num_hidden_layers=1)
    seen = seen_by_a_step(model, [texts()], ["weigh", "gptq"])
    assert [len(block) for block in seen["curvature"]["model.layers.0.mlp.up_proj"]] == [1040, 1041]
    assert notes(seen["model"], "gptq")["model.layers.0.mlp.up_proj"].applied


def test_written_samples_make_up_for_little_data(llama):
    few, more = (
        wrapq.quantize(llama, thorough(steps=["gptq"], written_samples=count), [texts(4)])
        for count in (0, 32)
    )
    assert divergence(llama, more) < 0.85 * divergence(llama, few)


def test_written_samples_go_on_from_fitted_data(llama):
    data = texts(8)
    seen = seen_by_a_step(llama, [data], written_samples=5)
    fitted = ids_of(seen["fitted"])
    given, written = fitted[:-5], fitted[-5:]
    assert sorted(given + ids_of(seen["held_out"])) == sorted(data.tolist())
    for row in written:
        assert (len(row), row[0]) == (llama.config.max_position_embeddings, FIRST_TOKEN)
        assert bytes(row[1:16]) in b"".join(map(bytes, given))


def test_only_given_rows_are_held_out_of_few_samples(llama):
    def error_of_plain_rounding(count):
        q = wrapq.quantize(llama, thorough(steps=["gptq"], written_samples=count), [texts(2)])
        return notes(q, "gptq")["model.layers.0.self_attn.q_proj"].error_before

    assert error_of_plain_rounding(4) == pytest.approx(error_of_plain_rounding(0), rel=1e-4)


def test_written_samples_set_no_range(llama):
    def scales(count):
        q = wrapq.quantize(llama, wrapq.Recipe(steps=["gptq"], written_samples=count), [texts(4)])
        return [float(each.scale) for name, each in wrapq.quantizers(q).items() if "input" in name]

    assert scales(16) == pytest.approx(scales(0), rel=1e-5)


@pytest.mark.parametrize("count", [-1, 1 << 20])
def test_an_impossible_count_is_refused(count):
    with pytest.raises(wrapq.Error, match="written_samples"):
        thorough(written_samples=count)


@pytest.mark.parametrize("data", [texts(2, 5), texts(8)], ids=["few", "enough"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_preset_leaves_the_float_model_as_it_was(llama, data, dtype):
    model = harden(llama).to(dtype)
    state, before = torch.get_rng_state(), model(FRESH).logits
    q = wrapq.quantize(model, thorough(skip=["*.0.mlp.up_proj"]), [data])
    assert notes(q, "weigh")["model"].applied
    assert divergence(model, q) < divergence(model, wrapq.quantize(model, thorough(steps=[])))
    assert torch.equal(model(FRESH).logits, before)
    assert torch.equal(torch.get_rng_state(), state)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_single_token_is_enough_to_write_from(llama):
    q = wrapq.quantize(llama, thorough(), [texts(1, 1)])
    assert notes(q, "write")["model"].applied
    assert q(FRESH).logits.isfinite().all()


def test_only_onnx_runtime_gets_fp8_scales(llama, tmp_path):
    assert thorough().weights.fp8_scale
    q = wrapq.quantize(llama, thorough(target="compressed-tensors"), [texts()])
    assert not any(each.spec.fp8_scale for each in wrapq.quantizers(q).values())
    assert wrapq.export_checkpoint(q, tmp_path)


@pytest.mark.parametrize(
    ("width", "with_fp8", "without"), [(128, 32, 64), (96, 32, 32), (48, 16, 16), (100, 32, 64)]
)
def test_groups_suit_the_width_and_the_scales(width, with_fp8, without):
    for preset, size in (("w4a16", with_fp8), ("w4a8", without)):
        q = wrapq.prepare(torch.nn.Linear(width, 8), preset)
        assert wrapq.quantizers(q)["weight_quantizer"].spec.group_size == size


def test_a_layer_that_nothing_depends_on(llama):
    llama.model.layers[0].mlp.down_proj.weight.zero_()
    q = wrapq.quantize(llama, thorough(), [texts()])
    assert divergence(llama, q) < divergence(llama, wrapq.quantize(llama, thorough(steps=[])))


def test_images(make_model):
    model = make_model("qwen3_vl")
    data = [with_image(model, texts(seed=seed)) for seed in range(6)]
    q = wrapq.quantize(model, thorough(), data)
    assert notes(q, "weigh")["model"].applied
    plain = wrapq.quantize(model, thorough(steps=[]))
    assert wrapq.compare(model, q, data).sqnr_db > wrapq.compare(model, plain, data).sqnr_db


def test_any_other_model_gets_the_usual_steps_and_is_told():
    recipes = thorough(), wrapq.Recipe("w4a16", weights=thorough().weights)
    q, usual = (wrapq.quantize(mlp(), recipe, batches(features)) for recipe in recipes)
    assert all("decoder" in notes(q, step)["model"].detail for step in ("write", "weigh"))
    assert outcome(q)[0] == outcome(usual)[0]


@pytest.mark.parametrize("stage", ["sampling text", "finding gradients", "running steps"])
def test_an_interrupted_run_resumes_to_the_same_model(llama, stage, tmp_path):
    def interrupt(current, done, _total):
        if (current, done) == (stage, 3):
            raise KeyboardInterrupt

    q, data = wrapq.prepare(harden(llama), thorough()), [texts()]
    with pytest.raises(KeyboardInterrupt):
        wrapq.calibrate(q, data, resume=tmp_path, progress=interrupt)
    wrapq.calibrate(q, data, resume=tmp_path)
    assert outcome(wrapq.convert(q)) == outcome(wrapq.quantize(llama, thorough(), data))
