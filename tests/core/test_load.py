import gzip
import io
import pickle
import tarfile
import zipfile

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

import audionnx as ax
from audionnx.core.report import escape_markdown
from helpers import parse


def weighted():
    model = parse("g (float[600] x) => (float[600] y) { y = Add(x, w) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(600, np.float32), "w"))
    return model


def archived(kind):
    content = io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(content, "w") as archive:
            archive.writestr("m.onnx", "x")
    else:
        with tarfile.open(fileobj=content, mode="w") as archive:
            archive.addfile(tarfile.TarInfo("m.onnx"))
    return content.getvalue()


BAD_FILES = {
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n",
    "HTML page": b"\n\n<!DOCTYPE html><html></html>",
    "zip archive": archived("zip"),
    "tar data, an archive": archived("tar"),
    "gzip data, an archive": gzip.compress(b"x"),
    "pickle": pickle.dumps({}),
    "empty": b"",
    "not an ONNX model": b"Entry not found",
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_is_named_for_what_it_is(cause, tmp_path):
    (tmp_path / "m.onnx").write_bytes(BAD_FILES[cause])
    with pytest.raises(ax.ModelFileError, match=rf"m\.onnx is .*{cause}"):
        ax.load_model(tmp_path / "m.onnx")


def test_a_model_cut_anywhere_is_truncated(tmp_path):
    data = parse("g (float[2] x) => (float[2] y) { y = Relu(x) }").SerializeToString()
    for size in range(1, len(data)):
        (tmp_path / "m.onnx").write_bytes(data[:size])
        with pytest.raises(ax.ModelFileError, match="truncated"):
            ax.load_model(tmp_path / "m.onnx")


@pytest.fixture
def external(tmp_path):
    (tmp_path / "model").mkdir()
    path = tmp_path / "model" / "m.onnx"
    onnx.save(weighted(), path, save_as_external_data=True, location="w.bin")
    return path


def test_external_data_is_read_and_listed(external):
    assert ax.load_model(external).graph.initializer[0] == weighted().graph.initializer[0]
    assert ax.describe(external).external_files == ["w.bin"]
    with pytest.raises(ax.ModelFileError, match="Pass the model's path"):
        ax.fix_inputs(onnx.load(external, load_external_data=False))


def test_missing_or_short_external_data(external):
    external.with_name("w.bin").write_bytes(b"1234")
    with pytest.raises(ax.ModelFileError, match=r"'w\.bin', which is truncated"):
        ax.load_model(external)
    external.with_name("w.bin").unlink()
    with pytest.raises(ax.ModelFileError, match=r"'w\.bin', which is missing"):
        ax.load_model(external)


@pytest.mark.parametrize("how", ["relative", "absolute", "link"])
def test_external_data_outside_the_folder_is_not_read(how, external, tmp_path):
    outside = external.with_name("w.bin").replace(tmp_path / "w.bin")
    if how == "link":
        external.with_name("w.bin").symlink_to(outside)
    else:
        model = onnx.load(external, load_external_data=False)
        location = "../w.bin" if how == "relative" else str(outside)
        model.graph.initializer[0].external_data[0].value = location
        external.write_bytes(model.SerializeToString())
    with pytest.raises(ax.ModelFileError, match="outside the model's folder"):
        ax.load_model(external)


def test_a_model_and_weights_linked_from_one_folder(external, tmp_path):
    for name in ("m.onnx", "w.bin"):
        (tmp_path / "view").mkdir(exist_ok=True)
        (tmp_path / "view" / name).symlink_to(external.with_name(name))
    assert ax.load_model(tmp_path / "view" / "m.onnx").graph.initializer[0].raw_data


def test_the_size_limit_counts_external_data(external, monkeypatch):
    monkeypatch.setattr("audionnx.core.model.MAX_MODEL_BYTES", 2000)
    with pytest.raises(ax.ModelFileError, match="over the limit"):
        ax.load_model(external)


@pytest.mark.parametrize("depth", [25, 60])
def test_deep_nesting_is_refused(depth, tmp_path):
    model = weighted()
    graph = model.graph
    for _ in range(depth):
        graph = graph.node.add(op_type="If").attribute.add(name="then_branch").g
        graph.name = "inner"
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(ax.ModelFileError, match="nests subgraphs"):
        ax.load_model(tmp_path / "m.onnx")


def test_saving_replaces_only_on_request(tmp_path):
    (tmp_path / "m.onnx").write_text("mine")
    with pytest.raises(FileExistsError):
        ax.save_model(weighted(), tmp_path / "m.onnx")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
    ax.save_model(weighted(), tmp_path / "m.onnx", overwrite=True)
    assert ax.load_model(tmp_path / "m.onnx") == weighted()


def test_describe_counts_inside_subgraphs():
    found = ax.describe(ax.model_path("silero_vad"))
    assert (found.nodes, found.operators["If"], found.top_level_nodes) == (689, 25, 5)
    assert [spec.name for spec in found.inputs] == ["input", "state", "sr"]


@given(st.text("ab _*`<>[]()!|&#$\\:/~-", min_size=1).map(lambda text: f"a{text}a"))
def test_text_from_a_model_stays_text_in_markdown(text):
    renderer = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    (inline,) = (t for t in renderer.parse(escape_markdown(text)) if t.type == "inline")
    assert [(token.type, token.content) for token in inline.children] == [("text", text)]
