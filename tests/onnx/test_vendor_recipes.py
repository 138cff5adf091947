"""What vendors published for TensorRT: DINOv3's INT8 layout, and a study of Grounding DINO in FP8."""

import pytest
import torch
import transformers
from architectures import ARCHITECTURES

import wrapq

PLAIN_FP8 = wrapq.Recipe("fp8", target="tensorrt", steps=[], weights=wrapq.Spec("fp8", granularity="tensor"))


@pytest.fixture(autouse=True)
def seeded_without_gradients(no_gradients):
    torch.manual_seed(0)


def test_dinov3_has_one_layout_as_a_module_and_as_a_file(tmp_path):
    config = transformers.DINOv3ViTConfig(
        hidden_size=32, intermediate_size=64, num_attention_heads=2, image_size=32
    )
    model = transformers.DINOv3ViTModel(config).eval()
    data = [{"pixel_values": torch.randn(2, 3, 32, 32)} for _ in range(2)]
    recipe = wrapq.Recipe("w8a8", target="tensorrt", steps=[], skip=["*.patch_embeddings*"])
    of_module, in_float, of_file = (tmp_path / f"{name}.onnx" for name in ("module", "float", "file"))

    wrapq.export_onnx(wrapq.quantize(model, recipe, data), of_module, example=data[0])
    torch.onnx.export(model, (), in_float, kwargs=data[0], verbose=False)
    wrapq.export_onnx(wrapq.quantize(in_float, recipe, data), of_file)

    for path in (of_module, of_file):
        found = wrapq.inspect(path)
        assert len(found.tensors) == 120
        assert "72 weights, 24 LayerNorm outputs, 12 attention outputs, 12 GELU outputs" in found.summary
    assert wrapq.diff(of_module, of_file).layout == []


def test_plain_fp8_scales_are_amax_over_448():
    layer, x = torch.nn.Linear(16, 16), torch.randn(8, 16)
    found = wrapq.quantizers(wrapq.quantize(torch.nn.Sequential(layer), PLAIN_FP8, [x]))
    torch.testing.assert_close(found["0.weight_quantizer"].scale.squeeze(), layer.weight.abs().max() / 448)
    torch.testing.assert_close(found["0.input_quantizer"].scale.squeeze(), x.abs().max() / 448)


@pytest.mark.filterwarnings("ignore:.*stay in float")
def test_grounding_dino_is_studied_in_ten_parts():
    build, make_batch = ARCHITECTURES["grounding_dino"]
    parts = {
        "text tower": "model.text_backbone",
        "vision tower": "model.backbone",
        "vision projection": "model.input_proj_vision",
        "text projection": "model.text_projection",
        "fusion": "*.fusion_layer",
        "text enhancer": "*.text_enhancer_layer",
        "deformable encoder": "*.deformable_layer",
        "query selection": "model.enc_output",
        "decoder": "model.decoder.layers",
        "reference points": "model.decoder.reference_points_head",
    }
    calibration, data = ([make_batch(2) for _ in range(3)] for _ in range(2))
    found = wrapq.study(build().eval(), PLAIN_FP8, calibration, data, parts, timed=False)
    assert sorted(part.name for part in found.parts) == sorted(parts)
    sqnr_db = {part.name: part.sqnr_db for part in found.parts}
    # The fusion layers start with a gain of 1e-4, so their error hardly reaches the output.
    assert 0 < sqnr_db["vision tower"] < 60 < sqnr_db["fusion"]
    assert found.everything.bytes < min(part.bytes for part in found.parts)
