"""Arrays, text, images and audio as the inputs of an ONNX model."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import torch
from PIL import Image
from small_models import (
    CLS,
    PAD,
    SEP,
    VOCABULARY,
    uniform,
    write_image_processor,
    write_images,
    write_json,
    write_word_tokenizer,
)

import wrapq
from wrapq.data import read_batches

FLOAT, LONG = torch.float32, torch.int64
TOKENS = (LONG, ["batch", "length"])
PIXELS = {"pixel_values": (FLOAT, ["batch", 3, 16, 16])}


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_word_tokenizer("model")
    write_image_processor("model")


def taking(file="model/model.onnx", **inputs):
    """All that the readers ask of a model."""
    listed = [SimpleNamespace(name=name, dtype=dtype, shape=shape) for name, (dtype, shape) in inputs.items()]
    return SimpleNamespace(inputs=listed, files=[file])


def save_batches(*batches):
    Path("data").mkdir()
    for index, batch in enumerate(batches):
        np.savez(f"data/{index}.npz", **batch)


def test_arrays_get_the_models_types_and_spare_ones_are_not_read():
    x = uniform(3, 4)
    save_batches(
        {"x": np.asfortranarray(x.astype(">f8")), "kind": np.uint8([1, 0, 1]), "flag": 1, "notes": [{}]}
    )
    model = taking(x=(torch.float16, ["", 4]), kind=(torch.int32, None), flag=(torch.bool, []))
    expected = {
        "x": torch.tensor(x).half(),
        "kind": torch.tensor([1, 0, 1]).int(),
        "flag": torch.tensor(True),
    }
    torch.testing.assert_close(list(read_batches("data", model)), [expected], rtol=0, atol=0)


def test_a_lone_array_needs_no_name_and_a_lone_sample_no_batch_axis():
    np.savez("a.npz", uniform(3, 4))
    [batch] = read_batches("a.npz", taking(x=(FLOAT, ["batch", 3, 4])))
    assert np.array_equal(batch["x"], uniform(3, 4)[None])


def test_batches_are_read_on_demand_and_again():
    save_batches({"x": uniform(2, 4)}, {"x": np.zeros(0)}, {"x": uniform(5, 7)}, {"x": uniform(1, 1)})
    batches = read_batches("data", taking(x=(FLOAT, ["", ""])), samples=3)
    assert [batch["x"].shape for batch in batches] == [(2, 4), (5, 7)]
    np.savez("data/2.npz", x=uniform(6, 6))
    assert [batch["x"].shape for batch in batches] == [(2, 4), (6, 6)]


@pytest.mark.parametrize(
    ("size", "expected"),
    [(1, [[0], [1], [2], [3], [4]]), (2, [[0, 1], [2, 3], [4, 4]]), (7, [[0, 1, 2, 3, 4, 0, 1]])],
)
def test_a_fixed_batch_size_is_kept(size, expected):
    rows = np.arange(5.0)[:, None]
    save_batches(*({"x": rows[part], "y": -rows[part], "flag": True} for part in (slice(3), slice(3, 5))))
    model = taking(x=(FLOAT, [size, 1]), y=(FLOAT, [size, 1]), flag=(torch.bool, []))
    batches = list(read_batches("data", model))
    assert [batch["x"].flatten().tolist() for batch in batches] == expected
    assert all(torch.equal(batch["y"], -batch["x"]) and batch["flag"].dim() == 0 for batch in batches)


def test_samples_of_other_shapes_or_scalars_share_no_batch():
    save_batches(*({"x": uniform(1, width), "flag": flag} for width, flag in [(3, 0), (3, 1), (4, 1)]))
    batches = read_batches("data", taking(x=(FLOAT, [2, ""]), flag=(torch.bool, [])))
    assert [(batch["x"].shape, batch["flag"].item()) for batch in batches] == [
        ((2, 3), False),
        ((2, 3), True),
        ((2, 4), True),
    ]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"x": None, "pixels": [[0, 0]]}, r"holds \['ids', 'pixels'\], but no 'x' \[1, 2\]"),
        ({"x": [[0, 0, 0]]}, r"'x' the shape \[1, 3\], and the model takes \[1, 2\]"),
        ({"x": [[0, np.nan]]}, "'x' a NaN"),
        ({"x": [[0, 1e6]]}, "1e.06, which its type float16 cannot hold"),
        ({"ids": [0.5]}, "0.5, which its type int32 cannot hold"),
        ({"ids": [1 << 40]}, "int32 cannot hold"),
        ({"ids": [1, 2]}, r"different batch sizes: \[1, 2\]"),
        ({"ids": ["one"]}, "not a .npz file of numbers"),
        ({"x": [], "ids": []}, "every sample in it is empty"),
    ],
)
def test_unfit_arrays_are_refused_by_name(changes, cause):
    arrays = {"x": [[0, 0]], "ids": [1]} | changes
    np.savez("a.npz", **{name: array for name, array in arrays.items() if array is not None})
    with pytest.raises(wrapq.Error, match=f"a.npz.*{cause}"):
        read_batches("a.npz", taking(x=(torch.float16, [1, 2]), ids=(torch.int32, [1])))


def ids_of(batches, name="input_ids"):
    return [row for batch in batches for row in batch[name].tolist()]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\ufeffw4 w5\r\n\r\n  w6\r\n"),
        ("a.jsonl", '{"id": 1, "text": "w4\\nw5"}\n{"id": 2, "text": "w6"}\n'),
        ("a.CSV", "id;text\n1;w4 w5\n2;w6\n"),
    ],
)
def test_each_record_is_a_sample(name, content):
    Path(name).write_bytes(content.encode())
    batches = read_batches(name, taking(input_ids=TOKENS, attention_mask=TOKENS, token_type_ids=TOKENS))
    assert ids_of(batches) == [[CLS, 4, 5, SEP], [CLS, 6, SEP]]
    assert ids_of(batches, "attention_mask") == [[1] * 4, [1] * 3]
    assert ids_of(batches, "token_type_ids") == [[0] * 4, [0] * 3]
    assert batches.samples == 2


def test_a_long_record_is_cut_to_what_the_model_takes():
    Path("a.txt").write_bytes(b"w4 w5 w6 w7 w8\n" + b"w9\n" * 20_000 + b"\xff")
    model = taking(ids=TOKENS)
    assert ids_of(read_batches("a.txt", model, length=5, samples=2), "ids") == [
        [CLS, 4, 5, 6, SEP],
        [CLS, 7, 8, SEP],
    ]
    write_json("model/config.json", max_position_embeddings=4)
    assert ids_of(read_batches("a.txt", model, samples=1), "ids") == [[CLS, 4, 5, SEP]]
    assert read_batches("a.txt", model).samples == 128


def test_text_is_padded_to_fixed_shapes():
    Path("a.txt").write_text("w4\nw5 w6\nw7 w8 w9\n")
    model = taking(input_ids=(torch.int32, [2, 4]), attention_mask=(FLOAT, [2, 4]))
    first, *_ = batches = list(read_batches("a.txt", model))
    assert ids_of(batches) == [[CLS, 4, SEP, PAD], [CLS, 5, 6, SEP], [CLS, 7, 8, SEP], [CLS, 9, SEP, PAD]]
    torch.testing.assert_close(first["attention_mask"], torch.tensor([[1.0, 1, 1, 0], [1, 1, 1, 1]]))
    with pytest.raises(wrapq.Error, match="takes only 4"):
        read_batches("a.txt", model, length=5)


def test_a_decoder_starts_with_an_empty_cache():
    Path("a.txt").write_text("w4 w5")
    cache = {"past_key_values.0.key": (FLOAT, ["batch", 2, "past", 8]), "use_cache_branch": (torch.bool, [1])}
    [batch] = read_batches("a.txt", taking(input_ids=TOKENS, position_ids=TOKENS, **cache))
    assert batch["position_ids"].tolist() == [[0, 1, 2, 3]]
    assert batch["past_key_values.0.key"].shape == (1, 2, 0, 8)
    assert batch["use_cache_branch"].tolist() == [False]


def test_where_the_tokenizer_is_found():
    Path("a.txt").write_text("w4 w5")
    Path("older").mkdir()
    Path("older/vocab.txt").write_text("\n".join(VOCABULARY))
    write_json("older/config.json", model_type="bert")
    for file, tokenizer in [
        ("model/onnx/model.onnx", None),
        ("older/model.onnx", None),
        ("alone.onnx", "model"),
        ("alone.onnx", "model/tokenizer.json"),
    ]:
        batches = read_batches("a.txt", taking(file, input_ids=TOKENS), tokenizer=tokenizer)
        assert ids_of(batches) == [[CLS, 4, 5, SEP]]


@pytest.mark.parametrize(
    ("path", "model", "options", "cause"),
    [
        ("a.txt", taking("alone.onnx", input_ids=TOKENS), {}, "--tokenizer"),
        ("a.txt", taking(input_ids=TOKENS), {"tokenizer": "a.txt"}, "not a tokenizer"),
        ("a.txt", taking(**PIXELS), {}, "takes no token ids, but 'pixel_values'"),
        ("a.txt", taking(input_ids=TOKENS, speed=(FLOAT, [1])), {}, r"also takes 'speed' \[1\]"),
        ("a.txt", taking(input_ids=TOKENS), {"samples": 0}, "samples is at least 1"),
        ("a.txt", torch.nn.Linear(2, 2), {}, "Linear does not say what its inputs are"),
        ("blank.txt", taking(input_ids=TOKENS), {}, "no text"),
        ("images", taking("alone.onnx", **PIXELS), {}, "--preprocessor"),
        ("images", taking(**PIXELS), {"preprocessor": "a.txt"}, "is not JSON"),
        ("images", taking(**PIXELS), {"column": "text"}, "no columns"),
        ("images", taking(x=(FLOAT, [1, 3, 8, 8])), {}, r"0.png.*\[1, 3, 16, 16\].*takes \[1, 3, 8, 8\]"),
        ("images", "model", {}, "holds images, and a language model"),
        ("model", taking(**PIXELS), {}, "holds no .npz file, image or audio"),
        ("broken.jpg", taking(**PIXELS), {}, "cannot read the image 'broken.jpg'"),
    ],
)
def test_data_that_does_not_suit_the_model(path, model, options, cause):
    Path("a.txt").write_text("w4 w5")
    Path("blank.txt").write_text("\n \n")
    Path("broken.jpg").write_text("no image")
    write_images("images", 1)
    with pytest.raises(wrapq.Error, match=cause):
        read_batches(path, model, **options)


def grey_levels(batches):
    """Each plain image's level, from 0 to 255."""
    return [round(float(127.5 * (batch["pixel_values"].mean() + 1))) for batch in batches]


