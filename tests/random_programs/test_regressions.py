"""Small programs of kinds that sweeps have found to go wrong. Eager is the oracle here too."""

import re
import textwrap

import pytest
import torch

import metatensor as mt
from metatensor.torch import function

from .oracle import Grade, grade
from .program import Program, Statement

pytestmark = pytest.mark.filterwarnings("ignore")
SHAPES = dict(x=("b", "n"), y=("m", "n"), ids=("b",))


@pytest.fixture
def graded(tmp_path):
    """The outcome for a body of `forward` that leaves its result in `v`."""

    def outcome_of(body, *setup):
        code = textwrap.dedent(body).strip()
        return grade(
            Program(0, SHAPES, (Statement(code, "v" if re.search(r"\bv =", code) else None, setup),)), tmp_path
        )

    return outcome_of


@pytest.fixture
def assert_right(graded):
    def assertion(body, *setup):
        outcome = graded(body, *setup)
        assert outcome.grade is Grade.RIGHT, f"{outcome.kind}\n{outcome.detail}"

    return assertion


def test_a_lookup_whose_result_is_not_used_still_fails(assert_right):
    assert_right("unused = y[[0, 1]]")


def test_chunks_along_an_axis_that_was_squeezed_away(assert_right):
    assert_right("v = x.squeeze(-1).chunk(2, 1)[0]")


@pytest.mark.parametrize("write", ["v[v > 0.1] = 0.25", "v = v[v > 0.1]"])
def test_a_mask_over_a_tensor_that_may_be_empty(assert_right, write):
    assert_right(f"v = y[..., 2:] + 1\n{write}")


def test_a_mask_of_one_truth_value(assert_right):
    assert_right("total = x.sum()\nv = torch.zeros_like(total)\nv[total > 0.1] = total[total > 0.1] * 2")


@pytest.mark.parametrize("size", ["int(len(x) ** 0.5)", "math.ceil(math.sqrt(len(x)))", "round(len(x) / 2)"])
def test_branches_on_rounded_floats(assert_right, size):
    assert_right(f"size = {size}\nv = x if size > len(x) else x[: size - 1] if size else y")


def test_the_root_of_a_size_that_is_negative_off_its_path(assert_right):
    assert_right("v = x.unfold(1, 4, 1)\nv = y.index_select(0, torch.arange(int(v.shape[1] ** 0.5)))")


def test_a_branch_on_a_rounded_product(assert_right):
    assert_right("v = x if int(len(x) * 0.7) > len(x) else y")


@pytest.mark.parametrize(
    "body", ["v = y[y > 0.7]\nv[-2] *= 2", "v = y[len(y) % 2 :].diff(dim=0)", "v = y[:, : y.argmin()]\nv = v[v < 0.7]"]
)
def test_the_audit_is_not_misled_by_tiny_sizes(assert_right, body):
    assert_right(body)


def test_a_loop_over_a_count_that_a_branch_has_limited(assert_right):
    assert_right("v = y[y > 0.1]\nfor _ in range(min(len(v), 2)):\n    v = v * 2")


def test_a_wrong_rank_for_a_selection_is_a_fault(assert_right):
    assert_right("v = self.conv(x[x > 0.1])", "self.conv = nn.Conv1d(1, 1, 1)")


@pytest.mark.parametrize("failing", ["y.permute(0, 1, 2)", "y[:0][0]", "y * (1 / len(y[:0]))"])
def test_pytorch_and_python_fail_behind_a_branch_on_values(tmp_path, failing):

    program = Program(0, SHAPES, (Statement(f"v = {failing} if (y > 0.7).any() else y", "v"),))
    assert mt.check(program.load(tmp_path)(), *program.stand_ins()).verdict == "fault"


def test_a_count_that_its_range_allows_and_no_values_give(graded):
    # Not all numbers can lie above their mean, so with a single one there is nothing to pick.
    assert graded("v = x[x > x.mean()][0]").grade <= Grade.UNDECIDED


