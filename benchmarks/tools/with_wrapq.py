from functools import partial

import torch
from tools.worker import (
    PERCENTILE,
    Results,
    activations,
    feeds_in,
    measured,
    range_search,
    repeated,
    serve,
    with_sqnr,
)

import wrapq

FLOAT_ENDS = ["*.embed_tokens", "lm_head"]


def blocks() -> Results:
    x = torch.from_numpy(activations()).flatten(0, 1)
    specs = {"int4": wrapq.Spec("int4", group_size=64, dynamic=True)}
    specs |= {name: wrapq.Recipe(name).inputs for name in ("nvfp4", "mxfp4", "mxfp8")}
    results = {}
    for name, spec in specs.items():
        quantizer = wrapq.Quantizer("x", spec)
        quantizer(x)
        quantizer.freeze()
        results[name] = with_sqnr(repeated(partial(quantizer, x)), x.numpy(), quantizer(x).numpy())
    return results


def ranges() -> Results:
    x = activations()

    def find_peak(observer: str) -> float:
        options = {"percentile": PERCENTILE} if observer == "percentile" else {}
        quantizer = wrapq.Quantizer("x", wrapq.Spec("int8", observer=observer, observer_options=options))
        for batch in torch.from_numpy(x):
            quantizer.observe(batch)
        quantizer.freeze()
        return float(quantizer.scale) * 127

    return {name: range_search(partial(find_peak, name), x) for name in ("percentile", "entropy", "mse")}


def calibrate(text: str) -> Results:
    from tools.language import float_model, windows_of

    from wrapq.timing import turns_of

    model, ids = float_model(), windows_of(text)[0]
    jobs = {"float": partial(wrapq.QuantTextModel(model).decode, input_ids=ids)}
    for name, observer in (("min/max", "minmax"), ("histograms", "percentile")):
        recipe = wrapq.Recipe(steps=[], inputs=wrapq.Spec("uint8", observer=observer))
        jobs[name] = partial(wrapq.calibrate, wrapq.prepare(model, recipe), [ids])
    return {name: {"seconds": seconds} for name, seconds in turns_of(jobs, 5).items()}


def _plainly_quantized(preset: str, text: str, skip: list[str]) -> tuple[torch.nn.Module, list[torch.Tensor]]:
    from tools.language import float_model, windows_of

    windows = windows_of(text)
    return wrapq.quantize(float_model(), wrapq.Recipe(preset, steps=[], skip=skip), windows[:1]), windows


def simulate(preset: str, text: str, lengths: list[int]) -> Results:
    from tools.language import passes

    return passes(*_plainly_quantized(preset, text, FLOAT_ENDS), lengths)


def generate(text: str) -> Results:
    from tools.language import generating

    return {preset: generating(*_plainly_quantized(preset, text, [])) for preset in ("w8a8", "w4a16")}


def with_steps(preset: str, text: str, other_text: str) -> Results:
    from tools.language import MODEL, windows_of, with_perplexity

    torch.set_grad_enabled(False)
    model, windows = wrapq.QuantTextModel.from_pretrained(MODEL), windows_of(text)
    with measured() as result:
        quantized = wrapq.quantize(model, wrapq.Recipe(preset, skip=FLOAT_ENDS), windows)
    return {"steps": with_perplexity(result, quantized, other_text)}


def file_to_file(method: str, source: str, output: str, data: str, is_transformer: bool) -> Results:
    del is_transformer  # No setting depends on it.
    import onnxruntime  # noqa: F401 (imports are not timed)

    observer = (
        {"observer": "percentile", "observer_options": {"percentile": PERCENTILE}}
        if method == "percentile"
        else {}
    )
    recipe = (
        wrapq.Recipe() if method == "best" else wrapq.Recipe(steps=[], inputs=wrapq.Spec("uint8", **observer))
    )
    feeds = feeds_in(data)
    with measured() as result:
        wrapq.export_onnx(wrapq.quantize(source, recipe, feeds), output)
    return {"file": result}


def grow(folder: str, samples: int, length: int, steps: bool) -> Results:
    ids = torch.randint(1000, (samples, 1, length), generator=torch.Generator().manual_seed(0))
    with measured() as result:
        wrapq.quantize(folder, wrapq.Recipe("w4a16", **({} if steps else {"steps": []})), list(ids))
    return {"model": result}


serve(blocks, ranges, calibrate, simulate, generate, with_steps, file_to_file, grow)
