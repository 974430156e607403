"""Whole runs: what is reached by skipping, and that the script's own state is as if nothing had been skipped."""

import shutil

import pytest

from benchmarks.dry_run import WHOLE_RUNS
from tests.dry_run.loops import line_of, loop


def printed_lines(answer):
    return [line.removeprefix("> ") for line in answer["printed"].splitlines() if line.startswith("> ")]


@pytest.mark.parametrize("name", ["gathered_logits", "kept_graphs", "listed_batches", "long_batch"])
def test_the_peak_is_that_of_the_real_whole_run(dry_run, real_peak, tmp_path, name):
    shutil.copy(WHOLE_RUNS / "data.py", tmp_path)
    answer = dry_run((WHOLE_RUNS / f"{name}.py").read_text(), "--device", "cpu")
    assert (answer["ending"], answer["not_seen"]) == ("script ended", [])
    assert answer["steps"] < answer["steps_of_run"] / 2
    assert abs(answer["peak"] / real_peak() - 1) < 0.03


def test_each_event_of_a_million_steps_is_run_once(dry_run):
    source = """
        import torch
        model = torch.nn.Linear(4, 4).cuda()
        optimizer = torch.optim.AdamW(model.parameters())
        def train():
            step, losses = 0, []
            while True:
                if step % 2000 == 0 and step > 0:
                    print("> save", step)
                model(torch.ones(2, 4).cuda()).sum().backward()
                optimizer.step()
                if step % 10 == 0:
                    if step % 50_000 == 0 and step:
                        print("> rare", step)
                if step in (777, 123_456):
                    print("> milestone", step)
                step += 1
                if step == 1_000_000:
                    return step
        print("> end", train())
    """
    answer = dry_run(source)
    assert answer["steps"] < 15 and answer["steps_of_run"] == 1_000_000
    assert {"milestone 777", "save 2000", "rare 50000", "milestone 123456", "end 1000000"} <= set(printed_lines(answer))
    assert answer["seconds_of_run"] == pytest.approx(answer["seconds"] * 1_000_000)


def test_the_short_last_batch_shows_its_fault(dry_run):
    source = """
        import torch
        model = torch.nn.Linear(4, 4).cuda()
        optimizer = torch.optim.SGD(model.parameters())
        losses = []
        for x in torch.utils.data.DataLoader(torch.ones(8003, 4), 8):
            model(x.cuda().view(8, 4)).sum().backward(); losses.append(0.5)
            optimizer.step()
    """
    answer = dry_run(source, "--gpu", "t4")
    assert (answer["status"], answer["line"]) == (1, 6)
    assert answer["peak"] and "training" in [phase["name"] for phase in answer["phases"]]


def test_a_sample_that_cannot_be_read_is_met(dry_run):
    source = """
        import torch
        class Rows(torch.utils.data.Dataset):
            def __len__(self): return 2000
            def __getitem__(self, index): return torch.ones(4) if index != 1234 else missing
        model = torch.nn.Linear(4, 4).cuda()
        optimizer = torch.optim.SGD(model.parameters())
        for x in torch.utils.data.DataLoader(Rows(), 8):
            model(x.cuda()).sum().backward()
            optimizer.step()
    """
    answer = dry_run(source)
    assert (answer["status"], answer["type"], answer["line"]) == (1, "NameError", 4)


def test_phases_have_their_own_peaks(dry_run):
    evaluation = "[model(torch.ones(1 << 16, 16).cuda()).shape for _ in range(9)]"
    after = f"if step % 500 == 499: model.eval(); {evaluation}; model.train()"
    answer = dry_run(loop(steps=1900, after=after) + "torch.save(torch.ones(1 << 22).cuda().cpu(), 'last.pt')")
    phases = {phase["name"]: phase for phase in answer["phases"]}
    assert phases["evaluation"]["card_peak"] == answer["peak"] > 100 * phases["training"]["card_peak"]
    assert phases["after training"]["host_peak"] >= 4 << 22


def test_what_a_periodic_event_clears_is_not_carried_past_it(dry_run):
    source = """
        import numpy, torch
        model, on_card, on_host = torch.nn.Linear(4, 1 << 18).cuda().eval(), [], []
        with torch.no_grad():
            for number, x in enumerate(torch.utils.data.DataLoader(torch.ones(8000, 4), 8), 1):
                on_card.append(model(x.cuda()))
                if number % 10 == 0:
                    on_host.append(torch.cat(on_card).cpu().numpy())
                    on_card.clear()
        print(">", numpy.concatenate(on_host).argmax(-1).shape)
    """
    answer = dry_run(source)
    assert printed_lines(answer) == ["(8000,)"]
    # Ten batches of 8 MiB and their copy on the card, and all of them twice on the host.
    assert 160 << 20 < answer["peak"] < 180 << 20
    assert abs(answer["by_device"]["cpu"] / (16_000 << 20) - 1) < 0.02


