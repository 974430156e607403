"""The commands on an `.onnx` target."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import zarr

import metatensor as mt
from metatensor.hardware.cards import find_card

from .oracle import assert_runs_alike, normal, session_of, write_model

MODEL = """g (float[batch, n, 4] "x:0") => (y) <int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}> {
    s = Shape("x:0") n = Slice(s, one, two) rows = Slice(table, zero, n) ["/embed/Add"] h = Add("x:0", rows)
    y = Flatten(h) }"""
WEIGHTS = {"table": normal(32, 4)}


@pytest.fixture
def model(tmp_path):
    write_model(tmp_path / "model.onnx", MODEL, weights=WEIGHTS, external=True)
    np.save(tmp_path / "x.npy", normal(6, 5, 4))
    return "model.onnx"


def test_check_gives_the_constraint_with_its_node(cli, model):
    (needed,) = json.loads(cli("check", model, "--json").stdout)["constraint_details"]
    assert (needed["condition"], needed["node"], needed["module"]) == ("n <= 32", "/embed/Add", "embed")
    assert "\n  embed " in cli("check", model, "--summary").stdout


def test_input_and_dim_narrow_the_sizes(cli, model):
    assert "works for all sizes" in cli("check", model, "--dim", "n<=32").stdout
    assert cli("check", model, "--dim", "n<=33").exit_code == 1
    assert cli("check", model, "--input", "x:0=float32[1, 40, 4]").exit_code == 1
    assert "float32[2, 4*t]" in cli("check", model, "--input", "float32[2, t, 4]").stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--dim", "seq<=4"], "batch, n"),
        (["--input", "z=float32[1]"], "the inputs are: x:0"),
        (["--input", "float32[1]", "--input", "float32[1]"], "too many"),
        (["--train"], "no --train"),
    ],
)
def test_wrong_options_are_refused(cli, model, arguments, message):
    result = cli("check", model, *arguments)
    assert result.exit_code == 2 and message in result.stderr


def test_memory_says_what_is_not_modelled(cli, model):
    printed = cli("memory", model, "--set", "batch=2", "--set", "n=8").stdout
    assert "arena" in printed and "peak at batch=2, n=8" in printed


def test_run_gives_onnxruntimes_values(cli, model):
    (expected,) = session_of(model).run(None, {"x:0": np.load("x.npy")})
    assert cli("run", model, "--input", "x:0=x.npy", "-o", "out.npz").exit_code == 0
    np.testing.assert_allclose(np.load("out.npz")["y"], expected)
    assert cli("run", model, "--input", "x.npy", "-o", "out.zarr", "--over", "batch").exit_code == 0
    np.testing.assert_allclose(zarr.open("out.zarr", mode="r")["y"][:], expected)


def test_a_traced_model_has_its_weights_and_its_nodes_names(cli, model):
    assert cli("trace", model, "-o", "model.mtp").exit_code == 0
    saved, x = mt.load("model.mtp"), np.load("x.npy")
    np.testing.assert_allclose(saved.run(x)["y"], session_of(model).run(None, {"x:0": x})[0])
    assert mt.check(saved).requirements[0].place.node == "/embed/Add"


def test_shapes_lists_each_tensor_as_far_as_a_fault(cli, model):
    assert "int64[3] = [batch, n, 4]" in cli("shapes", model).stdout
    lines = mt.shapes(mt.load(model, {"x:0": mt.spec("float32[1, 40, 4]")})).lines
    assert [(line.source, line.fails) for line in lines[-2:]] == [("Slice", False), ("Add", True)]


def declared(path):
    graph = onnx.load(path).graph
    shapes = {value.name: value.type.tensor_type.shape for value in (*graph.value_info, *graph.output)}
    return {name: [size.dim_param or size.dim_value or None for size in shape.dim] for name, shape in shapes.items()}


def test_the_annotated_copy_has_the_formulas_and_still_runs(cli, model):
    assert cli("shapes", model, "-o", "annotated.onnx").exit_code == 0
    onnx.checker.check_model("annotated.onnx", full_check=True)
    assert declared("annotated.onnx").items() >= {"y": ["batch", "4*n"], "rows": ["n", 4], "s": [3]}.items()
    assert_runs_alike("annotated.onnx", **{"x:0": np.load("x.npy")})
    assert not mt.check(mt.load("annotated.onnx")).warnings


def test_a_size_that_differs_between_paths_is_left_open(cli, onnx_file):
    path = onnx_file("""g (float[n, 2] x) => (y) <int64 five = {5}> { count = Size(x) test = Greater(count, five)
        y = If(test) <then_branch = a () => (p) { p = Concat<axis = 0>(x, x) },
            else_branch = b () => (q) { q = Neg(x) }> }""")
    assert cli("shapes", path, "-o", "annotated.onnx").exit_code == 0
    assert declared("annotated.onnx")["y"] == [None, 2]


@pytest.mark.parametrize("output", ["model.onnx", "link.onnx", "weights.bin", "weights.onnx", "x.npy", "sub/copy.onnx"])
def test_the_copy_replaces_no_input_and_loses_no_weights(cli, model, output):
    Path("link.onnx").symlink_to(model)
    Path("weights.onnx").symlink_to("weights.bin")
    Path("sub").mkdir()
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    assert cli("shapes", model, "-o", output).exit_code == 2
    assert {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()} == before


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)


def test_no_pytorch_is_imported(onnx_file):
    code = f"""
import sys, numpy, metatensor as mt
program = mt.load({onnx_file(MODEL, weights=WEIGHTS)!r})
mt.check(program), mt.shapes(program), mt.estimate_memory(program), program.run(numpy.ones((1, 2, 4), "float32"))
print([name for name in ("torch", "onnxruntime", "onnx.reference") if name in sys.modules])"""
    assert python(code).stdout.strip() == "[]"


def test_without_the_extra_the_error_names_it():
    done = python(
        "import sys; sys.modules['onnx_ir'] = None; from metatensor.cli import main; main(['check', 'm.onnx'])"
    )
    assert done.returncode == 2 and "metatensor-shapes[onnx]" in done.stderr and "Traceback" not in done.stderr


def test_the_formula_has_no_case_that_another_condition_covers(cli, model):
    assert "\n  where n <= 32\n" in cli("memory", model).stdout


def test_a_card_is_a_budget_of_its_capacity_and_the_verdict_says_what_is_left_out(cli, model):
    fit = ["memory", model, "--set", "n=32", "--fit", "batch", "--json"]
    on_card = json.loads(cli(*fit, "--gpu", "t4").stdout)
    left_out = on_card.pop("not_counted")
    assert "GPU context" in left_out
    assert cli(*fit[:-1], "--gpu", "t4").stdout.splitlines()[0].endswith(f"; not counted: {left_out}")
    assert on_card == json.loads(cli(*fit, "--budget", str(find_card("t4").usable_bytes)).stdout)
    assert "--gpu and --fit" in cli("plan", model).stderr


def test_a_saved_loop_on_values_is_said_to_lack_rounds(cli, tmp_path):
    doubling = """g (float[n] x) => (y) <float limit = {100}, bool go = {1}> {
        y = Loop("", go, x) <body = b (int64 i, bool c, float[n] p) => (bool again, float[n] q) {
            q = Add(p, p) most = ReduceMax<keepdims = 0>(q) again = Less(most, limit) }> }"""
    write_model(tmp_path / "loop.onnx", doubling)
    assert "refuses data that need more rounds" in cli("trace", "loop.onnx", "-o", "loop.mtp").stdout
