"""Block formats, and searches for a range."""

from collections.abc import Iterator

from harness import Bench, Row, fastest

JOBS = {
    "blocks": (
        ["ModelOpt", "llm-compressor"],
        {
            "int4": "Fake-quant int4, groups of 64",
            "nvfp4": "Fake-quant NVFP4",
            "mxfp4": "Fake-quant MXFP4",
            "mxfp8": "Fake-quant MXFP8",
        },
    ),
    "ranges": (
        ["ModelOpt", "ONNX Runtime"],
        {"percentile": "Percentile range", "entropy": "Entropy range", "mse": "MSE range"},
    ),
}


def rows(bench: Bench) -> Iterator[Row]:
    for job, (peers, titles) in JOBS.items():
        ours, *theirs = (bench.run(tool, job) for tool in ("wrapq", *peers))
        for key, title in titles.items():
            offered = {
                peer: results[key] for peer, results in zip(peers, theirs, strict=True) if key in results
            }
            yield Row(title, "2,097,152", ours[key], *fastest(offered), goal=5)