def test_a_leak_is_carried_to_the_last_step(dry_run):
    source = loop(steps=100_000, before="kept = []", after="kept.append(torch.ones(1 << 18, device=device))")
    answer = dry_run(source, "--gpu", "t4")
    assert answer["status"] == 1 and abs(answer["peak"] / (100_000 << 20) - 1) < 0.01
    assert 14_000 < answer["leak"]["full_at_step"] < 15_100


def test_a_stream_without_an_end_is_named(dry_run):
    source = """
        import torch
        class Stream(torch.utils.data.IterableDataset):
            def __iter__(self):
                while True: yield torch.ones(4)
        model = torch.nn.Linear(4, 4).cuda()
        optimizer = torch.optim.SGD(model.parameters())
        for x in torch.utils.data.DataLoader(Stream(), 8):
            model(x.cuda()).sum().backward()
            optimizer.step()
        print("> after")
    """
    first_line = dry_run(source, "--gpu", "t4", as_json=False).stdout.splitlines()[0]
    assert "not seen: the rest of a stream of data whose end is unknown (train.py:9)" in first_line


def test_an_endless_loop_is_stopped_and_what_it_never_reached_is_named(dry_run):
    source = loop(after="if loss < 0.01: torch.save(model, 'best.pt'); break").replace(
        "for step in range(100)", "while True"
    )
    answer = dry_run(source)
    assert (answer["status"], answer["ending"]) == (0, "steady state")
    assert [part["line"] for part in answer["not_seen"]] == [line_of(source, "step()"), line_of(source, "best.pt")]


def test_an_error_that_skipping_may_have_caused_is_no_fault(dry_run):
    source = loop(steps=1000, before="seen = {}", after="seen[step] = 1") + "seen[500]"
    answer = dry_run(source)
    assert answer["status"] == 3 and "--steps" in answer["error"]


def test_probed_code_does_what_it_did(dry_run):
    source = '''
        """A docstring."""
        from __future__ import annotations
        import enum, pickle
        class Color(enum.Enum):
            RED = 7 % 4
        class Countdown:
            left = 3
            def __next__(self):
                self.left -= 1
                if self.left < 0: raise StopIteration
                return self.left
        class Launch:
            def __iter__(self): return Countdown()
        assert __doc__ == "A docstring." and Color.RED.value == 3 and list(x for x in Launch()) == [2, 1, 0]
        assert [pair for pair in enumerate("ab", 5)] == [(5, "a"), (6, "b")] and "%d" % 3 == "3" and 1 < 2 < 3
        lines = enumerate("abc")
        assert [next(pair for pair in lines), *lines] == [(0, "a"), (1, "b"), (2, "c")]
        for iter in range(2):
            for x in 5: pass
    '''
    answer = dry_run(source)
    assert (answer["status"], answer["type"], answer["line"]) == (1, "TypeError", 19)


@pytest.mark.parametrize("condition", ["number % 50 == 0", "passes == 50"])
def test_accumulation_is_skipped_and_no_step_is_lost(dry_run, condition):
    source = f"""
        import torch
        model, passes, steps = torch.nn.Linear(4, 4).cuda(), 0, 0
        optimizer = torch.optim.SGD(model.parameters())
        for number in range(1, 50_001):
            model(torch.ones(2, 4).cuda()).sum().backward()
            passes += 1
            if {condition}:
                optimizer.step()
                passes, steps = 0, steps + 1
        print(">", steps)
    """
    answer = dry_run(source)
    assert printed_lines(answer) == ["1000"] and answer["steps_of_run"] == 1000
    assert sum(batch["calls"] for batch in answer["batches"]) < 130


def test_a_loader_that_repeats_its_samples_is_not_ended(dry_run):
    source = """
        import itertools, torch
        class Repeating(torch.utils.data.DataLoader):
            def __init__(self, rows):
                super().__init__(rows, batch_sampler=itertools.cycle([[0, 1]]))
                self.batches = super().__iter__()
            def __len__(self): return 500
            def __iter__(self):
                for _ in range(len(self)): yield next(self.batches)
        model, loader = torch.nn.Linear(4, 4).cuda(), Repeating(torch.ones(1000, 4))
        optimizer = torch.optim.SGD(model.parameters())
        for epoch in range(100):
            for x in loader:
                model(x.cuda()).sum().backward()
                optimizer.step()
    """
    answer = dry_run(source)
    assert (answer["status"], answer["steps_of_run"], answer["not_seen"]) == (0, 50_000, [])


