"""`wrapq variants`."""

import argparse
import itertools
import math
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import wrapq
from wrapq import hub
from wrapq.cli.nodes import finite_or_none
from wrapq.cli.outputs import check_output_folder, check_outputs
from wrapq.cli.performance import size_of
from wrapq.cli.progress import progress_bars
from wrapq.cli.sources import Form, ModelSource, check_data_options, read_data
from wrapq.cli.variants_arguments import add_arguments as add_arguments
from wrapq.cli.variants_arguments import options_from
from wrapq.cli.variants_summary import as_markdown, as_text
from wrapq.data.files import data_files
from wrapq.publishing.closeness import FLOAT32, limits_for
from wrapq.publishing.conversion import Policy, Source, Variant, convert, data_file
from wrapq.publishing.isolation import Runtime
from wrapq.publishing.outline import Outline
from wrapq.publishing.repository import ONNX_FOLDER, README, Repository, is_same_file
from wrapq.publishing.sources import export_source, onnx_names, read_sources, settings_of, variant_name
from wrapq.publishing.trials import Hints
from wrapq.publishing.usage import snippet
from wrapq.staging import staged

# The sources that get variants.
Work = list[tuple[Source, Outline]]


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    """Whatever can be refused is refused before the first file is written."""
    model = _model_of(arguments)
    _check_options(arguments, model)
    runtimes = [Runtime.of(python) for python in (sys.executable, *arguments.check_with)]
    names = onnx_names(model)
    # As the script does it.
    is_flat = arguments.model is None and Path(model).is_dir() and any("/" not in name for name in names)
    home = hub.home_of(Path(model, names[0])) if is_flat else model
    settings = settings_of(home)
    policy = Policy(
        options_from(arguments),
        not arguments.skip_onnxslim,
        runtimes,
        limits_for(arguments.per_channel, arguments.least_sqnr),
        Hints.of(home, settings),
    )
    with tempfile.TemporaryDirectory(prefix="wrapq-") as folder:
        sources = read_sources(model, names) if names else [export_source(model, settings, Path(folder))]
        work = _work_among(sources, model)
        repository = None if is_flat else Repository(model, arguments.output_folder)
        _plan_variants(work, arguments, repository)
        _check_paths(sources, arguments, model, repository)
        _attach_data(work, arguments, home)
        _convert_all(work, policy, arguments)
        described = [_source_fields(source, arguments) for source in sources]
    usage, files = (None, []) if repository is None else _finish(repository, work, settings)
    result = {
        "model": model,
        "output_folder": str(arguments.output_folder),
        "passed": all(source.passed() for source in sources),
        "runtimes": [runtime.version for runtime in runtimes],
        "sources": described,
        "files": [file.name for file in files],
        "usage": usage,
    }
    result["markdown"] = markdown = as_markdown(result)
    if arguments.markdown is not None:
        with staged(arguments.markdown) as draft:
            draft.write_text(markdown, encoding="utf-8")
    return result


def summary(result: dict[str, Any]) -> str:
    # The files are written by now, and a terminal without the marks must not turn that into an error.
    encoding = sys.stdout.encoding or "utf-8"
    return as_text(result).encode(encoding, "backslashreplace").decode(encoding)


def _model_of(arguments: argparse.Namespace) -> str:
    given: list[str] = [name for name in (arguments.model, arguments.input_folder) if name is not None]
    if len(given) != 1:
        raise wrapq.Error("give either MODEL or --input_folder. See 'wrapq variants --help'.")
    return given[0]


def _data_paths(arguments: argparse.Namespace) -> list[Path]:
    return [path for path in (arguments.calibration, arguments.data) if path is not None]


def _check_options(arguments: argparse.Namespace, model: str) -> None:
    if arguments.samples is not None and arguments.calibration is None:
        raise wrapq.Error("--samples counts those of --calibration, and none was given.")
    if arguments.length is not None and not _data_paths(arguments):
        raise wrapq.Error("--length cuts text, and none was given as data.")
    check_data_options(arguments, _data_paths(arguments), ModelSource(Form.ONNX, model, model))
    markdown = [] if arguments.markdown is None else [arguments.markdown]
    check_outputs(markdown, [])
    check_output_folder(arguments.output_folder, markdown)


def _work_among(sources: list[Source], model: str) -> Work:
    work = [(source, source.outline) for source in sources if source.outline and source.skipped is None]
    if work:
        return work
    if reasons := [source.reason for source in sources if source.reason is not None]:
        raise wrapq.Error(reasons[0])
    first = sources[0]
    raise wrapq.Error(f"'{model}' holds no float32 model to quantize. Of '{first.name}': {first.skipped}.")


