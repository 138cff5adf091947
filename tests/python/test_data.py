"""Calibration files, as people save them."""

import json
import shutil

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, processors

import wrapq
from wrapq.data import read_batches
from wrapq.data.texts import read_texts

TEXTS = ["One, two; three", 'She said "no" twice', "Ça va très bien"]
QUOTED = ['"{}"'.format(text.replace('"', '""')) for text in TEXTS]


def table(header, delimiter=",", row="{n}{d}{text}", cells=QUOTED):
    return header + "".join(row.format(n=n, d=delimiter, text=text) + "\n" for n, text in enumerate(cells))


def json_lines(record):
    return "".join(json.dumps(record(text)) + "\n\n" for text in TEXTS)


FILES = {
    "plain.txt": "".join(f"{text}\n" for text in TEXTS),
    "strings.jsonl": json_lines(str),
    "named.JSONL": json_lines(lambda text: {"id": "a b", "Text": text}),
    "only-string.ndjson": json_lines(lambda text: {"label": 1, "sentence": text}),
    "commas.csv": table("id,text\n"),
    "semicolons.CSV": table("id;Text\n", ";"),
    "tabs.tsv": table("id\tsentence\n", "\t", cells=TEXTS),
    "headerless.tsv": table("", "\t", "{text}{d}{n}", TEXTS),
    "title.csv": table("Reviews of May,\n,\nid,Review body\n"),
    "short-title.csv": table("Reviews of May\n\nid;text\n", ";"),
    "empty-rows.csv": table("id,text\n", row="{n},{text}\n,\n"),
    "excel.csv": table("sep=;\nid;body\n", ";"),
    "spaces.csv": table("id, text\n", ", "),
    "one-column.csv": table("text\n", row="{text}"),
    "one-bare-column.csv": table("text\n", row="{text}", cells=TEXTS),
}


@pytest.mark.parametrize("windows", [False, True], ids=["unix", "windows"])
@pytest.mark.parametrize("name", FILES)
def test_every_form_gives_the_same_text(name, windows, tmp_path):
    content = "\ufeff" + FILES[name].replace("\n", "\r\n") if windows else FILES[name]
    (tmp_path / name).write_bytes(content.encode())
    assert "".join(read_texts(tmp_path / name)).splitlines() == TEXTS


@pytest.mark.parametrize(
    ("name", "content", "column"),
    [
        ("pairs.csv", table("question,answer\n", row="Why is {n} so,{text}"), "Answer"),
        ("pairs.csv", table("", row="Why is {n} so,{text},1.5"), "2"),
        ("pairs.jsonl", json_lines(lambda text: {"question": "Why", "answer": text}), "answer"),
    ],
)
def test_an_unclear_column_must_be_named(name, content, column, tmp_path):
    path = tmp_path / name
    path.write_text(content, encoding="utf-8")
    with pytest.raises(wrapq.Error, match="--column"):
        list(read_texts(path))
    with pytest.raises(wrapq.Error, match=r"no (column|field) 'reply'"):
        list(read_texts(path, "reply"))
    assert "".join(read_texts(path, column)).splitlines() == TEXTS


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("empty.txt", b" \n\n", "no text"),
        ("empty.csv", b"id,text\n", "no text"),
        ("latin.txt", "très".encode("latin-1"), "not UTF-8"),
        ("wide.txt", "text".encode("utf-16-le"), "not UTF-8"),
        ("cut.jsonl", b'{"text": "a"}\n{"text": "b', "line 2 is not JSON"),
        ("chat.jsonl", b'{"id": "a", "messages": []}', "'messages'.*--column"),
        ("number.jsonl", b'{"text": 1}', "line 1: expected text"),
        ("unquoted.csv", b"id,text\n1,a b\n2,c, d\n", "line 3.*quotes"),
        ("broken.npz", b"PK", "not a .npz"),
    ],
)
def test_bad_files(name, content, cause, checkpoint, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(wrapq.Error, match=f"{name}.*{cause}"):
        read_batches(tmp_path / name, checkpoint)


def test_a_first_row_of_data_is_no_header(tmp_path):
    (tmp_path / "a.tsv").write_text("Superb\t1\n很好看的电影\t1\nDull and long\t0\n", encoding="utf-8")
    assert list(read_texts(tmp_path / "a.tsv")) == ["Superb\n", "很好看的电影\n", "Dull and long\n"]


def words(ids):
    return " ".join(f"w{index}" for index in ids.flatten().tolist())


def test_text_is_cut_into_windows_of_the_models_length(checkpoint, make_ids, tmp_path):
    ids = make_ids(1, 300)
    (tmp_path / "a.txt").write_text(words(ids))
    windows = [batch["input_ids"] for batch in read_batches(tmp_path / "a.txt", checkpoint)]
    assert [window.shape[1] for window in windows] == [128, 128, 44]
    assert torch.equal(torch.cat(windows, 1), ids)


def test_no_more_is_read_than_needed(checkpoint, make_ids, tmp_path):
    ids = make_ids(1, 20_000)
    (tmp_path / "a.txt").write_bytes(words(ids).replace(" ", " " * 9).encode() + b"\xff")
    windows = [batch["input_ids"] for batch in read_batches(tmp_path / "a.txt", checkpoint)]
    assert torch.equal(torch.cat(windows), ids[0, : 16 * 128].view(16, 128))


def test_each_window_has_the_special_tokens(checkpoint, make_ids, tmp_path):
    folder = shutil.copytree(checkpoint, tmp_path / "model")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.enable_truncation(5)
    tokenizer.save(str(folder / "tokenizer.json"))
    ids = make_ids(4, 127)
    (tmp_path / "a.txt").write_text(words(ids))
    windows = torch.cat([batch["input_ids"] for batch in read_batches(tmp_path / "a.txt", folder, samples=3)])
    assert torch.equal(windows, torch.nn.functional.pad(ids[:3], (1, 0), value=1))


def test_a_folder_of_arrays(checkpoint, make_ids, tmp_path):
    for seed, (name, kind) in enumerate([("a.npz", np.uint16), ("b.NPZ", ">i4")]):
        with (tmp_path / name).open("wb") as file:
            np.savez(file, input_ids=make_ids(seed=seed).numpy().astype(kind))
    for clutter in ("._a.npz", "notes.txt"):
        (tmp_path / clutter).write_text("not an array")
    expected = [{"input_ids": make_ids(seed=seed)} for seed in range(2)]
    torch.testing.assert_close(list(read_batches(tmp_path, checkpoint)), expected)
    torch.testing.assert_close(list(read_batches(tmp_path, checkpoint, samples=1)), expected[:1])


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [({"input_ids": np.array([{}])}, "not a .npz file of numbers"), ({"x": [1]}, "'input_ids'")],
)
def test_unfit_arrays(arrays, cause, checkpoint, tmp_path):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(wrapq.Error, match=cause):
        read_batches(tmp_path, checkpoint)
