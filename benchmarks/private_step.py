"""One training step of several networks: plain torch, each mode of stock Opacus, and fedsim.

    python benchmarks/private_step.py [NAME]... [--device cpu]

Times are CPU seconds on one thread, or wall seconds on a GPU. The contenders take turns on the same
batch, and each one's best time counts. fedsim's includes gathering the batch and cryptographic
noise. DistilBERT has random weights, and needs transformers and peft. Names that start with
"other-" are run only when asked for.
"""

import argparse
import copy
import time
import warnings
from importlib.util import find_spec
from itertools import pairwise

import torch
from opacus import PrivacyEngine
from opacus.validators import ModuleValidator
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from fedsim.dp import SecretStream, sgd
from fedsim.dp.sgd.modules.example_runner import usual_loss
from fedsim.models.builtin import cnn

LEAST_TURNS, LEAST_SECONDS, OUR_STEPS = 3, 5, 2
OPACUS_MODES = ("hooks", "functorch", "ew", "ghost")


class Skip(nn.Module):
    def __init__(self, *layers, around=None):
        super().__init__()
        self.layers, self.around = nn.Sequential(*layers), around or nn.Identity()

    def forward(self, inputs):
        return self.layers(inputs) + self.around(inputs)


def resnet(*widths, groups=8):
    layers = [nn.Conv2d(3, widths[0], 3, padding=1)]
    for before, width in pairwise(widths):
        stride = 1 + (width != before)
        first = nn.Conv2d(before, width, 3, stride, padding=1, bias=False)
        second = nn.Conv2d(width, width, 3, padding=1, bias=False)
        around = nn.Conv2d(before, width, 1, stride, bias=False) if stride > 1 else None
        body = first, nn.GroupNorm(groups, width), nn.ReLU(), second, nn.GroupNorm(groups, width)
        layers += [Skip(*body, around=around), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], 10))


class Heads(nn.Module):
    def forward(self, packed):
        parts = (each.unflatten(2, (4, -1)).transpose(1, 2) for each in packed.chunk(3, dim=2))
        return functional.scaled_dot_product_attention(*parts).transpose(1, 2).flatten(2)


class Mean(nn.Module):
    def forward(self, sequences):
        return sequences.mean(1)


class LastOutput(nn.Module):
    def forward(self, outputs_and_state):
        return outputs_and_state[0][:, -1]


def transformer(width, depth):
    layers = [nn.Embedding(8000, width)]
    for _ in range(depth):
        attend = nn.Linear(width, 3 * width), Heads(), nn.Linear(width, width)
        mix = nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        layers += [Skip(nn.LayerNorm(width), *attend), Skip(nn.LayerNorm(width), *mix)]
    return nn.Sequential(*layers, Mean(), nn.Linear(width, 10))


def lstm():
    return nn.Sequential(nn.LSTM(32, 128, batch_first=True), LastOutput(), nn.Linear(128, 10))


def stock_encoder():
    block = nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
    body = nn.Embedding(3000, 128), nn.TransformerEncoder(block, 2, enable_nested_tensor=False)
    return nn.Sequential(*body, Mean(), nn.Linear(128, 10))


def signals():
    layers = []
    for before, width in pairwise([12, 32, 64, 128]):
        layers += [nn.Conv1d(before, width, 7, 2, 3), nn.GroupNorm(4, width), nn.GELU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(128, 10))


def separable():
    layers = [nn.Conv2d(3, 32, 3, 2, 1)]
    for before, width in pairwise([32, 64, 128, 256]):
        layers += [nn.Conv2d(before, before, 3, 1 + (width > 64), 1, groups=before)]
        layers += [nn.Conv2d(before, width, 1), nn.GroupNorm(8, width), nn.SiLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, 10))


def distilbert():
    from peft import LoraConfig, get_peft_model
    from transformers import DistilBertConfig, DistilBertForSequenceClassification

    lora = LoraConfig(task_type="SEQ_CLS", r=8, target_modules=["q_lin", "v_lin"])
    return get_peft_model(
        DistilBertForSequenceClassification(DistilBertConfig(num_labels=10)), lora
    )


def normal(*shape):
    return lambda: torch.randn(shape)


def tokens(*shape):
    return lambda: torch.randint(1, 3000, shape)