def _plan_variants(work: Work, arguments: argparse.Namespace, repository: Repository | None) -> None:
    folder = arguments.output_folder / ("" if repository is None else ONNX_FOLDER)
    # The library's order, in which modes that share work follow each other.
    modes = [mode for mode in wrapq.VARIANT_SUFFIXES if mode in arguments.modes]
    for source, outline in work:
        source.variants = [Variant(mode, folder / variant_name(source.name, mode)) for mode in modes]
        if repository is not None and not is_same_file(outline.files[0], folder / source.name):
            source.variants.insert(0, Variant(FLOAT32, folder / source.name))


def _check_paths(
    sources: list[Source], arguments: argparse.Namespace, model: str, repository: Repository | None
) -> None:
    """Of the files in the input folder, only an earlier run's variants and its Markdown may be replaced."""
    paths = [variant.path for source in sources for variant in source.variants]
    outputs = [*paths, *map(data_file, paths), *(repository.outputs() if repository else [])]
    inputs = [file for source in sources if source.outline for file in source.outline.files]
    inputs += [file for path in _data_paths(arguments) for file in data_files(path)[1]]
    inputs += repository.inputs if repository else []
    check_outputs([*outputs, *filter(None, [arguments.markdown])], inputs)
    if arguments.markdown is not None and Path(model).is_dir():
        files = [Path(model, name) for name in hub.file_names(model)]
        check_outputs([arguments.markdown], [f for f in files if f.suffix != ".md" or f.name == README])


def _attach_data(work: Work, arguments: argparse.Namespace, home: hub.Source) -> None:
    """Data need not suit every file: images are for an encoder, and not for its decoder."""
    for option, samples in (("calibration", arguments.samples), ("data", None)):
        if (path := getattr(arguments, option)) is None:
            continue
        errors = []
        for source, outline in work:
            try:
                setattr(source, option, read_data(path, outline, home, arguments, samples, arguments.length))
            except wrapq.Error as error:
                errors.append(error)
                source.remarks.append(f"Did without --{option}: {error}")
        if len(errors) == len(work):
            raise errors[0]


def _convert_all(work: Work, policy: Policy, arguments: argparse.Namespace) -> None:
    present = {op_type for _, outline in work for op_type in outline.op_types}
    if absent := [op_type for op_type in arguments.op_block_list if op_type not in present]:
        warnings.warn(f"--op_block_list names {', '.join(absent)}, which no source has.", stacklevel=1)
    total = sum(len(source.variants) for source, _ in work)
    done = itertools.count(1)
    with progress_bars({}) as progress:
        progress("variants", 0, total)
        for source, outline in work:
            convert(source, outline, policy, lambda: progress("variants", next(done), total))


def _finish(repository: Repository, work: Work, settings: dict[str, Any]) -> tuple[str | None, list[Path]]:
    """The usage snippet, and the files written beside the folder `onnx`."""
    if not any(variant.files for source, _ in work for variant in source.variants):
        return None, []
    folder = repository.folder / ONNX_FOLDER
    names = [source.name for source, _ in work]
    modes = [FLOAT32] * all((folder / name).exists() for name in names) + [
        mode
        for mode in wrapq.VARIANT_SUFFIXES
        if all((folder / variant_name(name, mode)).exists() for name in names)
    ]
    usage = snippet(f"YOUR_ACCOUNT/{repository.folder.resolve().name}", settings, modes) if modes else None
    return usage, repository.write(settings, usage)


def _source_fields(source: Source, arguments: argparse.Namespace) -> dict[str, Any]:
    return {
        "name": source.name,
        "passed": source.passed(),
        "skipped": source.skipped,
        "reason": source.reason,
        "bytes": None if source.outline is None else size_of(source.outline.files),
        "slimmed": source.slimmed,
        "calibration": {"source": str(arguments.calibration), "samples": source.calibration.samples}
        if source.calibration is not None and source.reason is None
        else None,
        "trials": source.trials,
        "remarks": source.remarks,
        "variants": [_variant_fields(variant) for variant in source.variants],
    }


def _variant_fields(variant: Variant) -> dict[str, Any]:
    closeness = variant.closeness
    figures = {
        name: getattr(closeness, name) for name in ("sqnr_db", "cosine", "agreement", "weights_sqnr_db")
    }
    return {
        "mode": variant.mode,
        "name": variant.path.name,
        "passed": variant.status != "failed",
        "status": variant.status,
        "kept": variant.kept,
        "files": [str(file) for file in variant.files],
        "bytes": variant.bytes,
        "exact": closeness.sqnr_db == math.inf,
        **{name: None if figure is None else finite_or_none(figure) for name, figure in figures.items()},
        "worst_output": closeness.output,
        "clamped": variant.clamped,
        "reason": variant.reason,
    }
