"""Ten times the graph, the model and the data."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from float_files import long_chain, stored_feeds
from harness import Bench, Measurement, Row
from random_llama import Sizes, write_random_llama

SMALL = Sizes(hidden=576, intermediate=1536, heads=9, kv_heads=3, vocabulary=1024)
# Those of Llama 3.2 3B, which has 28 layers.
LARGE = Sizes(hidden=3072, intermediate=8192, heads=24, kv_heads=8, vocabulary=1024)


def _tenfold(job: str, size: str, small: Measurement, large: Measurement) -> Row:
    """A ratio of 1 is linear growth."""
    expected = {"seconds": [10 * seconds for seconds in small["seconds"]], "peak_mib": 10 * small["peak_mib"]}
    return Row(job, size, large, "ten times a tenth's", expected)


def _chain(bench: Bench, nodes: int, method: str) -> Measurement:
    source, feeds, _ = long_chain(nodes, bench.folder)
    arguments = {
        "source": source,
        "output": bench.folder / "chain-int8.onnx",
        "data": stored_feeds(feeds, bench.folder),
    }
    return bench.run("wrapq", "file_to_file", method=method, is_transformer=False, **arguments)["file"]


def _llama(bench: Bench, sizes: Sizes, layers: int, samples: int, steps: bool = True) -> Measurement:
    with tempfile.TemporaryDirectory(dir=bench.folder) as folder:
        write_random_llama(Path(folder), sizes, layers)
        return bench.run("wrapq", "grow", folder=folder, samples=samples, length=256, steps=steps)["model"]


def rows(bench: Bench) -> Iterator[Row]:
    for method, job in (("minmax", "File to file, min/max"), ("best", "File to file, with steps")):
        yield _tenfold(job, "20,000 nodes", *(_chain(bench, nodes, method) for nodes in (2000, 20_000)))
    least = _llama(bench, SMALL, 1, 8)
    yield _tenfold("`w4a16`", "10 layers", least, _llama(bench, SMALL, 10, 8))
    yield _tenfold("`w4a16`", "80 x 256 tokens", least, _llama(bench, SMALL, 1, 80))
    plain = (_llama(bench, LARGE, layers, 1, steps=False) for layers in (3, 30))
    yield _tenfold("`w4a16` without steps", "3.0B parameters", *plain)
