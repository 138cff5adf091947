"""Whole text models: on the GPU, and on the CPU with their steps on the GPU."""

import json
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
import torch
from gpu_checks import Sqnr, never_waiting
from hard_models import PRESETS, applied, harden, texts, with_image

import wrapq

pytest.importorskip("transformers")
pytestmark = pytest.mark.usefixtures("no_gradients")

FRESH = texts(16, seed=9)


def quality(model: Any, q: Any, sqnr: Sqnr) -> float:
    ids = FRESH.to(model.device)
    return sqnr(model(ids).logits[:, 1:], q(ids).logits[:, 1:])


@pytest.mark.parametrize("preset", PRESETS)
def test_from_prepare_to_load(tiny_model: Any, preset: str, sqnr: Sqnr, tmp_path: Path) -> None:
    model, data, ids = harden(tiny_model), texts(16), FRESH.cuda()
    expected = quality(model, wrapq.quantize(model, preset, [data], device="cpu"), sqnr)
    q: Any = wrapq.prepare(model.cuda(), preset)
    assert quality(model, q, sqnr) > 80
    wrapq.calibrate(q, [data.cuda()])
    wrapq.convert(q)
    assert {"smooth", "gptq"} <= applied(q)
    assert quality(model, q, sqnr) > expected - 2
    with wrapq.DisabledScope(wrapq.quantizers(q)):
        assert quality(model, q, sqnr) > 70

    wrapq.save(q, tmp_path)
    loaded: Any = wrapq.load(tmp_path, model)
    assert torch.equal(loaded(ids).logits, q(ids).logits)
    written = [
        each.generate(ids[:2], max_new_tokens=4, min_new_tokens=4, do_sample=False) for each in (q, loaded)
    ]
    assert written[0].shape == (2, ids.shape[1] + 4)
    assert torch.equal(*written)
    on_cpu = wrapq.load(tmp_path, model.cpu())
    assert quality(model, on_cpu, sqnr) == pytest.approx(quality(model.cuda(), q, sqnr), abs=1)


@pytest.mark.parametrize("preset", PRESETS)
def test_only_the_steps_on_the_gpu(llama: Any, preset: str, both_ways: dict[str, Any], sqnr: Sqnr) -> None:
    model, recipe = harden(llama), wrapq.Recipe(preset, **both_ways)
    expected, q = (wrapq.quantize(model, recipe, [texts(16)], device=device) for device in ("cpu", "cuda"))
    assert quality(model, q, sqnr) > quality(model, expected, sqnr) - 2
    assert all(each.scale is not None and each.scale.is_cpu for each in wrapq.quantizers(q).values())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("preset", PRESETS)
def test_half_types_with_padding(
    llama: Any, preset: str, dtype: torch.dtype, both_ways: dict[str, Any]
) -> None:
    mask = torch.ones(16, 32, dtype=torch.long)
    mask[::2, :5] = 0
    recipe, found = wrapq.Recipe(preset, **both_ways), {}
    for device in ("cpu", "cuda"):
        model = llama.to(device, dtype)
        data = [{"input_ids": texts(16).to(device), "attention_mask": mask.to(device)}]
        found[device] = wrapq.compare(model, wrapq.quantize(model, recipe, data, device=device), data).sqnr_db
    assert found["cuda"] > found["cpu"] - 2


@pytest.mark.parametrize("preset", PRESETS)
def test_a_token_is_decoded_without_waiting(llama: Any, preset: str, sqnr: Sqnr) -> None:
    ids, cache = FRESH.cuda(), wrapq.KvCache()
    q = wrapq.quantize(wrapq.QuantTextModel(harden(llama).cuda()), preset, [texts(16).cuda()])
    q(ids[:, :-1], cache=cache)
    with never_waiting():
        last = q(ids[:, -1:], cache=cache)
    assert sqnr(q(ids)[:, -1:], last) > 30


def test_own_text_and_the_verdict(llama: Any) -> None:
    expected, found = (
        wrapq.verdict(wrapq.quantize(llama.to(device), "w8a8", device=device)) for device in ("cpu", "cuda")
    )
    assert found.sqnr_db == pytest.approx(expected.sqnr_db, abs=2)
    assert found.worst_tensors


def test_images(make_model: Callable[..., Any]) -> None:
    model = make_model("qwen3_vl").cuda()
    data = [{name: x.cuda() for name, x in with_image(model, texts(seed=seed)).items()} for seed in range(6)]
    assert wrapq.compare(model, wrapq.quantize(model, "w8a8", data), data).sqnr_db > 22


def test_gradients_pass(llama: Any) -> None:
    q, gradients = wrapq.quantize(llama, "w8a16", [texts()]), []
    for device in ("cpu", "cuda"):
        with torch.enable_grad():
            loss = q.to(device)(FRESH.to(device), labels=FRESH.to(device)).loss
        gradients.append(
            torch.autograd.grad(loss, q.get_parameter("model.layers.0.mlp.up_proj.weight"))[0].cpu()
        )
    assert wrapq.compare(gradients[0], gradients[1]).sqnr_db > 40


def test_resuming_gives_the_same_model(llama: Any, tmp_path: Path) -> None:
    def interrupt(stage: str, done: int, _total: int) -> None:
        if stage == "running steps" and done == 5:
            raise KeyboardInterrupt

    model, data, ids = harden(llama).cuda(), [texts().cuda()], FRESH.cuda()
    with pytest.raises(KeyboardInterrupt):
        wrapq.quantize(model, "w4a8", data, resume=tmp_path, progress=interrupt)
    resumed = wrapq.quantize(model, "w4a8", data, resume=tmp_path)
    assert torch.equal(resumed(ids).logits, wrapq.quantize(model, "w4a8", data)(ids).logits)


@pytest.mark.parametrize("preset", PRESETS)
def test_the_export_does_not_depend_on_the_device(
    llama: Any, preset: str, sqnr: Sqnr, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    pytest.importorskip("onnx")
    pytest.importorskip("onnxruntime")
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "onnx")
    from onnx_files import Exported

    q, logits = wrapq.quantize(harden(llama).cuda(), preset, [texts(16).cuda()]), []
    for device in ("cuda", "cpu"):
        wrapq.export_onnx(q.to(device), tmp_path / "model.onnx")
        logits.append(Exported(tmp_path / "model.onnx", optimize=False).decode(FRESH)["logits"])
    assert sqnr(*logits) > 30


def test_the_command_over_nccl(checkpoint: Path, tmp_path: Path) -> None:
    pytest.importorskip("rich")
    ranks = min(torch.cuda.device_count(), 2)
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        f"--nproc-per-node={ranks}",
        "-m",
        "--",
    ]
    command = ["wrapq", "quantize", os.fspath(checkpoint), "-o", os.fspath(tmp_path / "model.onnx"), "--json"]
    result = json.loads(subprocess.check_output([*launch, *command], text=True))
    assert result["bytes"] == (tmp_path / "model.onnx").stat().st_size


@pytest.mark.parametrize("home", ["cpu", "cuda"])
def test_the_thorough_preset(llama: Any, home: str, sqnr: Sqnr) -> None:
    model, recipe = harden(llama), wrapq.Recipe("w4a16_thorough", written_samples=8)
    expected = quality(model, wrapq.quantize(model, recipe, [texts(16)], device="cpu"), sqnr)
    q = wrapq.quantize(model.to(home), recipe, [texts(16).to(home)], device="cuda")
    assert "weigh" in applied(q)
    assert quality(model, q, sqnr) > expected - 2
