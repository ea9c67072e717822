"""The model and loss that a plan trains, built alike by the coordinator and by every site."""

from contextlib import suppress

import numpy as np
from torch import nn

from fedsim.boosting.ensemble import MOST_TREES
from fedsim.data.encoding import Encoder
from fedsim.dp.queries import Arrays
from fedsim.dp.sgd import Loss, cross_entropy, squared_error
from fedsim.dp.sgd.losses import rescaled
from fedsim.dp.sgd.modules.example_runner import usual_loss
from fedsim.dp.sgd.survival_loss import SurvivalLoss
from fedsim.errors import InputError, ProtocolError
from fedsim.models import BoostedModel, build_model
from fedsim.plan.model_queries import STATE
from fedsim.plan.plan import Plan
from fedsim.settings import load_object


def module_of(plan: Plan, encoder: Encoder) -> nn.Module:
    scenario = plan.scenario
    return build_model(
        scenario.model,
        input_shape=None if encoder.layout.is_dataset else encoder.input_shape,
        outputs=encoder.outputs,
        seed=scenario.seed,
        private=scenario.privacy.clip_norm is not None,
    )


def sent_boosted_model(encoder: Encoder, public: Arrays) -> BoostedModel:
    """Raises ProtocolError unless the request holds a boosted model of the encoder's bins."""
    state = {n.removeprefix(STATE): each for n, each in public.items() if n.startswith(STATE)}
    with suppress(InputError):
        model = BoostedModel.from_arrays(state)
        fits = model.bins.tolist() == [each.size for each in encoder.binned] and not encoder.array
        if fits and len(model.intercept) == encoder.outputs and model.trees <= MOST_TREES:
            return model
    raise ProtocolError("The request's weights do not fit the model.")


def calibrated_loss(plan: Plan, scale: float) -> Loss:
    """The plan's loss times `scale`. With classes, no row's clipping depends on its label."""
    return rescaled(loss_of(plan), scale=scale, label_free_norm=plan.scenario.privacy.clip_norm)


def loss_of(plan: Plan) -> Loss:
    training, classes = plan.scenario.training, plan.metadata.layout.classes
    if training.loss is not None:
        loss: Loss = load_object(training.loss)
        return loss
    if plan.metadata.layout.is_dataset:
        return usual_loss
    if not classes:
        return SurvivalLoss() if plan.metadata.layout.event else squared_error
    if not training.class_weights:
        return cross_entropy()
    weights = np.array([training.class_weights.get(name, 1.0) for name in classes])
    # Clipping would undo a weight above 1, so the other classes are weighted down instead.
    return cross_entropy(weights / weights.max() if plan.sites[0].steps.clip_norm else weights)


def check_learner(plan: Plan, encoder: Encoder) -> None:
    """Tries the user's own model and loss on made-up rows, before any work starts."""
    from fedsim.dp.sgd.devices import find_device
    from fedsim.models import check_model

    scenario, array = plan.scenario, encoder.layout.array
    if scenario.engine.name == "local" or scenario.engine.address is None:
        find_device(scenario.engine.device)  # a cluster's GPUs need not be on this machine
    if encoder.layout.is_dataset:  # which has no made-up rows
        return
    module = module_of(plan, encoder)
    features = np.zeros((0, *encoder.input_shape), array.dtype if array else "float32")
    if scenario.model.factory is not None or scenario.training.loss is not None:
        check_model(
            module,
            loss_of(plan),
            example_features=features,
            example_targets=encoder.targets(
                np.zeros(0, np.int64 if encoder.layout.classes else None)
            ),
            private=scenario.privacy.clip_norm is not None,
            outputs=encoder.outputs,
        )
    if scenario.training.gradients == "opacus":
        from fedsim.dp.sgd import Shard, Trainer

        like = Shard(features, np.zeros(0, np.int64 if encoder.layout.classes else np.float32))
        Trainer(module, loss_of(plan), gradients="opacus").check(like, private=plan.noised)