def test_what_an_evaluation_counts_and_collects_is_whole(dry_run):
    source = """
        import numpy, torch
        model, count, labels, rows = torch.nn.Linear(4, 3).cuda().eval(), 0, [], numpy.empty((0, 3))
        loader = torch.utils.data.DataLoader(torch.ones(1003, 4), 10)
        with torch.no_grad():
            for x in loader:
                count += len(model(x.cuda()))
            for x in loader:
                logits = model(x.cuda()).cpu()
                labels.extend(logits.argmax(1).tolist())
                rows = numpy.append(rows, logits.numpy(), axis=0)
        print(">", count, len(labels), len(rows))
    """
    answer = dry_run(source)
    assert printed_lines(answer) == ["1003 1003 1003"] and sum(batch["calls"] for batch in answer["batches"]) < 20


def test_a_loop_in_a_generator_without_probes_ends_where_it_should(dry_run):
    source = """
        import torch
        library = {}
        exec("def batches(count):\\n    for _ in range(count): yield 1", library)
        model = torch.nn.Linear(4, 4).cuda()
        optimizer = torch.optim.SGD(model.parameters())
        for epoch in range(20):
            for index, rows in enumerate(library["batches"](300)):
                model(torch.ones(rows, 4).cuda()).sum().backward()
                optimizer.step()
                if index == 5000:
                    raise IndexError(index)
    """
    answer = dry_run(source)
    assert (answer["status"], answer["steps_of_run"], answer["not_seen"]) == (0, 6000, [])


def test_a_counter_finds_its_entry_in_a_dictionary(dry_run):
    source = loop(before="seen = {-1: 0}", steps=1000, after="seen[step] = seen[step - 1]")
    answer = dry_run(source + "print('>', list(seen) == list(range(-1, 1000)))")
    assert (answer["status"], printed_lines(answer)) == (0, ["True"]) and answer["steps"] < 10


def test_pickling_a_tensor_is_no_phase_of_saving(dry_run):
    answer = dry_run(loop(before="import pickle; pickle.dumps(torch.ones(3)); model.half().float()"))
    assert "saving" not in [phase["name"] for phase in answer["phases"]]


def test_results_that_wander_neither_hold_up_a_skip_nor_are_moved_on(dry_run):
    source = loop(
        before="import random; random.seed(0); found = []",
        steps=1000,
        after="assert all(0 <= row['label'] < 4 for row in found); "
        "found = [{'label': random.randrange(4), 'boxes': [0.5] * random.randrange(4)} for _ in range(200)]",
    )
    answer = dry_run(source)
    assert (answer["status"], answer["steps_of_run"], answer["not_seen"]) == (0, 1000, []) and answer["steps"] < 10


def test_a_step_that_is_decided_before_the_backward_pass_comes_at_its_round(dry_run):
    source = """
        import torch
        class Window(list):
            def __setitem__(self, index, value): raise NotImplementedError
        model, latest = torch.nn.Linear(4, 4).cuda(), Window([0])
        optimizer = torch.optim.SGD(model.parameters())
        for number in range(1, 16_001):
            is_accumulating = number % 16 != 0
            model(torch.ones(2, 4).cuda()).sum().backward()
            latest.append(latest.pop() + 1)
            if not is_accumulating:
                assert number % 16 == 0
                optimizer.step()
        print(">", *latest)
    """
    answer = dry_run(source)
    assert (answer["status"], answer["steps_of_run"], printed_lines(answer)) == (0, 1000, ["16000"])


