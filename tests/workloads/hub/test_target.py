"""`hf:` targets."""

import json
import re
from pathlib import Path
from unittest.mock import Mock

import peft
import pytest
import transformers as hf
from huggingface_hub import errors

from metatensor.workloads.hub.target import hub_target
from metatensor.workloads.model import HubOptions
from metatensor.workloads.request import Request

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize(
    ("config", "output"),
    [
        (hf.GPT2Config(), "float32[batch, seq, 50257]"),
        (hf.BertConfig(num_hidden_layers=2), "float32[batch, seq, 30522]"),
        (hf.T5Config(num_layers=1), "float32[batch, target, 32128]"),
        (hf.ResNetConfig(num_labels=7), "float32[batch, 7]"),
        (hf.WhisperConfig(encoder_layers=1, decoder_layers=1), "float32[batch, target, 51865]"),
    ],
    ids=lambda each: getattr(each, "model_type", ""),
)
def test_a_hub_target_needs_only_a_config(cli, config, output):
    Path("config.json").write_bytes(b"\xef\xbb\xbf" + config.to_json_string().replace("\n", "\r\n").encode())
    result = cli("check", "hf:.", "--json")
    assert (result.exit_code, json.loads(result.stdout)["outputs"]["logits"]) == (0, output)
    # Whisper works only for the frames that its config states, which is no sign of a bug.
    assert not json.loads(result.stdout)["warnings"]


def test_gpt2_counts_its_tied_embedding_once(cli):
    hf.GPT2Config().save_pretrained(".")
    assert "parameters: 124,439,808" in cli("memory", "hf:config.json").output


def test_remote_code_needs_the_flag(cli):
    Path("config.json").write_text(json.dumps({"model_type": "novel", "auto_map": {"AutoConfig": "novel.Config"}}))
    Path("novel.py").write_text("open('ran', 'w')")
    assert "--trust-remote-code" in cli("check", "hf:.").stderr
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"model_type": "llama", "hidden_size": "wide"}, "expected int"),
        ({"model_type": "llama", "hidden_size": 30, "num_attention_heads": 4}, "multiple"),
        ([], "not a JSON object"),
    ],
)
def test_a_bad_config_gives_its_reason(cli, settings, reason):
    Path("config.json").write_text(json.dumps(settings))
    result = cli("check", "hf:.")
    assert (result.exit_code, reason in result.stderr) == (2, True)


LLAMA = dict(
    model_type="llama", hidden_size=32, intermediate_size=64, num_attention_heads=4, num_hidden_layers=2, vocab_size=100
)


@pytest.fixture
def build(tmp_path):
    def build(settings, **options):
        (tmp_path / "config.json").write_text(json.dumps(settings))
        return hub_target(str(tmp_path), HubOptions(**options))

    return build


def dtypes_of(model):
    return {name: each.dtype for name, each in [*model.named_parameters(), *model.named_buffers()]}


@pytest.mark.parametrize("asked", [None, "float16", "float32"])
@pytest.mark.parametrize("named", ["dtype", "torch_dtype", None])
def test_each_weight_has_the_dtype_that_from_pretrained_gives_it(build, tmp_path, named, asked):
    config = hf.T5Config(d_model=8, d_ff=8, d_kv=4, num_heads=2, num_layers=1, vocab_size=10)
    hf.T5ForConditionalGeneration(config).bfloat16().save_pretrained(tmp_path)
    settings = json.loads((tmp_path / "config.json").read_text())
    del settings["dtype"]
    target = build(settings | ({named: "float16"} if named else {}), dtype=asked)
    real = hf.T5ForConditionalGeneration.from_pretrained(tmp_path, dtype=asked or "auto")
    assert dtypes_of(target.function) == dtypes_of(real)


def test_quantization_is_handed_on_and_not_built(build, tmp_path):
    gptq = {"quant_method": "gptq", "bits": 4}
    target = build(LLAMA | {"quantization_config": gptq})
    assert (target.quantization, hasattr(target.function.config, "quantization_config")) == (gptq, False)
    nested = {"model_type": "llava", "text_config": LLAMA | {"quantization_config": gptq}}
    assert build(nested | {"vision_config": {"num_hidden_layers": 2}}).quantization == gptq
    assert build(LLAMA).quantization is None
    (tmp_path / "quantize_config.json").write_text('{"bits": 4}')
    assert build(LLAMA).quantization == gptq