def test_images_are_what_the_processor_makes_of_them():
    import transformers

    write_images("images", 3)
    processor = transformers.AutoImageProcessor.from_pretrained("model", backend="pil")
    images = [Image.open(f"images/{index}.png") for index in range(3)]
    expected = processor(images, return_tensors="pt")["pixel_values"]
    [batch] = read_batches("images", taking(image=(FLOAT, [3, 3, 16, 16])))
    assert torch.equal(batch["image"], expected)
    options = {"preprocessor": Path("model/preprocessor_config.json").rename("own.json")}
    [batch] = read_batches("images", taking("alone.onnx", image=(FLOAT, [3, 16, 16, 3])), **options)
    assert torch.equal(batch["image"], expected.permute(0, 2, 3, 1))


@pytest.mark.parametrize("channels", [1, 3])
def test_images_as_cameras_and_scanners_save_them(channels):
    Path("images/.thumbnails").mkdir(parents=True)
    plain = Image.new("RGB", (20, 30), (100, 100, 100))
    modes = {"a.JPG": "RGB", "b.jpeg": "CMYK", "c.png": "RGBA", "d.PNG": "L", "e.png": "LA", "f.bmp": "RGB"}
    for name, mode in modes.items():
        plain.convert(mode).save(f"images/{name}")
    plain.quantize().save("images/g.gif")
    Image.fromarray(np.full((9, 9), 100 * 257, np.uint16)).save("images/h.png")
    for stray in ("._a.JPG", "Thumbs.db", "labels.csv", ".thumbnails/a.jpg", "shutter.wav"):
        Path("images", stray).write_text("no image")
    model = taking(pixel_values=(FLOAT, ["batch", channels, 16, 16]))
    assert grey_levels(read_batches("images", model)) == [100] * 8


