"""DeepSpeed's own code on fake tensors. `benchmarks/zero.py` has more comparisons with real runs."""

import textwrap

import pytest

from benchmarks.dry_run import SCRIPTS

ZERO = (SCRIPTS / "zero.py").read_text()
START = """
import deepspeed, torch
deepspeed.init_distributed()
config = {"train_micro_batch_size_per_gpu": 1, "optimizer": {"type": "Adam", "params": {}}}
"""
TRAINED = f"""{START}
model = torch.nn.Linear(1024, 1024)
unused = torch.optim.AdamW(model.parameters())
config["zero_optimization"] = {{"stage": 1, "reduce_bucket_size": 1000}}
engine, *_ = deepspeed.initialize(model=model, config=config)
for _ in range(2):
    engine.backward(engine(torch.ones(1, 1024, device=engine.device)).sum())
    engine.step()
"""


def test_zero_3_holds_what_it_does_in_a_real_run(dry_run, real_peak, monkeypatch):
    arguments = ["--dtype", "fp32", "--torch-adam", "--accumulate", "1", "--steps", "2"]
    answer = dry_run(ZERO, "--device", "cpu", "--world-size", "2", arguments=arguments)
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    assert answer["peak"] == pytest.approx(real_peak(*arguments, world_size=2), rel=0.02)


def test_an_offloaded_run_in_float16_goes_to_its_end(dry_run):
    arguments = [
        "--offload",
        "all",
        "--dtype",
        "fp16",
        "--width",
        "256",
        "--bucket",
        "200000",
        "--steps",
        "1000",
        "--accumulate",
        "1",
    ]
    answer = dry_run(ZERO, arguments=arguments, command=["deepspeed", "--num_gpus", "2", "train.py"])
    assert (answer["status"], answer["not_seen"], answer["steps_of_run"]) == (0, [], 1000)
    assert "steps 1000 skipped 0" in answer["printed"]
    count = answer["parameters"]
    assert count == 1000 * 256 + 4 * (8 * 256**2 + 7 * 256) + 10 * 257
    first, second = (rank["by_device"] for rank in answer["peaks_of_ranks"])
    # Half of the weights and gradients in 16 and in 32 bits, and of two moments. Rank 0 also gathers the weights.
    assert second["cpu"] == pytest.approx(count / 2 * 20, rel=0.1)
    assert first["cpu"] == pytest.approx(second["cpu"] + 2 * count, rel=0.05)
    assert first["cuda:0"] < 2 * count


def test_its_own_checkpoint_is_read_back_on_the_host(dry_run):
    source = """
        engine.save_checkpoint("out")
        torch.cuda.reset_peak_memory_stats()
        saved = torch.load("out/global_step2/mp_rank_00_model_states.pt", "cpu", weights_only=False)
        assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()
        engine.load_checkpoint("out")
        from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
        assert get_fp32_state_dict_from_zero_checkpoint("out")["weight"].shape == (1024, 1024)
    """
    answer = dry_run(TRAINED + textwrap.dedent(source), "--world-size", "2")
    assert (answer["status"], answer.get("error"), answer["not_seen"], answer["warnings"]) == (0, None, [], [])


def test_a_pretrained_model_is_never_whole_on_the_card(dry_run):
    source = """
        import transformers
        sharding = transformers.integrations.HfDeepSpeedConfig(config | {"zero_optimization": {"stage": 3}})
        sizes = dict(vocab_size=100, hidden_size=512, intermediate_size=512, num_hidden_layers=2, num_attention_heads=2)
        transformers.LlamaConfig(**sizes).save_pretrained("llama")
        model = transformers.LlamaForCausalLM.from_pretrained("llama")
        assert torch.cuda.max_memory_allocated() < 4 * sum(weight.ds_numel for weight in model.parameters()) * 0.8
    """
    answer = dry_run(START + textwrap.dedent(source), "--world-size", "2")
    assert (answer["status"], answer.get("error")) == (0, None)


def test_the_step_that_makes_the_optimizers_state_is_not_counted(dry_run):
    source = 'deepspeed.initialize(model=torch.nn.Linear(4, 4), config=config | {"fp16": {"enabled": True}})'
    answer = dry_run(START + source, "--world-size", "1")
    assert (answer["status"], answer["steps"]) == (0, 0)


def test_a_checkpoint_of_rank_0_alone_hangs(dry_run):
    answer = dry_run(TRAINED + 'engine.global_rank or engine.save_checkpoint("out")', "--world-size", "2")
    assert answer["status"] == 1
    assert "the run would hang" in answer["error"]


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("deepspeed.PipelineModule([torch.nn.Linear(4, 4)], num_stages=1)", "pipeline engine"),
        (
            'config["zero_optimization"] = {"stage": 3, "offload_optimizer": {"device": "nvme", "nvme_path": "."}}; '
            "deepspeed.initialize(model=torch.nn.Linear(4, 4), config=config)",
            "NVMe",
        ),
    ],
)
def test_what_cannot_be_followed_is_undecided(dry_run, code, cause):
    answer = dry_run(f"{START}{code}\n", "--world-size", "1")
    assert answer["status"] == 3
    assert cause in answer["error"]