@pytest.mark.parametrize(
    ("scaling", "limit"),
    [
        (None, 64),
        (dict(type="linear", factor=2.0), 128),
        (dict(type="yarn", factor=4.0, original_max_position_embeddings=64), 256),
        (dict(type="yarn", factor=4.0, original_max_position_embeddings=16), 64),
        (
            dict(type="llama3", factor=32.0, low_freq_factor=1, high_freq_factor=4, original_max_position_embeddings=8),
            64,
        ),
    ],
)
def test_the_limit_of_positions_counts_rope_scaling(build, scaling, limit):
    assert build(LLAMA | dict(max_position_embeddings=64, rope_scaling=scaling)).position_limits == {"seq": limit}


def memory(cli, settings, *flags):
    Path("config.json").write_text(json.dumps(settings))
    result = cli("memory", "hf:.", "--json", *flags)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def assumed(cli, settings, *flags):
    return " ".join(memory(cli, settings, *flags)["assumptions"])


@pytest.mark.parametrize(
    ("changes", "written"),
    [
        (["hidden_size=64"], dict(hidden_size=64)),
        (["num_hidden_layers=3, tie_word_embeddings=True"], dict(num_hidden_layers=3, tie_word_embeddings=True)),
        (["rope_theta=5e5", "torch_dtype=float16"], dict(rope_theta=5e5, dtype="float16")),
        (["architectures=LlamaModel"], dict(architectures=["LlamaModel"])),
    ],
)
def test_a_change_to_the_config_is_as_if_it_were_written_so(build, changes, written):
    saved = hf.LlamaConfig.from_dict(dict(LLAMA)).to_dict()
    assert build(saved, config=changes).function.config.to_dict() == build(LLAMA | written).function.config.to_dict()


def test_fewer_layers_cut_the_list_of_their_types(build):
    settings = LLAMA | dict(model_type="gemma2", layer_types=["full_attention", "sliding_attention"])
    assert build(settings, config=["num_hidden_layers=1"]).function.config.layer_types == ["full_attention"]


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["--config", "num_hiden_layers=2"], "did you mean num_hidden_layers"),
        (["--config", "hidden_size"], "KEY=VALUE"),
        (["--config", "hidden_size=wide"], "expected int"),
        (["--attention", "flex"], "choose one of sdpa, eager"),
        (["--config", "attn_implementation=someone/kernel"], "someone/kernel is not modelled"),
        (["--revision", "v2"], "local path"),
    ],
)
def test_a_bad_option_gives_its_reason(cli, flags, reason):
    Path("config.json").write_text(json.dumps(LLAMA))
    result = cli("memory", "hf:.", *flags)
    assert (result.exit_code, reason in result.stderr) == (2, True), result.output


def test_flags_reproduce_the_options(cli):
    Path("config.json").write_text(json.dumps(LLAMA))
    request = Request(
        "hf:.", config=["vocab_size=7", 'rope_scaling={"type": "linear", "factor": 2.0}'], attention="eager"
    )
    assert json.loads(cli("check", "hf:.", "--json", *request.flags).stdout)["outputs"]["logits"].endswith(", 7]")
    assert Request("hf:a/b", revision="v2").flags == ["--revision", "v2"]


def test_only_eager_attention_holds_the_scores(cli):
    flags = ["--gpu", "a100-80gb", "--dtype", "bfloat16", "--train", "--set", "batch=2,seq=1024", "--attention"]
    peaks = {name: memory(cli, LLAMA, *flags, name)["peak"] for name in ("sdpa", "eager", "flash_attention_2")}
    assert peaks["flash_attention_2"] == pytest.approx(peaks["sdpa"], rel=0.02)
    assert peaks["eager"] > peaks["sdpa"] + 2 * 4 * 1024 * 1024 * 4


@pytest.mark.parametrize(
    ("flags", "reason"),
    [(["--gpu", "t4", "--dtype", "float16"], "Ampere"), (["--gpu", "h100"], "float32"), ([], "only on a GPU")],
)
def test_flash_attention_fails_where_the_package_does(cli, flags, reason):
    Path("config.json").write_text(json.dumps(LLAMA))
    result = cli("check", "hf:.", "--attention", "flash_attention_2", *flags)
    assert (result.exit_code, reason in result.output) == (1, True)


