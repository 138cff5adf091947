"""Converted layers, and a text model's calibration and simulation, on a GPU."""

import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from gpu_timing import print_header, print_row, seconds_of
from random_llama import Sizes, write_random_llama
from torch import Tensor, nn

import wrapq

PRESETS = ["w8a8", "w4a16", "fp8"]
# The layers are those of Llama 3.2 1B.
SIZES = Sizes(hidden=2048, intermediate=8192, heads=32, kv_heads=8, vocabulary=32000)
SAMPLES, LENGTH = 32, 512


def simulated_in_floats(of_input: wrapq.Quantizer, weight: Tensor, bias: Tensor, x: Tensor) -> Tensor:
    return nn.functional.linear(of_input(x), weight, bias)


def report_linear(width: int = 4096) -> None:
    print_header(
        f"Linear, {width:,} x {width:,}", "Rows", "Float, µs", "Fake-quant and float, µs", "wrapq, µs"
    )
    for dtype in (torch.float32, torch.bfloat16):
        layer = nn.Linear(width, width, device="cuda", dtype=dtype)
        x = torch.randn(width, width, device="cuda", dtype=dtype)
        for preset in ("w8a8", "fp8"):
            q = wrapq.quantize(nn.Sequential(layer), wrapq.Recipe(preset, steps=[]), [x])
            of_input, of_weight = wrapq.quantizers(q).values()
            in_floats = partial(
                simulated_in_floats, of_input, of_weight.dequantized(dtype).cuda(), layer.bias
            )
            for rows in (x, x[:1]):
                ways = {"float": layer, "in floats": in_floats, "wrapq": q}
                seconds = seconds_of({name: partial(way, rows) for name, way in ways.items()}, calls=10)
                title = f"`{preset}`, {str(dtype).removeprefix('torch.')}"
                print_row(title, f"{len(rows):,}", *(f"{each * 1e6:,.0f}" for each in seconds.values()))


def timed_quantize(model: nn.Module, preset: str, ids: Tensor, device: str) -> tuple[nn.Module, float, float]:
    """The result, the seconds of one run, and the GiB that it took on the GPU at its peak."""
    torch.cuda.reset_peak_memory_stats()
    held, start = torch.cuda.memory_allocated(), time.perf_counter()
    q = wrapq.quantize(model, preset, [ids], device=device)
    torch.cuda.synchronize()
    return q, time.perf_counter() - start, (torch.cuda.max_memory_allocated() - held) / (1 << 30)


def report_text_model(layers: int, with_cpu: bool) -> None:
    ids, fresh = torch.randint(SIZES.vocabulary, (SAMPLES + 8, LENGTH)).split(SAMPLES)
    fresh = fresh.cuda()
    with tempfile.TemporaryDirectory() as folder:
        write_random_llama(Path(folder), SIZES, layers)
        mapped = wrapq.QuantTextModel.from_pretrained(folder)
        on_gpu = wrapq.QuantTextModel.from_pretrained(folder, torch.bfloat16).cuda()
        # Loads the GPU's libraries.
        wrapq.quantize(nn.Sequential(nn.Linear(256, 256)).cuda(), "w4a8", [torch.randn(64, 256).cuda()])

        places = {"GPU": (on_gpu, "cuda"), "host, steps on GPU": (mapped, "cuda")}
        if with_cpu:
            places["host, steps on CPU"] = (mapped, "cpu")
        models: dict[str, nn.Module] = {"bfloat16": on_gpu}
        size = sum(parameter.numel() for parameter in on_gpu.parameters()) / 1e9
        print_header(f"Quantizing {size:.2f}B parameters", "Model on", "Seconds", "GPU peak, GiB", "SQNR, dB")
        for preset in PRESETS:
            for place, (model, device) in places.items():
                q, seconds, peak = timed_quantize(
                    model, preset, ids.cuda() if model is on_gpu else ids, device
                )
                models.setdefault(preset, q)
                sqnr = wrapq.compare(on_gpu, q.cuda(), [fresh[:1]]).sqnr_db
                print_row(f"`{preset}`", place, f"{seconds:.1f}", f"{peak:.1f}", f"{sqnr:.1f}")

        print_header("Running it", f"{fresh.numel():,} tokens, ms", "One token, ms")
        batch, token = (
            seconds_of({name: partial(model, tokens) for name, model in models.items()}, calls=2)
            for tokens in (fresh, fresh[:1, :1])
        )
        for name in models:
            print_row(f"`{name}`", f"{batch[name] * 1e3:.1f}", f"{token[name] * 1e3:.1f}")