def test_memory_finds_the_value_of_a_pinned_size_that_works(graded):
    assert graded("v = y.split(2, -1)[2]").grade <= Grade.UNDECIDED


def test_the_peak_with_a_remainder_of_a_count(assert_right):
    assert_right("v = y.new_ones(len(y[y > -0.3]) % 4, 100)")


def test_the_peak_with_a_broadcast_of_a_count_in_a_try(assert_right):
    assert_right("""
        many = x.repeat(1, 20)
        rows = y.new_ones(len(many[many > -9]), 50)
        try:
            v = y[:, :1] * rows
        except RuntimeError:
            v = y
    """)


def test_the_peak_where_two_branches_take_more_only_together(assert_right):
    assert_right("""
        if (y > -3).any():
            v = y.expand(50, *y.shape)
        else:
            v = y.t().t()
        if (y > -2).any():
            v = v * 2
    """)


@pytest.mark.parametrize("write", ["v.masked_fill_(v > 0.1, -1.0)", "v[v > 0.1] = 0.25"])
def test_eager_lets_masks_write_to_an_expanded_tensor(graded, write):
    assert graded(f"v = y[:, :1].expand(-1, 2)\n{write}").grade <= Grade.UNDECIDED


@pytest.mark.parametrize("write", ["y.unfold(-1, 2, 1).mul_(2)", "y[:, :3] -= y[:, :1]", "y[:, 1:] += y[:, :-1]"])
def test_run_refuses_writes_whose_order_matters(graded, write):
    assert graded(f"{write}\nv = y").kind == "run refuses"


@pytest.mark.parametrize("write", ["y.unfold(-1, 2, 2).mul_(2)", "y[:, :-1:2] += y[:, 1::2]", "y[:, ::2].relu_()"])
def test_run_carries_out_writes_whose_order_does_not_matter(assert_right, write):
    assert_right(f"{write}\nv = y")


def test_two_counts_that_are_always_equal(assert_right):
    assert_right("v = y[y > 0.1]\nv.add_(y[y > 0.1])")


def test_a_count_that_works_only_on_sides_that_were_not_traced_together(assert_right):
    assert_right("""
        v = x[x > -0.3]
        if len(v) > 2:
            v = v * 2
        v = v.view(len(v), -1)
        v = v + 1 if len(v) == 1 else v
    """)


def test_a_branch_on_the_count_of_a_constant_mask(graded):
    body = "v = self.norm(x[torch.arange(len(x)) % 2 == 0].reshape(-1, 1))"
    assert graded(body, "self.norm = nn.BatchNorm1d(1)").grade <= Grade.UNDECIDED


def test_an_empty_input_keeps_its_shape_in_pixel_unshuffle(assert_right):
    assert_right("v = F.pixel_unshuffle(x[x.sum(1) > 9].reshape(-1, 1, 1).expand(-1, 2, 2), 2)")


def test_a_constant_index_into_a_size_that_values_decide(assert_right):
    assert_right("v = y[: (y > -0.3).sum()][[0, 2]]")


def test_a_broadcast_whose_sides_values_decide(assert_right):
    assert_right("v = x[:, :1][:, : ids.max()].masked_fill(y.flatten().repeat(9) > 0.1, 0.5)")


@pytest.mark.parametrize("most", [2, 9])
def test_a_loop_over_what_is_left_after_a_value(most):
    @function
    def repeat(x):
        kept = x[x.argmax() :]
        return [x * 2 for _ in range(min(len(kept), most))]

    copies = min(5, most)
    assert mt.estimate_memory(repeat, mt.spec("float32[n, 100]")).at(n=5).peak >= (1 + copies) * 2000


def test_a_copy_that_only_a_cut_batch_needs():
    @function
    def flatten(x, lengths):
        return x[:, : lengths.max()].reshape(-1)

    memory = mt.estimate_memory(flatten, mt.spec("float32[b, n]"), mt.spec("int64[b]"))
    assert memory.at(b=4, n=100).peak >= 4 * (4 * 100 + 4 * 99)


