"""prepare, calibrate, convert and compare on text models."""

import copy
import json
import shutil
import subprocess
import sys

import pytest
import torch
from transformers import BatchEncoding

import wrapq


def scales(model):
    return {name: quantizer.scale.tolist() for name, quantizer in wrapq.quantizers(model).items()}


def test_the_original_is_left_as_it_was(tiny_model, both_ways, make_ids):
    before, types = copy.deepcopy(tiny_model.state_dict()), [type(part) for part in tiny_model.modules()]
    q = wrapq.quantize(tiny_model, wrapq.Recipe(**both_ways), [make_ids()])
    assert {name for name in q.state_dict() if not name.startswith("wrapq.")} == before.keys()
    q.load_state_dict({name: torch.zeros_like(value) for name, value in before.items()})
    q.half()
    assert [type(part) for part in tiny_model.modules()] == types
    torch.testing.assert_close(tiny_model.state_dict(), before, rtol=0, atol=0)


def test_a_mapped_model_is_copied_with_its_edits(checkpoint, make_ids):
    model = wrapq.QuantTextModel.from_pretrained(checkpoint)
    model.model.layers[0].mlp.up_proj.weight.data.mul_(2)
    expected = model(make_ids())
    q = wrapq.prepare(model)
    torch.testing.assert_close(q(make_ids()), expected)
    assert q.lm_head.weight is q.model.embed_tokens.weight
    for parameter in q.parameters():
        parameter.data.zero_()
    assert torch.equal(model(make_ids()), expected)
    assert not wrapq.quantizers(model)


def test_a_layer_of_a_text_model_can_be_prepared_alone(checkpoint, llama, make_ids, sqnr):
    states = llama(make_ids(), output_hidden_states=True).hidden_states
    q = wrapq.prepare(wrapq.QuantTextModel.from_pretrained(checkpoint).model.layers[0])
    assert sqnr(states[1], q(states[0])) > 80


def test_swapped_parameters_are_used(llama, make_model, make_ids, sqnr):
    q, other = wrapq.prepare(llama), make_model(seed=1)
    q(make_ids())
    q.load_state_dict(other.state_dict(), assign=True)
    assert sqnr(other(make_ids()).logits, q(make_ids()).logits) > 80


@pytest.mark.parametrize(("preset", "least_db"), [("w8a8", 22), ("w8a16", 28)])
def test_presets_round_and_stay_close(tiny_model, preset, least_db, both_ways, make_ids, sqnr):
    q = wrapq.quantize(
        tiny_model, wrapq.Recipe(preset, **both_ways), (make_ids(4, 24, seed) for seed in range(4))
    )
    ids = make_ids(32, 12, seed=9)
    with torch.no_grad():
        assert least_db < sqnr(tiny_model(ids).logits, q(ids).logits) < 70
    assert q.generate(ids, max_new_tokens=3, min_new_tokens=3).shape == (32, 15)


def test_w4a16_is_the_float_model_with_rounded_weights(tiny_model, make_ids, sqnr):
    q = wrapq.quantize(tiny_model, wrapq.Recipe("w4a16", steps=[]))
    with torch.no_grad():
        for name, quantizer in wrapq.quantizers(q).items():
            tiny_model.get_parameter(name.removesuffix("_quantizer")).copy_(quantizer.dequantized())
        # What is left is the target's own rounding of each input to 8 bits.
        assert sqnr(tiny_model(make_ids()).logits, q(make_ids()).logits) > 28


def test_gradients_pass_a_converted_model(llama, both_ways, make_ids):
    q = wrapq.quantize(llama, wrapq.Recipe(**both_ways), make_ids())
    q(make_ids(), labels=make_ids()).loss.backward()
    assert q.model.layers[0].mlp.up_proj.weight.grad.abs().sum() > 0


def test_quantizers_are_named_after_the_float_modules(tiny_model):
    found, modules = wrapq.quantizers(wrapq.prepare(tiny_model)), dict(tiny_model.named_modules())
    assert all(name.rpartition(".")[0] in modules for name in found)
    first = next(name for name in found if name.endswith("layers.1.self_attn.q_proj.input_quantizer"))
    alias = first.replace("q_proj", "v_proj")
    assert alias in found
    assert alias not in list(found)
    assert found[alias] is found.get(alias) is found[first]
    assert found[first].scale is None
    with pytest.raises(KeyError):
        found["nothing"]


def test_disabled_quantizers_give_the_float_model(llama, both_ways, make_ids, sqnr):
    q = wrapq.quantize(llama, wrapq.Recipe(**both_ways), make_ids())
    for quantizer in wrapq.quantizers(q).values():
        quantizer.enabled = False
    with torch.no_grad():
        assert sqnr(llama(make_ids()).logits, q(make_ids()).logits) > 80