def test_each_choice_is_stated_until_the_user_makes_it(cli):
    choices = ["float32 is taken", "LlamaForCausalLM is built", "implementation is sdpa", "no padding"]
    flags = ["--dtype=float32", "--config=architectures=LlamaForCausalLM", "--attention=sdpa"]
    silent, told = assumed(cli, LLAMA), assumed(cli, LLAMA, *flags, "--input=attention_mask=int64[batch,seq]")
    assert [(each in silent, each in told) for each in choices] == [(True, False)] * 4


def test_a_vision_language_model_says_how_to_give_it_images(cli):
    vision = LLAMA | dict(model_type="clip_vision_model", image_size=8, patch_size=4)
    settings = {"model_type": "llava", "text_config": LLAMA, "vision_config": vision, "image_token_index": 9}
    text = assumed(cli, settings)
    assert "Only text was traced" in text
    images = re.search("'(pixel_values=.*?)'", text)[1]
    assert "Only text" not in assumed(cli, settings, "--input", images, "--set", "batch=1,seq=9,images=2")


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A stand-in for the Hub's client, with a gated repository and an open one that has the revision `v2`.

    It gives the open one's files, which a test may change.
    """
    files = {"config.json": LLAMA}

    def download(name, file, subfolder, revision):
        def refusal(kind, status):
            return kind("refused", response=Mock(status_code=status, headers={}))

        if name == "owner/gated":
            raise refusal(errors.GatedRepoError, 401)
        if name != "owner/open":
            raise refusal(errors.RepositoryNotFoundError, 404)
        if revision not in (None, "v2"):
            raise refusal(errors.RevisionNotFoundError, 404)
        if file not in files:
            raise refusal(getattr(errors, "RemoteEntryNotFoundError", errors.EntryNotFoundError), 404)
        changes = {"vocab_size": 22 if revision else 11} if file == "config.json" else {}
        (tmp_path / "cached.json").write_text(json.dumps(files[file] | changes))
        return tmp_path / "cached.json"

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    monkeypatch.setattr("huggingface_hub.list_repo_files", lambda name, revision: list(files))
    return files


def answer(cli, target, *words):
    result = cli("memory", target, "--set", "batch=1,seq=8", "--gpu", "h100", "--json", *words)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def write_folder(name, files):
    Path(name).mkdir(parents=True)
    for file, settings in files.items():
        Path(name, file).write_text(json.dumps(settings))


def test_quantisation_in_a_file_of_its_own_counts_by_id_as_in_a_folder(cli, hub):
    hub["config.json"] = LLAMA | dict(hidden_size=64, intermediate_size=64, vocab_size=11)
    dense = answer(cli, "hf:owner/open")["peak"]
    hub["quantize_config.json"] = {"bits": 4, "group_size": 32}
    write_folder("copy", hub)
    assert answer(cli, "hf:owner/open")["peak"] == answer(cli, "hf:copy")["peak"] != dense


def test_a_config_without_a_dtype_takes_that_of_the_checkpoint_on_the_hub(hub, monkeypatch):
    hub["config.json"] = {key: value for key, value in LLAMA.items() if "dtype" not in key}
    info = Mock(safetensors=Mock(parameters={"I64": 999, "F32": 8, "BF16": 500}))
    monkeypatch.setattr("huggingface_hub.model_info", lambda name, revision, expand: info)
    assert str(hub_target("owner/open", HubOptions()).function.dtype) == "torch.bfloat16"


def test_a_repository_in_the_hubs_cache_works_offline(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    vae = {"_class_name": "AutoencoderKL", "block_out_channels": [32]}
    commit = "a" * 40
    for name, files in ("model", {"config.json": LLAMA}), ("pipeline", {"model_index.json": {"unet": ["a", "b"]}}):
        write_folder(f"models--owner--{name}/snapshots/{commit}", files)
        write_folder(f"models--owner--{name}/refs", {})
        Path(f"models--owner--{name}/refs/main").write_text(commit)
    write_folder(f"models--owner--pipeline/snapshots/{commit}/unet", {"config.json": vae})
    assert type(hub_target("owner/model", HubOptions()).function).__name__ == "LlamaForCausalLM"
    assert type(hub_target("owner/pipeline", HubOptions()).function).__name__ == "AutoencoderKL"
    assert cli("memory", "hf:owner/absent").exit_code == 2


def test_an_adapter_is_its_base_model_with_the_weights_that_peft_adds(cli, hub):
    config = peft.LoraConfig(r=3, target_modules=["q_proj", "v_proj"], base_model_name_or_path="owner/open")
    config.save_pretrained("adapter")
    real = peft.get_peft_model(hf.LlamaForCausalLM(hf.LlamaConfig.from_dict(LLAMA | {"vocab_size": 11})), config)
    trained, count = real.get_nb_trainable_parameters()
    assert answer(cli, "hf:adapter")["parameters"] == count
    step = cli("memory", "hf:adapter", "--train", "--set", "batch=1,seq=8", "--json", "--no-cache")
    tensors = sum(parameter.requires_grad for parameter in real.parameters())
    assert json.loads(step.stdout)["by_kind"]["optimizer state"] == 2 * 4 * trained + 4 * tensors


@pytest.mark.parametrize("files", [{}, {"config.json": {"model_type": "llama"}}])
def test_gguf_files_are_undecided_by_name(cli, files):
    write_folder("packed", files | {"model-q4.gguf": {}})
    result = cli("memory", "hf:packed")
    assert (result.exit_code, "GGUF" in result.stderr) == (3, True)


def test_a_gguf_repository_on_the_hub_is_undecided_by_name(cli, hub):
    hub["model-q4.gguf"] = hub.pop("config.json")
    result = cli("memory", "hf:owner/open")
    assert (result.exit_code, "GGUF" in result.stderr) == (3, True)


def test_training_has_trainers_defaults(cli, hub):
    usual = answer(cli, "hf:owner/open", "--train")
    assert usual == answer(cli, "hf:owner/open", "--train", "--optimizer-form", "fused")
    assert usual != answer(cli, "hf:owner/open", "--train", "--optimizer-form", "foreach")


def test_a_revision_chooses_the_config(cli, hub):
    assert "[batch, seq, 11]" in cli("check", "hf:owner/open").output
    assert "[batch, seq, 22]" in cli("check", "hf:owner/open", "--revision", "v2").output


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        (["hf:owner/gated"], "gated repository.*hf auth login.*HF_TOKEN"),
        (["hf:owner/private"], "private or gated.*hf auth login"),
        (["hf:owner/open", "--revision", "v3"], "no branch, tag or commit 'v3'"),
    ],
)
def test_an_unreadable_repository_says_what_to_do(cli, hub, words, reason):
    result = cli("memory", *words)
    assert result.exit_code == 2
    assert re.search(reason, result.stderr)


def test_a_model_whose_text_follows_an_image_gets_one(cli):
    settings = LLAMA | dict(model_type="git", vision_config=LLAMA | dict(image_size=8, patch_size=4))
    assert "Only text" not in assumed(cli, settings, "--train", "--set", "batch=2,seq=5")


@pytest.mark.parametrize(
    ("settings", "has_range"),
    [
        (dict(model_type="mixtral", num_local_experts=3), False),
        (dict(model_type="mixtral", num_local_experts=3, experts_implementation="eager"), True),
    ],
    ids=["grouped", "loop"],
)
def test_experts_have_a_range_where_the_routing_matters(settings, has_range, tmp_path):
    sizes = dict(num_hidden_layers=1, num_key_value_heads=2, intermediate_size=4096)
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | settings | sizes))
    least, most = Request(f"hf:{tmp_path}", gpu="h100").estimate_memory().at(batch=2, seq=512).peak_range
    assert (least < most) == has_range


def test_a_mirrors_plain_404_means_that_an_optional_file_is_absent(cli, monkeypatch, tmp_path):
    from unittest.mock import Mock

    from huggingface_hub import errors

    def download(repository, name, **_):
        if name == "config.json":
            return tmp_path / name
        refusal = errors.HfHubHTTPError("404", response=Mock(status_code=404, headers={}))
        raise errors.LocalEntryNotFoundError("neither there nor in the cache") from refusal

    (tmp_path / "config.json").write_text('{"model_type": "gpt2", "n_layer": 1, "dtype": "float32"}')
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert "needs seq <= 1024" in cli("check", "hf:owner/mirrored").stdout
