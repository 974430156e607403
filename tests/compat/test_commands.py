"""Every command, on whichever releases of PyTorch and transformers are installed. `make compat` runs it on several."""

import json

import numpy as np
import pytest
import torch
import transformers as hf
from torch.nn.attention.flex_attention import flex_attention

import metatensor as mt
from metatensor.torch import function, train_step
from metatensor.transformers_private import is_before
from tests.memory_oracle import real_peak

SIZES = dict(hidden_size=64, intermediate_size=128, num_hidden_layers=1, num_attention_heads=4, vocab_size=256)
AT = "--set batch=2 --set seq=64"


@pytest.fixture
def llama():
    torch.manual_seed(0)
    return hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES, num_key_value_heads=2))


@pytest.fixture
def ask(cli, llama):
    """Runs a command on a saved Llama. Gives the JSON with `status`."""
    llama.save_pretrained("llama")

    def run(command, flags=""):
        result = cli(command, "hf:llama", "--json", *flags.split())
        return json.loads(result.stdout) | {"status": result.exit_code}

    return run


@pytest.mark.parametrize(
    ("left", "right"), [("b,n,8", "8,4"), ("b,n,8", "8"), ("4,8", "b,8,n"), ("b,n,8", "1,8,n"), ("b,2,n,8", "b,2,8,n")]
)
def test_products_with_batch_axes_work_for_all_sizes(left, right):
    specs = mt.spec(f"float32[{left}]"), mt.spec(f"float32[{right}]")
    assert "ok: works for all sizes" in str(mt.check(function(torch.matmul), *specs))
    sizes = {"b": 3, "n": 5}
    operands = [torch.randn([sizes.get(size) or int(size) for size in shape.split(",")]) for shape in (left, right)]
    result = mt.trace(function(torch.matmul), *specs).run(*operands)
    torch.testing.assert_close(torch.as_tensor(result), torch.matmul(*operands))


@pytest.mark.filterwarnings("ignore")
def test_flex_attention_holds_its_scores_unless_it_is_compiled():
    def peak(attend):
        step = function(lambda x: attend(x, x, x))
        return mt.estimate_memory(step, mt.spec("float32[1, 2, 512, 16]@cuda")).at().peak

    scores = 2 * 512 * 512 * 4
    assert peak(torch.compile(flex_attention)) < scores < peak(flex_attention)


def test_a_model_is_proved_and_its_layers_are_listed(ask):
    assert ask("check")["status"] == 0
    shapes = ask("shapes")
    assert shapes["status"] == 0 and "float32[batch, seq, 256]" in json.dumps(shapes)


def test_a_saved_program_computes_what_the_model_does(ask, cli, llama):
    assert ask("trace", "-o llama.mt")["status"] == 0
    tokens = torch.randint(256, (2, 9))
    np.save("tokens.npy", tokens.numpy())
    for executor in "numpy", "torch":
        flags = f"--weights llama --input tokens.npy --executor {executor} -o {executor}.npz"
        result = cli("run", "llama.mt", *flags.split())
        assert result.exit_code == 0, result.output
        logits = next(iter(np.load(f"{executor}.npz").values()))
        torch.testing.assert_close(torch.from_numpy(logits), llama(tokens).logits, atol=1e-4, rtol=1e-4)


def test_the_peak_of_training_is_the_real_one(llama):
    estimate = mt.estimate_memory(train_step(llama), mt.spec("int64[batch, seq]")).at(batch=8, seq=128).peak

    def train(model, tokens):
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(2):
            model(tokens, labels=tokens, use_cache=False).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    assert estimate == pytest.approx(real_peak(train, llama.train(), torch.randint(256, (8, 128))), rel=0.02)


@pytest.mark.parametrize(
    ("flags", "bytes_per_weight"),
    [
        ("--train --autocast bfloat16 --checkpointing", (4, 4.1)),
        ("--train --dtype bfloat16 --world-size 2 --parallel ddp", (2, 2.1)),
        ("--decode --config dtype=float16", (2, 2.1)),
        # A rank has its half, and some weights whole: those that it has gathered, or that the plan does not split.
        ("--train --world-size 2", (2, 6)),
        ("--train --world-size 2 --tensor-parallel 2", (2, 3.2)),
        # The embedding and the head stay dense.
        ("--train --lora 4 --quantize nf4", (1, 3)),
        ("--serve --quantize nf4 --tensor-parallel 2", (0.5, 2.5)),
    ],
)
def test_the_weights_on_a_card(ask, llama, flags, bytes_per_weight):
    answer = ask("memory", f"--gpu a100-40gb {AT} {flags}")
    assert answer["status"] == 0, answer
    least, most = bytes_per_weight
    assert least <= answer["by_kind"]["parameters"] / llama.num_parameters() <= most


def test_a_server_keeps_keys_and_values_for_each_token(ask):
    answer = ask("memory", f"--gpu a100-40gb {AT} --serve --cache-dtype fp8")
    assert answer["kv_cache_bytes_per_token"] == 2 * 2 * 16


def test_a_plan_has_options_that_fit(ask):
    answer = ask("plan", f"--gpu a100-40gb {AT} --train")
    assert answer["status"] == 0 and answer["options"], answer


@pytest.mark.parametrize(
    ("flags", "is_lacking", "version"),
    [
        ("--train --optimizer muon", not hasattr(torch.optim, "Muon"), torch.__version__),
        ("--dtype bfloat16 --attention flash_attention_2", is_before(4, 56), hf.__version__),
    ],
)
def test_what_a_release_lacks_is_undecided_and_names_it(ask, flags, is_lacking, version):
    answer = ask("memory", f"--gpu a100-40gb {AT} {flags}")
    assert answer["status"] == (3 if is_lacking else 0), answer
    assert not is_lacking or version in json.dumps(answer)


def test_a_model_that_is_newer_than_the_library_is_undecided(cli, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "later", "width": 8, "transformers_version": "99.0.0"}')
    result = cli("check", "hf:config.json")
    assert result.exit_code == 3 and hf.__version__ in result.output
