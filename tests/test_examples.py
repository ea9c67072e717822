"""Each example runs, keeps one unit within the clip norm, and states an epsilon that Opacus shares.

By default a model is a tiny one of the real one's class. The slow tests take the real one from the
local cache of Hugging Face's hub, and skip if it is not there.
"""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from opacus.accountants import PRVAccountant
from safetensors.torch import load_file

import fedsim
from fedsim.dp import SecretStream, sgd
from fedsim.dp.sgd.modules.example_runner import usual_loss
from fedsim.models import ModelSettings, build_model

pytestmark = pytest.mark.end_to_end

EXAMPLES = Path(__file__).parent.parent / "examples"
FEW_STEPS = {"rounds": 2, "training.local_steps": 2, "training.sampling_rate": 0.25}
WORDS = (
    "patient has a mild cough small rash sore toe chest pain heavy bleeding fit since last night "
    "please take the aspirin insulin iron at twice day with food"
)
CLIP = 0.001
ALL_ROWS = sgd.StepPlan(sampling_rate=1, steps=1, clip_norm=CLIP)


def example(name, *needs):
    for library in needs:
        pytest.importorskip(library)
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


def cached(name):
    hub = pytest.importorskip("huggingface_hub")
    if not isinstance(path := hub.try_to_load_from_cache(name, "model.safetensors"), str):
        pytest.skip(f"run `hf download {name}` first")
    return Path(path).parent


def tiny(folder, model):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = {word: number for number, word in enumerate(["?", *WORDS.split()])}
    tokenizer = Tokenizer(models.WordLevel(words, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    model.save_pretrained(folder)
    return folder


def run(study, out, settings=FEW_STEPS):
    overrides = {**study.get("overrides", {}), **settings, "report.pages": False}
    result = fedsim.run(**study | {"overrides": overrides}, epsilon=3, engine="local", out=out)
    assert not [note for note in result.notes if "could not be used" in note]
    for site in result.privacy.sites:
        assert len(site.events) == 1
        accountant = PRVAccountant()
        accountant.history = [(site.noise_multiplier, site.sampling_rate, site.rounds * site.steps)]
        theirs = accountant.get_epsilon(result.privacy.delta, eps_error=0.005)
        assert site.epsilon == pytest.approx(theirs, rel=0.01) and site.epsilon <= 3
    return result


class Blanked:
    def __init__(self, dataset, blank):
        self.dataset, self.blank = dataset, blank

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return None if index == self.blank else self.dataset[index]


def assert_one_unit_moves_the_sum_by_the_clip_norm(study, dataset):
    settings = ModelSettings(factory=study["model"])
    module = build_model(settings, input_shape=None, outputs=2, seed=0, private=True)
    trainer = sgd.Trainer(module, study.get("loss", usual_loss))
    jobs = [
        sgd.Job(sgd.DatasetShard(Blanked(dataset, blank)), ALL_ROWS, SecretStream.from_seed(0))
        for blank in (None, 0, 2)
    ]
    whole, *others = trainer.noisy_sums(sgd.get_weights(module), jobs).astype(float)
    for other in others:
        assert 0.99 * CLIP < np.linalg.norm(whole - other) <= CLIP * (1 + 1e-4)


@pytest.mark.parametrize(
    "name", ["personal_heads", "quantised_updates", "new_algorithm", "tensorboard_log"]
)
def test_one_row_of_a_table_moves_the_sum_by_the_clip_norm(name, tmp_path, monkeypatch):
    seen, each_update = [], sgd.Trainer.each_update

    def watched(trainer, weights, jobs, **options):
        seen.append((trainer, np.atleast_2d(weights)[0], jobs[0].shard))
        return each_update(trainer, weights, jobs, **options)

    monkeypatch.setattr(sgd.Trainer, "each_update", watched)
    logs = name == "tensorboard_log"
    study = example(name, "tensorboard")["study"](None) if logs else example(name)["study"]()
    run(study | {"callback": None}, tmp_path)
    trainer, weights, shard = seen[-1]
    shards = [sgd.Shard(shard.features[:count], shard.targets[:count]) for count in (4, 3)]
    jobs = [sgd.Job(each, ALL_ROWS, SecretStream()) for each in shards]
    whole, less = trainer.noisy_sums(weights, jobs)
    assert 0.99 * CLIP < np.linalg.norm(whole - less) <= CLIP * (1 + 1e-4)


def test_the_unet_outlines_lesions(tmp_path):
    study = example("unet")["study"](scans=100)
    result = run(study, tmp_path, {"rounds": 6, "training.local_steps": 6})
    assert result.metrics["dice"] > 0.5
    assert_one_unit_moves_the_sum_by_the_clip_norm(study, study["data"]["north"])


@pytest.mark.parametrize("real", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_distilbert_saves_a_small_adapter_that_peft_loads(real, tmp_path):
    script = example("distilbert_lora", "transformers", "peft", "datasets")
    from peft import PeftModel
    from transformers import DistilBertConfig, DistilBertModel

    config = DistilBertConfig(vocab_size=40, dim=16, hidden_dim=16, n_layers=1, n_heads=2)
    name = cached(script["PRETRAINED"]) if real else tiny(tmp_path, DistilBertModel(config))
    study = script["study"](str(name), count=10)
    result = run(study, tmp_path / "run")
    folder = result.folder / "model"
    assert {"accuracy", "loss"} == result.metrics.keys()
    assert sum(each.stat().st_size for each in folder.iterdir()) < 5e6
    saved = load_file(folder / "adapter_model.safetensors")
    assert sum(each.numel() for each in saved.values()) == result.parameters
    assert all(each.any() for key, each in saved.items() if "lora_B" in key)

    tokens = torch.tensor([study["data"]["north"][0]["input_ids"]])
    trained = result.model.module(input_ids=tokens).logits
    theirs = PeftModel.from_pretrained(script["base"](str(name)), folder)
    ours = fedsim.load_model(folder, factory=study["model"]).module
    for loaded in (theirs, ours):
        assert torch.allclose(loaded(input_ids=tokens).logits, trained, atol=1e-6)
    assert_one_unit_moves_the_sum_by_the_clip_norm(study, study["data"]["north"])


def test_personal_heads_learn_what_one_shared_head_cannot(tmp_path):
    study = example("personal_heads")["study"](rows=800)
    shared = study | {"overrides": study["overrides"] | {"strategy.client": None}}
    settings = {"rounds": 6, "training.local_steps": 10}
    own, one = (run(each, tmp_path / str(id(each)), settings) for each in (study, shared))
    assert own.metrics["accuracy"] > 0.75 > 0.65 > one.metrics["accuracy"]


@pytest.mark.parametrize("name", ["quantised_updates", "new_algorithm"])
def test_an_algorithm_in_halves_learns(name, tmp_path):
    result = run(example(name)["study"](), tmp_path, {"rounds": 6, "training.local_steps": 4})
    assert result.metrics["auc"] > 0.8


@pytest.mark.parametrize("name", ["personal_heads", "quantised_updates", "new_algorithm"])
def test_an_algorithm_takes_under_sixty_lines(name):
    assert len((EXAMPLES / f"{name}.py").read_text().splitlines()) < 60


def test_tensorboard_reads_each_rounds_noised_scores_and_weights(tmp_path):
    script = example("tensorboard_log", "tensorboard")
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    with script["SummaryWriter"](tmp_path / "log") as writer:
        result = run(script["study"](writer), tmp_path / "run")
    logged = EventAccumulator(str(tmp_path / "log")).Reload()
    assert [each.value for each in logged.Scalars("epsilon")] == pytest.approx(
        [each.epsilon for each in result.rounds]
    )
    assert logged.Scalars("loss")[-1].value != pytest.approx(result.rounds[-1].loss)
    assert len(logged.Tags()["histograms"]) == 2


def tiny_gpt(folder):
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": 40, "n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 16}
    return tiny(folder, GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)))


