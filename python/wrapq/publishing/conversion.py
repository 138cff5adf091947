"""Takes one source file through slimming, every mode and the checks."""

import itertools
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import wrapq
from wrapq.data import Batches
from wrapq.pipeline import BATCHES_FOR_VERDICT
from wrapq.publishing.checks import Mismatch, Reference
from wrapq.publishing.closeness import FLOAT32, UNCHANGED, Closeness, Limit
from wrapq.publishing.isolation import Runtime, isolated
from wrapq.publishing.outline import Outline
from wrapq.publishing.trials import Hints, Situation
from wrapq.staging import staged


@dataclass(frozen=True)
class Policy:
    """What holds for all sources."""

    options: "wrapq.VariantOptions"
    slims: bool
    runtimes: Sequence[Runtime]
    limits: Mapping[str, Limit]
    hints: Hints


@dataclass
class Variant:
    mode: str
    path: Path
    # "added", "replaced" or "failed".
    status: str = "failed"
    files: list[Path] = field(default_factory=list)
    bytes: int | None = None
    closeness: Closeness = field(default_factory=Closeness)
    clamped: int = 0
    reason: str | None = None
    # Whether a file of an earlier run is still there after a failure.
    kept: bool = False


@dataclass
class Source:
    """One input file, and what became of it."""

    name: str
    # None if it was not read.
    outline: Outline | None = None
    # Why it is not meant to have variants.
    skipped: str | None = None
    # Why it has none, though it is meant to.
    reason: str | None = None
    calibration: Batches | None = None
    data: Batches | None = None
    variants: list[Variant] = field(default_factory=list)
    slimmed: bool = False
    # The situation and the shapes of each batch that the files were run on.
    trials: list[dict[str, Any]] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)

    def passed(self) -> bool:
        return self.reason is None and all(variant.status != "failed" for variant in self.variants)


def data_file(path: Path) -> Path:
    """Where the weights of a model past 2 GB go."""
    return path.with_name(f"{path.name}_data")


def convert(source: Source, outline: Outline, policy: Policy, advance: Callable[[], None]) -> None:
    """Fills in the source's variants. `advance` is called after each."""
    with tempfile.TemporaryDirectory(prefix="wrapq-") as folder:
        try:
            outline = _without_links(outline, Path(folder, "source"))
            reference = _reference(source, outline, policy, Path(folder))
            model = _slimmed(source, outline, reference, Path(folder)) if policy.slims else None
            model = model or wrapq.OnnxModel(outline.files[0])
            variants = wrapq.Variants(model, policy.options, source.calibration)
        except (wrapq.Error, OSError) as error:
            source.reason = str(error)
            for variant in source.variants:
                variant.kept = variant.path.exists()
                advance()
            return
        for variant in source.variants:
            is_float = variant.mode == FLOAT32
            write = partial(wrapq.export_onnx, model) if is_float else partial(variants.write, variant.mode)
            _publish(variant, write, reference, policy.limits[variant.mode])
            advance()


def _without_links(outline: Outline, folder: Path) -> Outline:
    """ONNX's checker and onnxslim refuse external data behind a link, which is how the Hub's cache keeps it."""
    model, *data = outline.files
    if not any(file.is_symlink() for file in data):
        return outline
    copies = [folder / model.name, *(folder / file.relative_to(model.absolute().parent) for file in data)]
    for file, copy in zip(outline.files, copies, strict=True):
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)
    return replace(outline, files=copies)


def _reference(source: Source, outline: Outline, policy: Policy, folder: Path) -> Reference:
    real = list(itertools.islice(source.data or source.calibration or (), BATCHES_FOR_VERDICT))
    reference = Reference(outline, policy.hints, real, policy.runtimes, folder)
    source.trials = [
        {
            "made_up": index >= len(real),
            "situation": str(Situation.of(feed)),
            "shapes": {name: list(tensor.shape) for name, tensor in feed.items()},
        }
        for index, feed in enumerate(reference.feeds)
    ]
    if reference.flaw is not None:
        source.remarks.append(f"Only the runtime checks its variants, since {reference.flaw}")
    if outline.unsteady_outputs:
        names = ", ".join(f"'{name}'" for name in sorted(outline.unsteady_outputs))
        source.remarks.append(f"Not compared with float, since chance or a selection decides them: {names}.")
    return reference


def _slimmed(source: Source, outline: Outline, reference: Reference, folder: Path) -> wrapq.OnnxModel | None:
    """None if the result is not the model that it was."""
    file = folder / "slimmed" / outline.files[0].name
    file.parent.mkdir()
    try:
        isolated("slim", "onnxslim failed", model=outline.files[0], output=file)
        # An older runtime need not load it, since the variants get versions of their own.
        reference.check(file, UNCHANGED, everywhere=False)
        model = wrapq.OnnxModel(file)
    except wrapq.Error as error:
        source.remarks.append(f"Went on from the original, not the slimmed graph: {error}")
        return None
    source.slimmed = True
    return model


def _publish(
    variant: Variant, write: Callable[[Path], wrapq.ExportResult], reference: Reference, limit: Limit
) -> None:
    existed = variant.path.exists()
    try:
        with staged(variant.path) as draft:
            written = write(draft)
            variant.bytes, variant.clamped = written.bytes, written.clamped
            variant.closeness = reference.check(draft, limit)
    except (wrapq.Error, OSError) as error:
        variant.reason, variant.kept = str(error), existed
        if isinstance(error, Mismatch):
            variant.closeness = error.closeness
        return
    variant.status = "replaced" if existed else "added"
    variant.files = [variant.path.with_name(Path(file).name) for file in written.files]
    if existed and data_file(variant.path) not in variant.files:
        data_file(variant.path).unlink(missing_ok=True)