MODELS = {
    "cnn": (lambda: cnn((1, 28, 28), 10), normal(512, 1, 28, 28)),
    "resnet-narrow": (lambda: resnet(16, 16, 32, 64), normal(64, 3, 32, 32)),
    "resnet-wide": (lambda: resnet(64, 64, 128, 256, 512), normal(32, 3, 32, 32)),
    "transformer": (lambda: transformer(256, 3), tokens(64, 48)),
    "lstm": (lstm, normal(128, 48, 32)),
    "distilbert-lora": (distilbert, tokens(16, 32)),
    "other-resnet": (lambda: resnet(24, 48, 48, 96, 192, groups=4), normal(24, 3, 56, 56)),
    "other-separable": (separable, normal(48, 3, 64, 64)),
    "other-signals": (signals, normal(96, 12, 500)),
    "other-encoder": (stock_encoder, tokens(32, 128)),
    "other-distilbert": (distilbert, tokens(6, 128)),
}


def torch_step(model, inputs, labels, *, mode=None, layout=torch.preserve_format):
    """Plain, or in one of Opacus's modes."""
    model, loss = copy.deepcopy(model).train(), nn.CrossEntropyLoss()
    model = ModuleValidator.fix(model) if mode else model
    model, inputs = model.to(inputs.device, memory_format=layout), inputs.to(memory_format=layout)
    optimizer = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], 0.01)
    if mode:
        model, optimizer, *rest = PrivacyEngine().make_private(
            module=model,
            optimizer=optimizer,
            criterion=loss,
            data_loader=DataLoader(TensorDataset(inputs, labels), len(labels)),
            noise_multiplier=1.0,
            max_grad_norm=1.0,
            poisson_sampling=False,
            grad_sample_mode=mode,
        )
        loss = rest[0] if mode == "ghost" else loss

    def step():
        optimizer.zero_grad()
        outputs = model(inputs)
        loss(getattr(outputs, "logits", outputs), labels).backward()
        optimizer.step()
        next(model.parameters()).flatten()[0].item()  # waits for a GPU
        return 1

    return step


def fedsim_steps(model, inputs, labels, *, device, precision):
    shard, loss = sgd.Shard(inputs.numpy(), labels.numpy()), sgd.cross_entropy()
    if hasattr(model, "peft_config"):  # as a tokenizer's output is given
        items = [
            {"input_ids": row, "attention_mask": torch.ones_like(row), "labels": label}
            for row, label in zip(inputs, labels, strict=True)
        ]
        shard, loss = sgd.DatasetShard(items), usual_loss
    trainer = sgd.Trainer(model, loss, device=device, precision=precision)
    weights, plan = sgd.get_weights(model), sgd.StepPlan(1.0, OUR_STEPS, 1.0, clip_norm=1.0)

    def steps():
        trainer.train(weights, [sgd.Job(shard, plan, SecretStream(), 0.01)])
        return OUR_STEPS

    return steps


def best_times(name, device):
    build, make_inputs = MODELS[name]
    model, inputs = build(), make_inputs()
    labels = torch.randint(10, inputs.shape[:1])
    clock = time.process_time if device == "cpu" else time.perf_counter

    def timed(steps):
        start = clock()
        count = steps()
        return (clock() - start) / count

    batch = inputs.to(device), labels.to(device)
    layouts = {"": torch.preserve_format}
    layouts |= {", channels last": torch.channels_last} if inputs.ndim == 4 else {}
    contenders, trials = {}, {}
    for suffix, layout in layouts.items():
        contenders[f"plain{suffix}"] = torch_step(model, *batch, layout=layout)
        for mode in OPACUS_MODES:
            try:
                step = torch_step(model, *batch, mode=mode, layout=layout)
                step()
                trials[f"Opacus {mode}{suffix}"] = timed(step), mode, layout
            except Exception:  # not every mode takes every model
                continue
    # Each holds much memory, so only the two fastest go on.
    for label in sorted(trials, key=lambda label: trials[label][0])[:2]:
        contenders[label] = torch_step(
            model, *batch, mode=trials[label][1], layout=trials[label][2]
        )
    for label, precision in (("fedsim", "float32"), ("fedsim, bfloat16", "bfloat16")):
        contenders[label] = fedsim_steps(model, inputs, labels, device=device, precision=precision)
    best = {label: trial[0] for label, trial in trials.items()}
    turns, began = 0, clock()
    while (turns := turns + 1) <= LEAST_TURNS or clock() - began < LEAST_SECONDS:
        for label, steps in contenders.items():
            best[label] = min(best.get(label, float("inf")), timed(steps))
    return best


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(MODELS))
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    for name in options.names or [each for each in MODELS if not each.startswith("other-")]:
        if "distilbert" in name and not (find_spec("transformers") and find_spec("peft")):
            continue
        best = best_times(name, options.device)
        print(f"\n{name:34}{'seconds':>9}{'times fedsim':>14}")
        for label, seconds in sorted(best.items(), key=lambda item: item[1]):
            print(f"  {label:32}{seconds:9.4f}{seconds / best['fedsim']:14.2f}", flush=True)


if __name__ == "__main__":
    main()