@pytest.mark.parametrize("real", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_next_token_training_saves_only_the_last_block(real, tmp_path):
    script = example("next_token", "transformers")
    name = cached(script["PRETRAINED"]) if real else tiny_gpt(tmp_path)
    study = script["study"](str(name), count=10)
    result = run(study, tmp_path / "run")
    assert result.metrics["perplexity"] >= np.exp(result.metrics["loss"]) * 0.999
    saved, theirs = load_file(result.folder / "model" / "weights.safetensors"), study["model"]()
    assert sum(each.numel() for each in saved.values()) == result.parameters
    tokens = torch.tensor([study["data"]["north"][0]["input_ids"]])
    trained = result.model.module(tokens).logits
    assert not torch.allclose(theirs(tokens).logits, trained, atol=1e-5)
    assert not theirs.load_state_dict(saved, strict=False).unexpected_keys
    assert torch.allclose(theirs(tokens).logits, trained, atol=1e-5)
    assert_one_unit_moves_the_sum_by_the_clip_norm(study, study["data"]["north"])


@pytest.mark.parametrize("real", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_an_image_folder_trains_a_head_on_a_frozen_backbone(real, tmp_path):
    script = example("image_folder", "transformers")
    from transformers import ResNetConfig, ResNetModel

    ResNetModel(ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])).save_pretrained(
        tmp_path
    )
    script["make_up"](tmp_path / "pictures", count=10)
    study = script["study"](
        tmp_path / "pictures", cached(script["PRETRAINED"]) if real else tmp_path
    )
    result = run(study, tmp_path / "run")
    assert result.classes == ("clear", "inflamed") and "accuracy" in result.metrics
    saved = load_file(result.folder / "model" / "weights.safetensors")
    assert {*saved} == {"classifier.1.weight", "classifier.1.bias"}
    picture = torch.rand(1, 3, 64, 64)
    loaded = fedsim.load_model(result.folder, factory=study["model"])
    assert torch.equal(loaded.module(picture).logits, result.model.module(picture).logits)
    dataset = script["Pictures"](tmp_path / "pictures", "north")
    assert_one_unit_moves_the_sum_by_the_clip_norm(study, dataset)


