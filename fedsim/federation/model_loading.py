"""Opens a saved model: a run's, a site's with its own layers, or a personalised one."""

from collections.abc import Callable
from contextlib import suppress
from os import PathLike
from pathlib import Path

from pydantic import ValidationError
from torch import nn

from fedsim.data.encoding import Encoder
from fedsim.errors import InputError
from fedsim.federation.model import SHARED_FOLDER, Model, ModelCard
from fedsim.federation.statement import Record
from fedsim.models import ModelSettings, build_model, fine_tuned


def load_model(
    folder: str | PathLike[str],
    *,
    factory: str | Callable[..., nn.Module] | None = None,
    site: str | PathLike[str] | None = None,
) -> Model:
    """Opens a trained model.

    Args:
        folder: A run's folder, its `model/`, or a personalised model's folder.
        factory: For a model of your own design, the function that built it, or its name as
            `package.module:function`. A file never chooses code to run.
        site: Where layers stayed at the sites, whose to put in: a site's name, with a simulation's
            run as `folder`; or the `Path` of a deployed site's own ledger of that run.

    Returns:
        The model, ready to predict.

    Example:
        >>> import fedsim
        >>> made_up = {"data": {"generate": {"rows": 500, "features": 3}}}
        >>> result = fedsim.run(made_up, engine="local")
        >>> fedsim.load_model(result.folder).classes
        (0, 1)
    """
    path = Path(folder) / "model" if (Path(folder) / "model").is_dir() else Path(folder)
    if (path / SHARED_FOLDER / "model.json").is_file() and not (path / "encoder.json").exists():
        from fedsim.federation.personalised import load_personalised

        return load_personalised(path, load_model(path / SHARED_FOLDER, factory=factory))
    _refuse_untrained(path.parent if path.name == "model" else path)
    try:
        card = ModelCard.model_validate_json((path / "model.json").read_bytes())
        encoder = Encoder.model_validate_json((path / "encoder.json").read_bytes())
        stored = {
            "factory": factory,
            "weights": None if card.base else path / "weights.safetensors",
        }
        settings = ModelSettings.model_validate({**card.model, **stored})
    except OSError as error:
        raise InputError(f"{folder} is not a finished run: cannot read {error.filename}.") from None
    except ValidationError:
        raise InputError(f"The model in {path} is damaged, or from a newer fedsim.") from None
    if "factory" in card.model and factory is None:
        raise InputError(
            f"This model was built by {card.model['factory']!r:.200}. If you trust that code, pass "
            "it as the factory (--factory)."
        )
    shape, (seed, frozen) = encoder.input_shape, card.base or (0, "")
    of_dataset = encoder.layout.is_dataset
    module = build_model(
        settings,
        input_shape=None if of_dataset else shape,
        outputs=encoder.outputs,
        seed=seed,
        private=False,
    )
    if card.base:
        if fine_tuned.frozen_digest(module) != frozen:
            raise InputError(
                f"{path} holds only trained weights, and the factory's frozen ones are not those "
                "that they were trained beside. Give the factory that the run had."
            )
        fine_tuned.load_trained(module, path)
    if site is not None:
        from fedsim.federation.site_layers import put_in_site_layers

        put_in_site_layers(module, card.local_layers or (), run=path.parent, site=site)
        card = card.model_copy(update={"local_layers": None})
    return Model(module.eval() if of_dataset else module, encoder, card)


class _Outcome(Record):
    completed_rounds: int


def _refuse_untrained(run: Path) -> None:
    """A run's result says whether it trained. A `model/` that was shared has none beside it."""
    with suppress(OSError, ValidationError):
        if not _Outcome.model_validate_json((run / "result.json").read_bytes()).completed_rounds:
            raise InputError(f"No round of {run} completed, so it has no trained model. Run again.")
