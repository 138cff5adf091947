"""The models and the data that a command is given."""

import argparse
import contextlib
import enum
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import wrapq
from wrapq import hub
from wrapq.containment import check_contained
from wrapq.data import Batches, read_batches
from wrapq.data.files import Kind, data_files
from wrapq.data.inputs import GraphModel
from wrapq.data.texts import has_columns
from wrapq.pretrained import export_pretrained


class Form(enum.Enum):
    ONNX = enum.auto()
    # A language model that the library implements itself.
    DECODER = enum.auto()
    # Any other model of transformers, which is exported first.
    PRETRAINED = enum.auto()


@dataclass(frozen=True)
class ModelSource:
    form: Form
    # The ONNX file, or else the Hugging Face name or folder.
    place: hub.Source
    # Where the tokenizer and the preprocessor are, unless the options say otherwise.
    home: hub.Source


def find_model(name: str, onnx_file: str | None) -> ModelSource:
    """Downloads an ONNX file, and of any other model only the configuration."""
    if hub.is_onnx_name(name) and not Path(name).is_dir():
        if onnx_file is not None:
            raise wrapq.Error(
                f"--onnx-file chooses among the files of a name or folder, and '{name}' is a file."
            )
        return ModelSource(Form.ONNX, Path(name), hub.home_of(Path(name)))
    if onnx_file is not None or not hub.has_weights(name):
        return ModelSource(Form.ONNX, hub.onnx_file(name, onnx_file), name)
    if hub.is_known_decoder(name):
        return ModelSource(Form.DECODER, name, name)
    for config in hub.files_among(name, ["config.json"]).values():
        check_contained(config)
    return ModelSource(Form.PRETRAINED, name, name)


@contextlib.contextmanager
def as_onnx_file(source: ModelSource, length: int | None, preprocessor: str | None) -> Iterator[Path]:
    """The model's own file, or an export that lasts as long as the context."""
    if source.form is Form.ONNX:
        yield Path(source.place)
        return
    with tempfile.TemporaryDirectory(prefix="wrapq-") as folder:
        file = Path(folder, "float.onnx")
        export_pretrained(source.place, file, length=length, preprocessor=preprocessor)
        yield file


def open_onnx(file: Path, providers: list[str] | None) -> wrapq.OnnxModel:
    return wrapq.OnnxModel(file, wrapq.OnnxRuntime(providers))


def check_data_options(arguments: argparse.Namespace, paths: list[Path], source: ModelSource) -> None:
    """Refuses data that is not there, and an option that nothing would use."""
    kinds = {data_files(path)[0] for path in paths}
    if arguments.column is not None and not any(map(has_columns, paths)):
        raise wrapq.Error("--column names a column of a .jsonl, .csv or .tsv file, and none was given.")
    if arguments.tokenizer is not None and Kind.TEXT not in kinds:
        raise wrapq.Error("--tokenizer is for text, and none was given as data.")
    # An export takes the sizes of its inputs from the preprocessor.
    has_use = source.form is Form.PRETRAINED or not kinds.isdisjoint({Kind.IMAGES, Kind.AUDIO})
    if arguments.preprocessor is not None and not has_use:
        raise wrapq.Error("--preprocessor is for images and audio, and none were given as data.")


def read_data(
    path: Path,
    model: GraphModel | hub.Source,
    home: hub.Source,
    arguments: argparse.Namespace,
    samples: int | None = None,
    length: int | None = None,
) -> Batches:
    """If only some of a command's data has columns, --column is for that."""
    return read_batches(
        path,
        model,
        samples=samples,
        column=arguments.column if has_columns(path) else None,
        length=length,
        tokenizer=arguments.tokenizer or home,
        preprocessor=arguments.preprocessor or home,
    )