def test_a_whole_transformer_is_saved_as_its_library_saves_one(tmp_path):
    script = example("next_token", "transformers")
    from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling

    name = str(tiny_gpt(tmp_path))
    tokenizer = AutoTokenizer.from_pretrained(name, pad_token="?")
    texts = [{"input_ids": each["input_ids"]} for each in script["messages"]("a", 20, tokenizer)]
    study = {
        "data": {"a": texts, "b": texts},
        "model": AutoModelForCausalLM.from_pretrained(name),
        "collate": DataCollatorForLanguageModeling(tokenizer, mlm=False),
    }
    result, tokens = run(study, tmp_path / "run"), torch.tensor([[3, 4, 5]])
    theirs = AutoModelForCausalLM.from_pretrained(result.folder / "model")
    ours = fedsim.load_model(result.folder, factory=study["model"]).module
    for loaded in (theirs, ours):
        assert torch.allclose(loaded(tokens).logits, result.model.module(tokens).logits, atol=1e-6)
    assert not torch.allclose(study["model"](tokens).logits, ours(tokens).logits, atol=1e-4)


def test_weights_trained_beside_an_adapter_are_saved_too(tmp_path):
    script = example("next_token", "transformers", "peft")
    from peft import LoraConfig, get_peft_model

    study = script["study"](str(tiny_gpt(tmp_path)), count=10)
    lora = LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=["c_attn"], fan_in_fan_out=True)
    model = get_peft_model(study["model"](), lora)
    model.base_model.model.transformer.ln_f.requires_grad_(True)

    def on_logits(logits, labels):
        return torch.nn.functional.cross_entropy(logits[0, :-1], labels[0, 1:])

    result = run(study | {"model": model, "loss": on_logits}, tmp_path / "run")
    assert len(load_file(result.folder / "model" / "weights.safetensors")) == 2
    loaded = fedsim.load_model(result.folder, factory=model).module
    assert np.array_equal(sgd.get_weights(loaded), sgd.get_weights(result.model.module))


def test_an_untrained_batch_norm_that_holds_its_activation_keeps_it():
    class WithActivation(torch.nn.BatchNorm2d):
        def __init__(self):
            super().__init__(8)
            self.act = torch.nn.ReLU()

    settings = ModelSettings(factory=lambda: torch.nn.Sequential(WithActivation()))
    module = build_model(settings, input_shape=None, outputs=0, seed=0, private=True)
    assert isinstance(module[0], torch.nn.GroupNorm)
    assert module(torch.randn(1, 8, 4, 4)).min() == 0


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("real", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_timm_model_trains_as_it_comes(real, frozen, tmp_path):
    try:
        timm = pytest.importorskip("timm")
    except RuntimeError as error:  # as PyPI's torchvision raises beside a CPU build of torch
        pytest.skip(f"timm needs the torchvision that was built for this torch: {error}")
    name, weights = "test_efficientnet", None
    if real:
        name, weights = "resnet18", cached("timm/resnet18.a1_in1k") / "model.safetensors"

    def network():
        model = timm.create_model(name, checkpoint_path=weights)
        model.requires_grad_(not frozen).reset_classifier(2)
        return model

    items = [(torch.rand(3, 32, 32), number % 2) for number in range(10)]
    study = {"data": {"a": items, "b": items}, "model": network}
    result = run(study, tmp_path)
    loaded, picture = fedsim.load_model(result.folder, factory=network), items[0][0][None]
    trained = result.model.module(picture)
    assert torch.equal(loaded.module(picture), trained)
    saved, theirs = load_file(result.folder / "model" / "weights.safetensors"), network().eval()
    assert not theirs.load_state_dict(saved, strict=False).unexpected_keys
    if real:  # whose frozen weights and statistics are the same each time
        assert torch.allclose(theirs(picture), trained, atol=1e-4)
    assert_one_unit_moves_the_sum_by_the_clip_norm(study, items)


def test_a_plain_dataset_imports_none_of_these_libraries(tmp_path):
    code = (
        "import fedsim, json, sys, torch\n"
        "items = [([1.0, n / 9], n % 2) for n in range(9)]\n"
        "fedsim.run(data={'a': items}, model=torch.nn.Linear(2, 2), engine='local',"
        " overrides={'rounds': 1, 'training.local_steps': 1, 'report.pages': False})\n"
        "print(json.dumps([*sys.modules]))"
    )
    ran = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, check=True
    )
    assert not {"transformers", "peft", "timm", "datasets"} & {*json.loads(ran.stdout)}
