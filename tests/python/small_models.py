"""Tiny ONNX files and Hugging Face folders, and data for them."""

import json
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx.numpy_helper import from_array
from PIL import Image

WORDS = [f"w{index}" for index in range(4, 60)]
PAD, CLS, SEP = 1, 2, 3
VOCABULARY = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", *WORDS, "[MASK]"]
LAYERS = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}


def uniform(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).uniform(-1, 1, shape).astype(np.float32)


def write_graph(path, text, names=(), external=None, **constants):
    """`names` are those of the first nodes. `external` names a file for the weights."""
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> main {text}')
    model.graph.initializer.extend(from_array(array, name) for name, array in constants.items())
    for index, node in enumerate(model.graph.node):
        node.name = names[index] if index < len(names) else f"{node.op_type}_{index}"
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path, save_as_external_data=external is not None, location=external)
    return Path(path)


def write_mlp(path, first="first", batch="N", **options):
    text = f"""(float[{batch}, 64] x) => (float[{batch}, 32] y) {{
        p = MatMul(x, w1)  h = Add(p, b1)  r = Relu(h)  y = MatMul(r, w2) }}"""
    weights = {"w1": uniform(64, 96) / 4, "b1": uniform(96), "w2": uniform(96, 32) / 4}
    return write_graph(path, text, [first, "add", "relu", "second"], **options, **weights)


def write_batches(folder, count=8, seed=0):
    Path(folder).mkdir()
    for index in range(count):
        np.savez(Path(folder, f"{index}.npz"), x=uniform(24 + index, 64, seed=seed))


def write_images(folder, count=6):
    Path(folder).mkdir()
    for index in range(count):
        pixels = 127 * (uniform(40 + index, 48, 3) + 1)
        Image.fromarray(pixels.astype(np.uint8)).save(Path(folder, f"{index}.png"))


def write_sentences(path, count=12):
    random = np.random.default_rng(0)
    Path(path).write_text("".join(" ".join(random.choice(WORDS, 8 + i)) + "\n" for i in range(count)))


def write_json(path, **settings):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(json.dumps(settings))
    return Path(path)


def write_image_processor(folder, **changes):
    settings = {"size": {"height": 16, "width": 16}, "image_mean": 0.5, "image_std": 0.5} | changes
    return write_json(
        Path(folder, "preprocessor_config.json"), **{"image_processor_type": "ViTImageProcessor"} | settings
    )


def write_word_tokenizer(folder):
    """BERT's form: [CLS] words [SEP]."""
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(VOCABULARY)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", SEP), ("[CLS]", CLS))
    tokenizer.add_special_tokens(["[PAD]"])
    Path(folder).mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(Path(folder, "tokenizer.json")))


def write_pretrained(folder, kind, **settings):
    """A seeded model of a class of transformers."""
    import transformers

    model_class = getattr(transformers, kind)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = model_class(model_class.config_class(**settings)).eval()
    model.save_pretrained(folder)
    return model


def write_bert(folder, kind="BertForSequenceClassification"):
    write_word_tokenizer(folder)
    sizes = {"vocab_size": len(VOCABULARY), "max_position_embeddings": 24, "initializer_range": 0.1}
    return write_pretrained(folder, kind, **LAYERS, **sizes)


def folder_contents():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}
