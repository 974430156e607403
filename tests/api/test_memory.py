"""Fitting a model to a budget or a card."""

import pytest
import torch

import metatensor as mt
from metatensor.hardware.cards import current_card
from metatensor.torch import function


def doubled(x):
    return x.view(-1, 8) * 2


def test_a_budget_limits_the_live_tensors():
    memory = mt.estimate_memory(doubled, mt.spec("f32[n]"))
    # The input and the result take 4 bytes an element each.
    assert [memory.fit({"n": n}, budget=800).fits for n in (96, 104)] == [True, False]
    fit = memory.fit(budget=800, vary="n")
    assert (fit.fits, fit.capacity, fit.largest, fit.at.peak) == (True, 800, 96, 768)


def test_where_nothing_fits_the_breakdown_is_for_the_smallest_size():
    fit = mt.estimate_memory(doubled, mt.spec("f32[n]")).fit(budget=10, vary=mt.Dim("n"))
    assert (fit.fits, fit.largest, fit.at.sizes) == (False, 0, {"n": 8})


def test_a_card_holds_the_allocators_segments_and_the_overheads_too():
    memory = mt.estimate_memory(doubled, mt.spec("f32[n]@cuda"))
    fit = memory.fit(gpu="t4", vary="n")
    assert fit.fits and fit.largest < memory.largest("n", fit.capacity)
    assert fit.at.total() <= fit.capacity < memory.at(n=fit.largest + 8).total()


@pytest.mark.parametrize("limits", [{}, {"budget": 800, "gpu": "t4"}])
def test_a_fit_needs_one_limit(limits):
    with pytest.raises(mt.SpecError, match="either a budget or a gpu"):
        mt.estimate_memory(doubled, mt.spec("f32[n]")).fit({"n": 8}, **limits)


def test_a_result_remembers_its_card(tmp_path):
    with mt.gpu("t4"):
        memory = mt.estimate_memory(lambda x: x.sum() if x.shape[0] > 64 else x * 2, mt.spec("f32[n]@cuda"))
    memory.program.save(tmp_path / "saved.mtp")
    loaded = mt.estimate_memory(mt.load(tmp_path / "saved.mtp"))
    for at in memory.at(n=8), memory.at(n=800), loaded.at(n=8):
        assert at.assumptions[0].startswith("The card is t4")


def attend(query):
    return torch.nn.functional.scaled_dot_product_attention(query, query, query)


def test_a_fit_for_another_card_traces_again():
    def by_card(x):
        return x.repeat(current_card().capability[0])

    memory = mt.estimate_memory(by_card, mt.spec("f32[n]@cuda"))
    assert [memory.fit({"n": 100}, gpu=card).at.peak for card in ("t4", "h100")] == [400 * 8, 400 * 10]
    with mt.gpu("t4"):
        assert mt.estimate_memory(memory.program).at(n=100).peak == 400 * 8


def test_a_saved_program_keeps_its_kernels_and_says_so(tmp_path):
    mt.trace(function(attend), mt.spec("f16[n, 2, 64, 64]@cuda")).save(tmp_path / "saved.mtp")
    memory = mt.estimate_memory(mt.load(tmp_path / "saved.mtp"))
    assert any("those of a100-80gb" in each for each in memory.fit({"n": 2}, gpu="rtx4090").at.assumptions)
    with pytest.raises(mt.UndecidedError, match="trace it again"):
        memory.fit({"n": 2}, gpu="v100-16gb")


def test_a_card_never_judges_a_trace_on_the_cpu():
    with pytest.raises(mt.SpecError, match="ran on the cpu"):
        mt.estimate_memory(doubled, mt.spec("f32[n]")).fit({"n": 8}, gpu="t4")


def fragmenting(x):
    kept = []
    for factor in 3, 1, 5, 2, 7, 4:
        kept.append(x.repeat(factor, 1)[: x.shape[0]] + x.repeat(8 - factor, 1)[: x.shape[0]])
    return kept


@pytest.mark.parametrize("gib", [0.7, 0.75, 0.8, 0.9, 1.1])
def test_no_size_above_the_largest_fits_the_card(tmp_path, gib):
    (card := tmp_path / "small.toml").write_text(f'like = "t4"\nusable_gib = {gib}\n')
    with mt.gpu(card):
        memory = mt.estimate_memory(fragmenting, mt.spec("f32[n, 50000]@cuda"))
    fitting = [n for n in range(1, 300) if memory.fit({"n": n}, gpu=card).fits]
    fit = memory.fit(gpu=card, vary="n")
    assert fit.largest == fit.limit == max(fitting) < 299


def test_an_aligned_size_may_fit_where_smaller_ones_do_not():
    def padded(x):
        return mt.functional.pad(x, (0, -x.shape[0] % 64)) * 2 if x.shape[0] % 64 else x * 2

    def with_remainder(x):
        return x * 2, mt.empty((100 * (x.shape[0] % 16),))

    for each in padded, with_remainder:
        memory = mt.estimate_memory(each, mt.spec("f32[n]"))
        assert memory.largest("n", 8000) == max(n for n in range(1, 1100) if memory.at(n=n).peak <= 8000)


def fixed_sides(x):
    if x.shape[1] != 224 or x.shape[2] != 3 * x.shape[0]:
        raise ValueError("wrong size")
    return x @ mt.empty((7, 5))


def test_a_size_with_one_valid_value_need_not_be_set():
    memory = mt.estimate_memory(fixed_sides, mt.spec("f32[batch, height, width, depth]"))
    at = memory.at(batch=2)
    assert at.sizes == {"batch": 2, "height": 224, "width": 6, "depth": 7}
    assert "The model works only at height=224, width=6, depth=7." in at.assumptions
    with pytest.raises(mt.SizeError, match="no value for batch"):
        memory.at()


@pytest.mark.parametrize("works", [lambda x: x * 2 if x.shape[0] == 2 else x, lambda x: [x[i] for i in range(len(x))]])
def test_a_size_that_was_only_traced_at_one_value_must_be_set(works):
    with pytest.raises(mt.SizeError, match="no value for n"):
        mt.estimate_memory(works, mt.spec("f32[n]")).at()


def test_a_formula_with_sizes_put_in_is_for_their_path():
    memory = mt.estimate_memory(lambda x: x.repeat(3, 1) if x.shape[1] > 512 else x * 2, mt.spec("f32[n, seq]"))
    assert [memory.formula_at({"seq": seq}) for seq in (100, 1000)] == ["800*n", "16000*n"]


@pytest.mark.parametrize("expandable_segments", [False, True])
def test_a_verdict_that_ends_the_replay_early_agrees_with_the_total(expandable_segments):
    def growing(x):
        for _ in range(4):
            x = mt.cat([x, x[:, :512]], 1)
        return x

    with mt.gpu("t4"):
        memory = mt.estimate_memory(growing, mt.spec("float32[n, 1024]@cuda"))
    largest, verdicts = memory.fit(gpu="t4", vary="n", expandable_segments=expandable_segments).largest, set()
    for n in range(largest - 2000, largest + 2000, 100):
        early, whole = memory.at(n=n), memory.at(n=n)
        total = whole.total(expandable_segments)
        verdicts.add(fits := early.fits_on_card(expandable_segments))
        assert (fits, early.total(expandable_segments)) == (total <= whole.capacity, total)
    assert verdicts == {False, True}
