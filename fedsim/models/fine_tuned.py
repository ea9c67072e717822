"""Only a model's trained weights on disk, in the form that its own library loads.

No library is imported here unless the model is already one of its objects.
"""

import hashlib
import sys
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from fedsim.dp.sgd.weights import trainable
from fedsim.errors import InputError
from fedsim.models.storage import load_weights, read_tensors

WEIGHTS, ADAPTER = "weights.safetensors", "adapter_model.safetensors"


def has_a_base(module: nn.Module) -> bool:
    """Whether it is saved in part, or by its library, and not as one whole `state_dict`."""
    return bool(_library(module)) or not all(each.requires_grad for each in module.parameters())


def frozen_digest(module: nn.Module) -> str:
    """Of the weights that are not saved, which the model's factory must give again."""
    digest = hashlib.sha256()
    for each in module.parameters():
        if not each.requires_grad:
            digest.update(each.detach().cpu().contiguous().numpy().data)
    return digest.hexdigest()


def save_trained(module: nn.Module, folder: Path) -> None:
    """An adapter as peft saves it, and a wholly trained model of transformers' as that does.

    Any other trained weights go in one file, under the module's own keys.
    """
    left, library = _unsaved(module), _library(module)
    if library:
        # Otherwise peft asks the hub whether the base model's vocabulary has changed.
        options = {"save_embedding_layers": False} if library == "peft" else {}
        saver: Any = module
        saver.save_pretrained(folder, **options)
        (folder / "README.md").unlink(missing_ok=True)  # a blank form
    if left:
        copies = {
            n: v.detach().cpu().clone(memory_format=torch.contiguous_format)
            for n, v in left.items()
        }
        save_file(copies, folder / WEIGHTS, metadata={"format": "pt"})
    for each in folder.glob("*.safetensors"):  # which that library leaves to their owner alone
        each.chmod(folder.stat().st_mode & 0o666)


def load_trained(module: nn.Module, folder: Path) -> None:
    """Puts what `save_trained` wrote into the module that the same factory builds."""
    library, left = _library(module), _unsaved(module)
    try:
        if library == "peft":
            sys.modules["peft"].set_peft_model_state_dict(module, read_tensors(folder / ADAPTER))
        elif library:
            saved = type(module).from_pretrained(folder, local_files_only=True)  # type: ignore[attr-defined]
            module.load_state_dict(saved.state_dict())
    except (OSError, RuntimeError, KeyError, ValueError) as error:
        raise InputError(f"The weights in {folder} do not fit the model: {error}") from None
    if left:
        load_weights(module, folder / WEIGHTS, only=left)


def _library(module: nn.Module) -> str:
    def is_a(library: str, kind: str) -> bool:
        bases = type(module).__mro__
        return any((b.__module__.partition(".")[0], b.__name__) == (library, kind) for b in bases)

    if is_a("peft", "PeftModel"):
        return "peft"
    is_whole = all(each.requires_grad for each in module.parameters())
    return "transformers" if is_whole and is_a("transformers", "PreTrainedModel") else ""


def _unsaved(module: nn.Module) -> dict[str, Tensor]:
    """What the library leaves to us."""
    library, learnt = _library(module), set(trainable(module).values())
    if library == "transformers":
        return {}
    state = module.state_dict(keep_vars=True)
    saved = set()
    if library:
        adapter = sys.modules["peft"].get_peft_model_state_dict(module, save_embedding_layers=False)
        saved = {each.data_ptr() for each in adapter.values()}
    return {n: each for n, each in state.items() if each in learnt and each.data_ptr() not in saved}
