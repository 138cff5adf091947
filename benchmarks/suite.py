"""Times wrapq beside its peers, keeps the results as data, and draws the docs' table and chart from them."""

import argparse
import importlib
import platform
import re
from pathlib import Path

import report
import torch
from harness import Bench, has_vnni

PARTS = ["kernels", "formats", "simulation", "steps", "onnx_files", "commands", "growth"]


def machine() -> str:
    cpu = Path("/proc/cpuinfo").read_text()
    name = re.search(r"model name\s*: (.*)", cpu)
    vectors = torch.backends.cpu.get_cpu_capability() + (" with VNNI" if has_vnni() else " without VNNI")
    return f"{name[1] if name else platform.machine()}, {vectors}, {torch.get_num_threads()} threads"


def existing(path: str) -> Path:
    return Path(path).resolve(strict=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--parts", nargs="*", choices=PARTS, default=PARTS, help="the others keep their results")
    add("--text", type=existing, help="to calibrate the language model on")
    add("--other-text", type=existing, help="to evaluate it on")
    add("--sentences", type=existing, help="a text file with one on each line")
    add("--images", type=existing, help="a folder of at least 64 photos")
    add("--rounds", type=int, default=1, help="of the jobs that take minutes")
    bench = Bench(parser.parse_args())
    parts = {name: importlib.import_module(f"parts.{name}") for name in bench.options.parts}
    for name, part in parts.items():
        if missing := [need for need in getattr(part, "NEEDS", []) if getattr(bench.options, need) is None]:
            parser.error(f"the part {name} needs --{missing[0].replace('_', '-')}")
    results = report.read()
    for name, part in parts.items():
        torch.manual_seed(0)
        with torch.no_grad():
            rows = [bench.shown(row) for row in part.rows(bench)]
        results[name] = {
            "title": part.__doc__,
            "machine": machine(),
            "versions": bench.versions(),
            "rows": rows,
        }
        report.write(results)
    report.draw({name: results[name] for name in PARTS if name in results})


if __name__ == "__main__":
    main()
