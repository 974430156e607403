"""External weights, and files that are damaged or malformed."""

import os
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import metatensor as mt

from .oracle import assert_runs_alike, normal, write_model

LINEAR = "g (float[n, 9] x) => (y) { h = MatMul(x, w) y = Reshape(h, s) }"
WEIGHTS = {"w": normal(9, 8), "s": np.array([-1, 4])}


@pytest.fixture
def external(tmp_path):
    (tmp_path / "model").mkdir()
    return write_model(tmp_path / "model" / "model.onnx", LINEAR, weights=WEIGHTS, external=True)


def set_entry(path, key, value):
    model = onnx.load(path, load_external_data=False)
    next(entry for entry in model.graph.initializer[0].external_data if entry.key == key).value = value
    Path(path).write_bytes(model.SerializeToString())


def test_external_weights_are_mapped_by_a_run(external):
    x = normal(3, 9)
    np.testing.assert_allclose(mt.load(external).run(x)["y"], (x @ WEIGHTS["w"]).reshape(-1, 4), atol=1e-5)
    (weight,) = [given.value for given in mt.load(external)._graph.inputs if given.name == "w"]
    assert not weight.storage.source.read().flags.owndata


def test_a_check_needs_no_external_weights(external):
    set_entry(external, "location", "missing.bin")
    program = mt.load(external)
    assert mt.check(program).ok and mt.estimate_memory(program).parameter_count == 72
    with pytest.raises(mt.FormatError, match=r"missing\.bin"):
        program.run(normal(3, 9))


@pytest.mark.parametrize("way", ["parent", "absolute", "link", "linked folder", "hard link"])
def test_weights_cannot_lie_outside_the_folder(external, tmp_path, way):
    outside, folder = tmp_path / "outside.bin", tmp_path / "model"
    outside.write_bytes((folder / "weights.bin").read_bytes())
    (folder / "link").symlink_to(outside)
    (folder / "up").symlink_to(tmp_path)
    if way == "hard link":
        os.link(outside, folder / "hard")
    locations = {"parent": "../outside.bin", "absolute": str(outside), "link": "link", "hard link": "hard"}
    set_entry(external, "location", locations.get(way, "up/outside.bin"))
    with pytest.raises(mt.FormatError, match="must lie in the model's folder"):
        mt.load(external)


def test_a_link_that_is_made_after_loading_is_refused_too(external, tmp_path):
    set_entry(external, "location", "later.bin")
    program = mt.load(external)
    (tmp_path / "outside.bin").write_bytes(bytes(1000))
    (tmp_path / "model" / "later.bin").symlink_to(tmp_path / "outside.bin")
    with pytest.raises(mt.FormatError, match="must lie in the model's folder"):
        program.run(normal(3, 9))


def test_a_hubs_cache_of_links_opens(external, tmp_path):
    (tmp_path / "snapshot").mkdir()
    for name in "model.onnx", "weights.bin":
        (tmp_path / "snapshot" / name).symlink_to(tmp_path / "model" / name)
    x = normal(3, 9)
    result = mt.load(tmp_path / "snapshot" / "model.onnx").run(x)["y"]
    np.testing.assert_allclose(result, (x @ WEIGHTS["w"]).reshape(-1, 4), atol=1e-5)


@pytest.mark.parametrize(("key", "value"), [("offset", "9999"), ("offset", "-4"), ("length", "4"), ("offset", "x")])
def test_a_weight_must_lie_in_its_file(external, key, value):
    set_entry(external, key, value)
    with pytest.raises(mt.FormatError):
        mt.load(external)


def test_a_weight_with_too_few_bytes_is_refused(onnx_file):
    model = onnx.load(path := onnx_file(LINEAR, weights=WEIGHTS))
    model.graph.initializer[0].raw_data = b"1234"
    onnx.save(model, path)
    with pytest.raises(mt.FormatError, match="w needs 288 bytes"):
        mt.load(path).run(normal(3, 9))


