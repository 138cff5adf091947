import copy
from functools import partial
from typing import Any

import modelopt.torch.quantization as mtq
import torch
from modelopt.torch.quantization.calib import HistogramCalibrator
from modelopt.torch.quantization.config import QuantizerAttributeConfig
from modelopt.torch.quantization.model_calib import enable_stats_collection
from tools.language import float_model, passes, windows_of
from tools.worker import PERCENTILE, Results, activations, range_search, repeated, serve, with_sqnr


def blocks() -> Results:
    """Its NVFP4 and MX need a GPU."""
    x = torch.from_numpy(activations()).flatten(0, 1)
    quantizer = mtq.nn.TensorQuantizer(QuantizerAttributeConfig(num_bits=4, block_sizes={-1: 64}))
    return {"int4": with_sqnr(repeated(partial(quantizer, x)), x.numpy(), quantizer(x).numpy())}


def ranges() -> Results:
    x = activations()

    def find_peak(method: str) -> float:
        calibrator = HistogramCalibrator(8)
        for batch in torch.from_numpy(x):
            calibrator.collect(batch)
        return float(calibrator.compute_amax(method, percentile=PERCENTILE))

    return {name: range_search(partial(find_peak, name), x) for name in ("percentile", "entropy", "mse")}


def _observing(calibrator: str) -> Any:
    config = copy.deepcopy(mtq.INT8_DEFAULT_CFG) | {"algorithm": None}
    for entry in config["quant_cfg"]:
        if entry["quantizer_name"] == "*input_quantizer":
            entry["cfg"]["calibrator"] = calibrator
    model = mtq.quantize(float_model(), config)
    enable_stats_collection(model)
    return model


def calibrate(text: str) -> Results:
    """Without the head, which no quantizer needs."""
    ids = windows_of(text)[0]
    return {
        name: repeated(partial(_observing(calibrator).model, ids, use_cache=False))
        for name, calibrator in (("min/max", "max"), ("histograms", "histogram"))
    }


def simulate(text: str, lengths: list[int]) -> Results:
    windows = windows_of(text)
    model = mtq.quantize(float_model(), mtq.INT8_DEFAULT_CFG, lambda model: model(windows[0]))
    return passes(model, windows, lengths)


serve(blocks, ranges, calibrate, simulate)