@pytest.mark.parametrize("placement", ["matmuls", "attention", "everything"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_sets_no_range(tiny_model, side, placement, both_ways, make_ids):
    with torch.no_grad():
        tiny_model.get_input_embeddings().weight[0] = 0
        tiny_model.get_input_embeddings().weight[0, 0] = 50
    ids, pad = make_ids(2, 10), (6, 0) if side == "left" else (0, 6)
    mask = torch.nn.functional.pad(torch.ones_like(ids), pad)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    padded = {
        "input_ids": torch.nn.functional.pad(ids, pad),
        "attention_mask": mask,
        "position_ids": positions,
    }
    recipe = wrapq.Recipe(placement=placement, **both_ways)
    expected, actual = (scales(wrapq.quantize(tiny_model, recipe, [batch])) for batch in (ids, padded))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=0)


def test_every_form_of_data_gives_the_same_scales(llama, both_ways, make_ids):
    ids, recipe = make_ids(), wrapq.Recipe(**both_ways)
    keywords = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    forms = [
        ids,
        keywords,
        iter([(ids,)]),
        [[ids, None]],
        [BatchEncoding(keywords)],
        [keywords | {"labels": ids}],
    ]
    expected = scales(wrapq.quantize(llama, recipe, [ids]))
    assert [scales(wrapq.quantize(llama, recipe, form)) for form in forms] == [expected] * len(forms)


def test_calibration_does_not_run_the_head(llama, both_ways, make_ids):
    q, calls = wrapq.prepare(llama, wrapq.Recipe(**both_ways)), []
    q.lm_head.register_forward_hook(lambda *_: calls.append(1))
    wrapq.calibrate(q, [make_ids()])
    assert not calls
    assert wrapq.quantizers(q)["model.layers.1.mlp.down_proj.input_quantizer"].has_data


def test_without_data_a_model_samples_its_own(checkpoint, llama):
    state, stages = torch.get_rng_state(), set()
    loaded = wrapq.quantize(checkpoint, progress=lambda stage, done, total: stages.add(stage))
    assert torch.equal(torch.get_rng_state(), state)
    assert stages >= {"sampling text", "running steps"}
    torch.testing.assert_close(scales(loaded), scales(wrapq.quantize(llama)), rtol=1e-4, atol=0)


def test_progress_can_stop_the_work(llama, make_ids):
    def interrupt(stage, done, total):
        raise KeyboardInterrupt

    data = iter([make_ids()] * 3)
    with pytest.raises(KeyboardInterrupt):
        wrapq.calibrate(wrapq.prepare(llama, wrapq.Recipe(steps=[])), data, progress=interrupt)
    assert len(list(data)) == 2


def test_compare_leaves_out_padding(llama, make_ids, sqnr):
    ids, mask = make_ids(), torch.ones(2, 12, dtype=torch.long)
    mask[0, 7:] = 0
    q = wrapq.quantize(llama, "w8a8", ids)
    with torch.no_grad():
        expected, actual = (model(ids, mask).logits[mask.bool()] for model in (llama, q))
    for batch in ((ids, mask), {"input_ids": ids, "attention_mask": mask, "labels": ids}):
        result = wrapq.compare(llama, q, [batch])
        assert (result.name, result.elements) == ("logits", expected.numel())
        assert result.sqnr_db == pytest.approx(sqnr(expected, actual), abs=1e-3)
        assert result.peir == pytest.approx(
            float((actual - expected).abs().max() / (expected.max() - expected.min()))
        )
    assert [other.name for other in result.others] == ["loss"]


def test_compare_pairs_a_tensor_with_transformers_first_output(llama, checkpoint, make_ids):
    assert wrapq.compare(llama, wrapq.QuantTextModel.from_pretrained(checkpoint), make_ids()).sqnr_db > 80


def test_compare_tensors():
    result = wrapq.compare(torch.tensor([0.0, 1, 4]), torch.tensor([0.0, 2, 4]))
    assert (result.peir, result.mean_abs_diff) == pytest.approx((1 / 4, 1 / 3))
    assert "Quantization Error Summary" in str(result)
    assert repr(result) == str(result)
    assert "<svg" in result._repr_html_()


def test_a_recipe_may_be_a_file(llama, tmp_path):
    recipe = wrapq.Recipe("w8a8", skip=["lm_head"], overrides={"*.down_proj.input_quantizer": "int16"})
    path = tmp_path / "recipe.json"
    path.write_text(json.dumps(json.loads(recipe.to_json()), indent=2), encoding="utf-8-sig")
    for given in (path, str(path)):
        q = wrapq.prepare(llama, given)
        assert wrapq.as_model(q).recipe == recipe
    assert wrapq.quantizers(q)["model.layers.0.mlp.down_proj.input_quantizer"].spec.format == "int16"
    assert "lm_head.weight_quantizer" not in wrapq.quantizers(q)


def test_a_folder_is_quantized_without_slow_imports(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint, tmp_path / "model")
    script = (
        "import sys, wrapq; wrapq.quantize(sys.argv[1], 'w4a16');"
        "print(*sorted({'transformers', 'onnxruntime', 'rich', 'torch._dynamo'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, folder], text=True) == "\n"


def test_a_disabled_scope_gives_the_float_outputs(llama, make_ids, sqnr):
    q = wrapq.quantize(llama, "w4a8", [make_ids(8)])
    rounded = q(make_ids()).logits
    with wrapq.DisabledScope(wrapq.quantizers(q)):
        assert sqnr(llama(make_ids()).logits, q(make_ids()).logits) > 80
    assert torch.equal(q(make_ids()).logits, rounded)