def function(name, steps):
    return f'<domain: "own", opset_import: ["": 18, "own": 1]> {name} (a) => (c) {{ {steps} }}'


CALL = "g (float[n] x) => (y) { y = own.F0(x) }"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("g (float[n] x) => (y) { a = Add(x, y) y = Relu(a) }", "cycle"),
        ("g (bool c) => (y) { y = If(c) <then_branch = a () => (p) { p = Neg(y) }, "
         "else_branch = b () => (q) { q = Neg(y) }> }", "cycle"),
        ("g (float[n] x) => (y) { y = Add(x, nowhere) }", "nowhere is read"),
        ("g (float[n] x) => (y) { z = Relu(x) }", "y is read"),
        ("g (float[n] x) => (y) { y = Relu(x) y = Neg(x) }", "damaged"),
        (CALL + function("F0", "c = own.F1(a)") + function("F1", "c = own.F0(a)"), "calls itself"),
        (CALL + "".join(function(f"F{at}", f"c = own.F{at + 1}(a)") for at in range(500)), "nest more than"),
    ],
    ids=range(7),
)  # fmt: skip
def test_a_malformed_graph_is_refused(onnx_file, text, message):
    with pytest.raises(mt.FormatError, match=message):
        mt.load(onnx_file(text))


def test_calls_that_double_at_each_level_are_refused_at_once(onnx_file):
    levels = [function(f"F{at}", f"b = own.F{at + 1}(a) c = own.F{at + 1}(b)") for at in range(50)]
    with pytest.raises(mt.UndecidedError, match="the number of nodes"):
        mt.load(onnx_file(CALL + "".join(levels)))


def test_absurdly_nested_graphs_are_refused(onnx_file):
    def field(number, data):
        length, prefix = len(data), b""
        while length >= 128:
            length, prefix = length >> 7, prefix + bytes([length & 127 | 128])
        return bytes([number << 3 | 2]) + prefix + bytes([length]) + data

    graph = b""
    for _ in range(3000):
        graph = field(1, field(5, field(6, graph)))
    with open(path := onnx_file(LINEAR, weights=WEIGHTS), "ab") as file:
        file.write(field(7, graph))
    with pytest.raises(mt.FormatError, match="nested too deeply"):
        mt.load(path)


def test_nodes_may_come_in_any_order(onnx_file):
    assert_runs_alike(onnx_file("g (float[n] x) => (y) { y = Add(a, b) b = Neg(a) a = Exp(x) }"), x=normal(3))


@pytest.mark.parametrize(
    ("data", "message"), [(b"", "empty"), (b"<html>", "no ONNX model"), (b"version https://git-lfs.", "git lfs pull")]
)
def test_what_is_no_model_is_refused(tmp_path, data, message):
    (tmp_path / "model.onnx").write_bytes(data)
    with pytest.raises(mt.FormatError, match=message):
        mt.load(tmp_path / "model.onnx")


@settings(max_examples=150)
@given(st.data())
def test_a_damaged_file_raises_only_our_errors(tmp_path_factory, data):
    text = """g (float[n, 1, 4] x) => (float[n, 4] y) <float[1, 1, 1] w = {2}, int64[2] s = {0, -1}> {
        h = Conv<strides = [1], auto_pad = "VALID">(x, w) c = Constant<value_float = 2.0>()
        p = Pow(h, c) y = Reshape(p, s) }"""
    path = Path(write_model(tmp_path_factory.getbasetemp() / "damaged.onnx", text))
    damaged = bytearray(path.read_bytes())
    damaged[data.draw(st.integers(0, len(damaged) - 1))] = data.draw(st.integers(0, 255))
    path.write_bytes(damaged)
    try:
        found = mt.shapes(mt.load(path))
        found.save(str(path.with_name("annotated.onnx")))
    except mt.MetaTensorError as error:
        assert "metatensor itself failed" not in str(error)
    else:
        assert found.report.verdict in ("ok", "fault", "undecided")