@pytest.mark.parametrize(
    ("batches", "condition", "steps"),
    [
        *[(batches, "count % 16 == 0", 100 * batches // 16) for batches in (12, 17, 40, 1000)],
        (40, "count - last >= 16", 250),
        (40, "index % 16 == 15", 200),
        (40, "index % 16 == 15 or index == 39", 300),
    ],
)
def test_steps_are_counted_where_gradients_accumulate_across_epochs(dry_run, batches, condition, steps):
    source = f"""
        import torch
        model, count, last = torch.nn.Linear(4, 4).cuda(), 0, 0
        optimizer = torch.optim.SGD(model.parameters())
        for epoch in range(100):
            for index, x in enumerate(torch.utils.data.DataLoader(torch.ones({batches}, 4))):
                model(x.cuda()).sum().backward()
                count += 1
                if {condition}:
                    optimizer.step()
                    last = count
    """
    answer = dry_run(source)
    assert (answer["status"], answer["not_seen"]) == (0, []) and abs(answer["steps_of_run"] - steps) <= 1
    assert answer["steps"] < steps / 2


def test_a_count_of_passes_may_start_again_with_each_epoch(dry_run):
    source = """
        import torch
        model, count = torch.nn.Linear(4, 4).cuda(), 0
        optimizer = torch.optim.SGD(model.parameters())
        for epoch in range(2):
            for index, x in enumerate(torch.utils.data.DataLoader(torch.ones(400, 4))):
                count = 0 if index == 399 else count + 1
                is_last_pass = not count or count % 25 == 0
                model(x.cuda()).sum().backward()
                if is_last_pass:
                    optimizer.step()
    """
    assert dry_run(source)["steps_of_run"] == 32


@pytest.mark.parametrize("source", ["loader", "itertools.cycle(loader)", "itertools.repeat(torch.ones(2, 4))"])
def test_a_slice_of_batches_is_skipped_to_its_own_end(dry_run, source):
    source = f"""
        import itertools, torch
        model, count = torch.nn.Linear(4, 4).cuda(), 0
        optimizer = torch.optim.SGD(model.parameters())
        loader = torch.utils.data.DataLoader(torch.ones(9000, 4))
        for x in itertools.islice({source}, 2, 5002):
            model(x.cuda()).sum().backward()
            optimizer.step()
            count += 1
        print(">", count, *itertools.islice("abcde", 2), *itertools.islice("abcde", 1, None, 2))
    """
    answer = dry_run(source)
    assert (printed_lines(answer), answer["steps_of_run"], answer["not_seen"]) == (["5000 a b b d"], 5000, [])
    assert answer["steps"] < 10


@pytest.mark.parametrize("rows", [19, 67])
def test_steps_that_draw_from_a_loader_without_end_are_skipped_across_its_ends(dry_run, rows):
    source = f"""
        import torch
        def cycle(loader):
            passes = 0
            while True:
                yield from loader
                passes += 1
        model, batches = torch.nn.Linear(4, 4).cuda(), cycle(torch.utils.data.DataLoader(torch.ones({rows}, 4), 4))
        optimizer = torch.optim.SGD(model.parameters())
        for step in range(700_000):
            for _ in range(3):
                model(next(batches).cuda()).sum().backward()
            optimizer.step()
    """
    answer = dry_run(source)
    assert (answer["steps_of_run"], answer["not_seen"]) == (700_000, []) and answer["steps"] < 25
    assert any("float32[3, 4]" in str(batch) for batch in answer["batches"])


def test_each_use_of_a_helper_for_periods_is_an_event_of_its_own(dry_run):
    source = loop(
        before="def divides(count, period):\n    return count % period == 0",
        batch="x, y = x.to(device), y.to(device); assert divides(len(x), 2)",
        steps=9000,
        after="step and divides(step, 4000) and print('>', step)",
    )
    assert "4000" in printed_lines(dry_run(source))


def test_a_while_loop_of_an_installed_package_is_followed(dry_run, tmp_path):
    (site := tmp_path / "site" / "buffers-1.dist-info").mkdir(parents=True)
    (site / "RECORD").write_text("buffers.py,,\n")
    (site.parent / "buffers.py").write_text(
        "import torch\ndef batches(count):\n  done = 0\n  while done < count:\n    yield done\n    done += 1"
    )
    source = loop(before=f"sys.path.append({str(site.parent)!r}); import buffers")
    answer = dry_run(source.replace("range(100)", "buffers.batches(5000)"))
    assert (answer["steps_of_run"], answer["not_seen"]) == (5000, []) and answer["steps"] < 10


def test_results_by_name_can_be_looked_up_after_a_skip(dry_run):
    source = """
        import pickle, torch
        model, names, features = torch.nn.Linear(4, 3).cuda().eval(), [f"{number:03}.wav" for number in range(300)], {}
        with torch.no_grad():
            for (name,) in torch.utils.data.DataLoader(names):
                features[name] = model(torch.ones(4).cuda()).cpu()
        print(">", *{features[name].shape for name in names}, len(features), type(pickle.loads(pickle.dumps(features))))
        features["absent.wav"]
    """
    answer = dry_run(source)
    assert printed_lines(answer) == ["torch.Size([3]) 300 <class 'dict'>"]
    assert answer["status"] != 0 and answer["line"] == 7 and sum(batch["calls"] for batch in answer["batches"]) < 10


def test_a_round_across_two_runs_of_a_while_loop_stands_for_no_other(dry_run):
    source = """
        import torch
        model, seen, updates = torch.nn.Linear(4, 4).cuda(), 0, 0
        optimizer = torch.optim.SGD(model.parameters())
        while seen < 10_000:
            collected = 0
            while collected < 2048:
                with torch.no_grad():
                    model(torch.ones(4).cuda())
                seen, collected = seen + 1, collected + 1
                for _ in range(1):
                    if collected == 2048:
                        with torch.no_grad():
                            model(torch.ones(4).cuda())
            for _ in range(8):
                for _ in range(1):
                    model(torch.ones(4).cuda()).sum().backward()
                    optimizer.step()
                updates += 1
        print(">", seen, updates)
    """
    answer = dry_run(source)
    assert (printed_lines(answer), answer["steps_of_run"]) == (["10240 40"], 40)