@pytest.mark.parametrize(
    ("test", "expected"),
    [("x.abs().sum() < 0", "undecided"), ("x.abs().max() > 1e6", "fault"), ("x.isnan().any()", "fault")],
)
def test_a_failure_behind_a_branch_is_a_fault_if_values_reach_it(test, expected, tmp_path):
    program = Program(0, SHAPES, (Statement(f"if {test}:\n    x = x.transpose(0, 5)"),))
    assert mt.check(program.load(tmp_path)(), *program.stand_ins()).verdict == expected


def test_attention_to_nothing_takes_any_widths(assert_right):
    assert_right("v = F.scaled_dot_product_attention(x[1:], y[1:, :1].tile(2), y[1:])")


@pytest.mark.parametrize(
    "part", ["x.split(2, -1)[0]", "x.split(3, dim=1)[1]", "torch.split(x[1:], 2)[-1]", "y.split(2)[-2]"]
)
def test_one_part_of_a_split_keeps_the_size_free(assert_right, part):
    assert_right(f"v = {part} * 2")


def test_a_write_to_one_part_of_a_split(assert_right):
    assert_right("v = (x * self.scale).split(2)[0].mul_(2)", "self.scale = nn.Parameter(torch.tensor(0.75))")


def test_a_mask_that_is_not_cut_with_its_batch():
    @function
    def trim(x, lengths):
        return x[:, : int(lengths.max())] * (torch.arange(x.shape[1]) < lengths[:, None])

    report = mt.check(trim, mt.spec("float32[b, t]"), mt.spec("int64[b]"))
    assert report.verdict == "undecided" and "only if the values give" in report.undecided[0].reason


def test_a_value_that_makes_a_later_count_a_constant(assert_right):
    assert_right("""
        count = int((x[x > 9] > 0.7).sum())
        v = y * count
        for limit in -9, 9:
            if len(chosen := (y.sum(1) > limit).nonzero().flatten()):
                v[chosen] += y[chosen]
    """)


def test_the_count_of_a_constant_mask_is_no_guess():
    @function
    def every_third(x):
        return [x * 2 for _ in range(len(x[torch.arange(60) % 3 == 0]))]

    assert len(mt.trace(every_third, mt.spec("float32[60, n]")).outputs) == 20


def test_run_refuses_an_overlap_that_eager_sees_only_at_size_one(graded):
    assert graded("x[::2] += x[-2:]").kind == "run refuses"


@pytest.mark.parametrize("layer", ["nn.ConvTranspose1d(2, 2, 3)", "nn.Conv1d(2, 2, 1, padding=1)"])
def test_a_convolution_of_one_position_may_come_out_channels_last(assert_right, layer):
    assert_right("v = self.conv(torch.stack([x, x], -1).mT).view(-1)", f"self.conv = {layer}")


@pytest.mark.parametrize("width", [6, 7, 100])
def test_the_layer_norm_of_constant_rows_is_zero(width):
    layer, rows = torch.nn.LayerNorm(width), torch.linspace(-90, 90, 50)[:, None].repeat(1, width)
    assert not layer(rows).any()
    assert not mt.trace(layer, mt.spec(f"float32[b, {width}]")).run(rows).any()


@pytest.mark.parametrize("quotient", ["len(x) / flag", "len(x) / 2 / float(flag)", "len(x) // flag", "len(x) % flag"])
def test_a_size_divided_by_a_flag_that_is_zero(graded, quotient):
    outcome = graded(f"""
        flag = int((x.diff(dim=1) > 0.1).any())
        v = x * 2 if {quotient} > 1.5 else x
    """)
    assert outcome.grade <= Grade.UNDECIDED, f"{outcome.kind}\n{outcome.detail}"