def test_an_older_preprocessor_takes_its_class_from_the_model():
    file = write_json("model/preprocessor_config.json", size=16)
    write_json("model/config.json", model_type="vit")
    Image.new("RGB", (8, 8), (9, 9, 9)).save("a.png")
    assert grey_levels(read_batches("a.png", taking("alone.onnx", **PIXELS), preprocessor=file)) == [9]


def test_a_photograph_is_turned_upright():
    lying = Image.fromarray(np.uint8([[0, 255]] * 2).repeat(8, 0).repeat(8, 1))
    exif = Image.Exif()
    exif[0x0112] = 6  # The left side is the top.
    lying.save("a.png", exif=exif)
    [batch] = read_batches("a.png", taking(**PIXELS))
    assert batch["pixel_values"][0, 0, :, 0].tolist() == [-1] * 8 + [1] * 8


def test_the_first_images_come_from_every_class():
    for label, folder in enumerate(["images/cats", "images/dogs"]):
        Path(folder).mkdir(parents=True)
        for index in range(3):
            Image.new("L", (8, 8), 100 * label + index).save(f"{folder}/{index}.png")
    assert grey_levels(read_batches("images", taking(**PIXELS), samples=3)) == [0, 100, 1]


@pytest.mark.parametrize(("declared", "shape"), [(["height", "width"], (20, 24)), ([64, 64], (64, 64))])
def test_a_detectors_mask(declared, shape):
    size = {"shortest_edge": 20, "longest_edge": 40}
    write_image_processor("model", image_processor_type="DetrImageProcessor", size=size)
    write_images("images", 1)
    model = taking(pixel_values=(FLOAT, ["", 3, "", ""]), pixel_mask=(LONG, ["", *declared]))
    [batch] = read_batches("images", model)
    assert batch["pixel_values"].shape == (1, 3, 20, 24)
    torch.testing.assert_close(batch["pixel_mask"], torch.ones(1, *shape, dtype=LONG))


def tone(rate, seconds=0.25):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(int(rate * seconds)) / rate)


def test_audio_at_any_rate_and_depth():
    write_json(
        "model/preprocessor_config.json",
        feature_extractor_type="Wav2Vec2FeatureExtractor",
        do_normalize=False,
    )
    Path("clips").mkdir()
    soundfile.write("clips/a.wav", tone(16_000), 16_000)
    soundfile.write("clips/b.WAV", tone(48_000)[:, None] * [0.5, 1.5], 48_000, "PCM_24")
    soundfile.write("clips/c.wav", np.zeros(0), 16_000)
    soundfile.write("clips/d.flac", tone(8_000), 8_000)
    model = taking(input_values=(FLOAT, ["", ""]), attention_mask=TOKENS)
    batches = list(read_batches("clips", model))
    assert len(batches) == 3
    for batch in batches:
        assert batch["attention_mask"].tolist() == [[1] * 4000]
        np.testing.assert_allclose(batch["input_values"][0, 200:-200], tone(16_000)[200:-200], atol=1e-3)
    Path("clips/a.wav").write_text("no sound")
    with pytest.raises(wrapq.Error, match=r"cannot read the audio file 'clips/a\.wav'"):
        read_batches("clips", model)
