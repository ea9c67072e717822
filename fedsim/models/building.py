"""Builds the model that a scenario describes."""

import inspect
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from fedsim.dp.sgd.devices import same_draws
from fedsim.dp.sgd.modules.preparation import (
    copy_module,
    give_shapes,
    refuse_unsafe_layers,
    without_batch_statistics,
)
from fedsim.errors import FedsimError, InputError, suggest
from fedsim.models import builtin
from fedsim.models.settings import ModelSettings
from fedsim.models.storage import load_boosted, load_statistics, load_weights
from fedsim.settings import load_object


def build_model(
    settings: ModelSettings,
    *,
    input_shape: tuple[int, ...] | None,
    outputs: int,
    seed: int,
    private: bool,
) -> nn.Module:
    """The same model for the same seed, with torch's global generator left as it was.

    Running statistics never leave a site, with or without privacy. So a BatchNorm keeps those that
    it came with, and becomes GroupNorm if it has none. Every other layer keeps its type and keys.
    A Dataset has no `input_shape`, and 0 `outputs` unless its classes are declared.
    """
    if settings.is_boosted:
        if settings.weights is None:
            raise InputError("A boosted model has no weights to train by gradients.")
        boosted = load_boosted(settings.weights)
        if (tuple(boosted.bins.shape), len(boosted.intercept)) != (input_shape, outputs):
            raise InputError(f"The weights in {settings.weights} do not fit the model's columns.")
        return boosted
    with same_draws(torch.device("cpu")):
        torch.default_generator.manual_seed(seed % 2**63)
        if settings.factory is not None or input_shape is None:
            module = _from_factory(settings.factory, input_shape, outputs)
        elif settings.kind == "cnn":
            module = builtin.cnn(input_shape, outputs)
        elif settings.kind == "mlp":
            module = builtin.mlp(
                input_shape, outputs, hidden=settings.hidden, activation=settings.activation
            )
        else:
            module = builtin.linear(input_shape, outputs)
    _freeze(module, settings.frozen)
    if settings.weights is not None:
        load_statistics(module, settings.weights)
    module = without_batch_statistics(module)
    if settings.weights is not None:
        load_weights(module, settings.weights)
    if private:
        refuse_unsafe_layers(module)
    return module


def _from_factory(reference: Any, input_shape: tuple[int, ...] | None, outputs: int) -> nn.Module:
    factory, offered = load_object(reference), dict[str, object]()
    if input_shape is not None:
        offered = {"input_shape": input_shape, "inputs": math.prod(input_shape)}
    offered |= {"outputs": outputs} if outputs else {}
    try:
        if isinstance(factory, nn.Module):
            module = factory
        else:
            named = inspect.signature(factory).parameters
            module = factory(**{name: value for name, value in offered.items() if name in named})
        if not isinstance(module, nn.Module):
            raise InputError(
                f"model.factory must return an nn.Module, not {type(module).__name__}."
            )
        module = copy_module(module)  # a factory may hand out the same module every time
        give_shapes(module, input_shape)
        return module.float().cpu().train()
    except FedsimError:
        raise
    except Exception as error:
        given = f"whichever of these keywords it names: {', '.join(offered)}"
        if input_shape is None:
            given = "no arguments for a Dataset, but for `outputs` if data.classes are declared"
        raise InputError(
            f"model.factory failed with {type(error).__name__}: {error}. It is called with {given}."
        ) from error


def parameters_of(module: nn.Module, layers: Sequence[str], *, setting: str) -> list[nn.Parameter]:
    """Those of the named layers. Raises InputError, naming the `setting`, if one has none."""
    parameters, found = dict(module.named_parameters(remove_duplicate=False)), []
    for prefix in layers:
        names = [name for name in parameters if f"{name}.".startswith(f"{prefix.rstrip('.')}.")]
        if not names:
            known = list(dict.fromkeys(name.rpartition(".")[0] or name for name in parameters))
            hint = suggest(prefix, known) or f" Its layers include: {', '.join(known[:12])}."
            raise InputError(f"{setting}: the model has no layer {prefix!r} with weights.{hint}")
        found += [parameters[name] for name in names]
    return found


def _freeze(module: nn.Module, layers: tuple[str, ...]) -> None:
    for parameter in parameters_of(module, layers, setting="model.frozen"):
        parameter.requires_grad_(False)
    if not any(parameter.requires_grad for parameter in module.parameters()):
        raise InputError("The model has no trainable weights. Take a layer out of model.frozen.")