def test_indices_must_fit_a_size_that_is_computed_from_sizes():
    @function
    def look_up(x):
        rows = torch.ones(int(torch.linspace(0, 1, round(len(x) / 3)).argmax()), 2)
        return rows[torch.arange(len(rows)).unsqueeze(1), torch.arange(3)]

    report = mt.check(look_up, mt.spec("float32[b]"))
    look_up(torch.ones(3))
    assert report.holds(b=3) is not False
    with pytest.raises(IndexError):
        look_up(torch.ones(12))
    assert not report.holds(b=12)


@pytest.mark.parametrize(
    "select",
    [
        lambda rest: rest.masked_select(rest > 0).repeat(9),
        lambda rest: rest.nonzero(),
        lambda rest: found.repeat(9) if len(found := rest[rest > 0]) else found,
    ],
)
def test_the_peak_of_a_count_that_the_start_of_a_slice_limits(select):
    @function
    def from_largest(x):
        return select(x[x.argmax() :])

    x = torch.ones(20, 30)
    peak = mt.estimate_memory(from_largest, mt.spec("float32[b, n]")).at(b=20, n=30).peak
    assert peak >= x.nbytes + from_largest(x).nbytes


@pytest.mark.parametrize("sizes_test", ["len(y) > 2", "len(y) <= 2"])
@pytest.mark.parametrize("values_test", ["(x > 0.1).any()", "not (x > 9).any()", "(x > -9).all()"])
def test_the_peak_of_a_branch_on_values_behind_one_on_sizes(assert_right, sizes_test, values_test):
    assert_right(f"""
        if {sizes_test}:
            v = x
        else:
            v = x.repeat(9, 1) if {values_test} else x
    """)


@pytest.mark.parametrize("broadcast", ["x + chosen", "chosen + x", "chosen.expand_as(x)"])
def test_the_gradient_of_a_count_of_one_that_was_broadcast(graded, broadcast):
    body = f"""
        chosen = (x * self.scale)[torch.where(x > 0.1)[0]]
        try:
            v = {broadcast}
        except RuntimeError:
            v = x
        (v * self.scale).sum().backward()
    """
    outcome = graded(body, "self.scale = nn.Parameter(torch.tensor(0.75))")
    assert outcome.grade <= Grade.UNDECIDED, f"{outcome.kind}\n{outcome.detail}"


def test_the_bias_of_a_convolution_without_channels_has_a_gradient(assert_right):
    body = """
        self.conv(x[:0]).sum().backward()
        v = self.conv.bias.grad
    """
    assert_right(body, "self.conv = nn.Conv1d(0, 2, 3, padding=1)")


@pytest.mark.parametrize(
    "body",
    [
        "v = x[x[:, 0] > 9].index_select(1, torch.arange(len(y)))",
        """
        try:
            v = y[[0, -2]]
        except IndexError:
            v = y.new_ones(9 * len(y), 30)
        """,
    ],
    ids=["indices into no rows", "the peak past a caught lookup"],
)
def test_no_wrong_answer_where_values_leave_it_open(graded, body):
    outcome = graded(body)
    assert outcome.grade <= Grade.UNDECIDED, f"{outcome.kind}\n{outcome.detail}"


def test_a_count_that_another_count_limits_is_sized_at_its_largest():
    @function
    def repeated(x):
        rows = x[x[:, 0] > 0]
        return torch.stack([x.repeat(4, 1) for _ in range(len(rows[rows > 0]))] or [x])

    x = torch.ones(3, 5)
    assert mt.estimate_memory(repeated, mt.spec("float32[b, n]")).at(b=3, n=5).peak >= repeated(x).nbytes


def test_a_count_that_equals_a_size_is_sized_as_that():
    @function
    def if_as_long(x, y):
        found = x[x > 0]
        return found, y.repeat(1000) if len(found) == len(y) else y

    x, y = torch.arange(-79.0, 11), torch.ones(10)
    memory = mt.estimate_memory(if_as_long, mt.spec("float32[n]"), mt.spec("float32[m]"))
    assert memory.at(n=90, m=10).peak == sum(tensor.nbytes for tensor in (x, y, *if_as_long(x, y)))
