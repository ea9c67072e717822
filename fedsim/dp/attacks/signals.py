"""What a membership attack reads from a model, for each row."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from fedsim.dp.floats import Floats
from fedsim.dp.sgd.central import default_loss, shard_of
from fedsim.dp.sgd.losses import Loss, fitted
from fedsim.errors import InputError

_VALUES_AT_ONCE = 1 << 18


def losses(
    model: nn.Module, features: ArrayLike, targets: ArrayLike, *, loss: Loss | None = None
) -> Floats:
    """Scores rows with a model in evaluation mode, for `loss_threshold_attack`.

    Args:
        model: The trained model.
        features: The rows, as an array, a tensor or a numeric table.
        targets: One for each row: whole numbers for classes, or floats.
        loss: A function from outputs and targets to one loss a row. By default cross-entropy for
            whole-number targets, and else squared error.

    Returns:
        Each row's loss.

    Example:
        >>> import numpy as np
        >>> from torch import nn
        >>> from fedsim.dp import attacks
        >>> attacks.losses(nn.Identity(), np.zeros((2, 2)), np.array([0, 1])).round(2).tolist()
        [0.69, 0.69]
    """
    shard = shard_of(model, features, targets, None)
    rows, answers = torch.tensor(shard.features), torch.tensor(shard.targets)
    step, device = max(16, _VALUES_AT_ONCE // rows[0].numel()), _device(model)
    modes = {layer: layer.training for layer in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            parts, scoring = [], loss or default_loss(shard)
            for part, own in zip(rows.split(step), answers.split(step), strict=True):
                batch = model(part.to(device)), own.to(device)
                parts.append(fitted(scoring, *batch)(*batch).cpu())
    except RuntimeError as error:
        raise InputError(
            f"The model cannot score rows of shape {rows.shape[1:]}: {error}"
        ) from None
    finally:
        for layer, mode in modes.items():
            layer.training = mode
    return torch.cat(parts).double().numpy()


def confidences(model: nn.Module, features: ArrayLike, targets: ArrayLike) -> Floats:
    """The log odds of each row's own class, or minus the logarithm of its squared error.

    Unlike a loss, these are close to normal over models trained alike (Carlini et al. 2022).

    Args:
        model: The trained model.
        features: The rows, as an array, a tensor or a numeric table.
        targets: One for each row: whole numbers for classes, or floats.

    Returns:
        One for each row. A higher one means that the model knows the row better.

    Example:
        >>> import numpy as np
        >>> from torch import nn
        >>> from fedsim.dp import attacks
        >>> attacks.confidences(nn.Identity(), np.eye(2), np.array([0, 0])).tolist()
        [1.0, -1.0]
    """
    if np.asarray(targets).dtype.kind == "f":
        return -np.log(losses(model, features, targets) + 1e-12)
    return losses(model, features, targets, loss=_log_odds)


def _log_odds(outputs: Tensor, targets: Tensor) -> Tensor:
    if outputs.ndim < 2 or not 0 <= targets.min() <= targets.max() < outputs.shape[1] > 1:
        raise InputError("Whole-number targets must be classes from 0, each with its own output.")
    own = targets.unsqueeze(1)
    odds = outputs.gather(1, own).squeeze(1) - outputs.scatter(1, own, -torch.inf).logsumexp(1)
    return odds.reshape(len(odds), -1).mean(1)


def _device(model: nn.Module) -> torch.device:
    return next(model.parameters(), torch.empty(0)).device
