from functools import partial
from typing import Any

import onnx
from onnxruntime import quantization
from onnxruntime.quantization.calibrate import HistogramCollector
from tools.worker import PERCENTILE, Results, activations, feeds_in, measured, range_search, serve


class Reader(quantization.CalibrationDataReader):
    def __init__(self, feeds: list[Any]) -> None:
        self.feeds = feeds
        self.set_range(0, len(feeds))

    def __len__(self) -> int:
        return len(self.feeds)

    def set_range(self, start_index: int, end_index: int) -> None:
        self.rest = iter(self.feeds[start_index:end_index])

    def get_next(self) -> Any:
        return next(self.rest, None)


def ranges() -> Results:
    x = activations()

    def find_peak(method: str) -> float:
        collector = HistogramCollector(method, True, 2048, 128, PERCENTILE, "same")
        for batch in x:
            collector.collect({"x": [batch]})
        return float(collector.compute_collection_result()["x"][1])

    return {name: range_search(partial(find_peak, name), x) for name in ("percentile", "entropy")}


def file_to_file(method: str, source: str, output: str, data: str, is_transformer: bool) -> Results:
    """Its best settings: unsigned inputs and a scale for each channel. In a transformer, only weighted products."""
    options: dict[str, Any] = {
        "per_channel": True,
        "activation_type": quantization.QuantType.QUInt8,
        "extra_options": {},
    }
    if is_transformer:
        graph = onnx.load(source).graph
        weights = {tensor.name for tensor in graph.initializer}
        options["nodes_to_quantize"] = [
            node.name
            for node in graph.node
            if node.op_type in ("MatMul", "Gemm") and node.input[1] in weights
        ]
        options["op_types_to_quantize"] = options["extra_options"]["OpTypesToExcludeOutputQuantization"] = [
            "MatMul",
            "Gemm",
        ]
    if method == "percentile":
        options["calibrate_method"] = quantization.CalibrationMethod.Percentile
        # A sample at a time, since it cannot stack those of different lengths.
        options["extra_options"] |= {"CalibStridedMinMax": 1, "CalibPercentile": PERCENTILE}
    reader = Reader(feeds_in(data))
    with measured() as result:
        quantization.quantize_static(source, output, reader, **options)
    return {"file": result}


serve(ranges, file_to_file)
