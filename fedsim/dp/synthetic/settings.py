"""The methods and their settings."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from fedsim.errors import InputError, suggest
from fedsim.settings import Settings

DEFAULT_DELTA = 1e-9
"""Small enough for any table. A delta chosen from the row count would give that count away."""


class _Method(Settings):
    """The settings of a method, to pass to `fit` as `method`.

    Attributes:
        name: Its key in `METHODS`.
    """

    histogram_share: ClassVar[float] = 1.0

    @property
    def columns(self) -> list[str]:
        """The columns that the settings name."""
        return []


class Independent(_Method):
    """Each column's histogram, and nothing about how columns go together.

    Example:
        >>> from fedsim.dp.synthetic import Independent
        >>> Independent().name
        'independent'
    """

    name: Literal["independent"] = "independent"


class Copula(_Method):
    """Each column's histogram, joined by a Gaussian copula. Categories count as ordered.

    Example:
        >>> from fedsim.dp.synthetic import Copula
        >>> Copula().name
        'copula'
    """

    name: Literal["copula"] = "copula"
    histogram_share: ClassVar[float] = 0.4


class MST(_Method):
    """The two-way marginals of one spanning tree. It is quicker than AIM (McKenna et al. 2021).

    Example:
        >>> from fedsim.dp.synthetic import MST
        >>> MST().name
        'mst'
    """

    name: Literal["mst"] = "mst"
    histogram_share: ClassVar[float] = 0.25


class AIM(_Method):
    """Marginals chosen one after another, each where the model is then most wrong.

    Example:
        >>> from fedsim.dp.synthetic import AIM
        >>> AIM(workload=[("age", "ward")], target="died").columns
        ['age', 'ward', 'died']
    """

    name: Literal["aim"] = "aim"
    target: str | None = Field(
        default=None, description="A column whose marginals count double, for later prediction."
    )
    workload: tuple[Annotated[tuple[str, ...], Field(min_length=1, max_length=6)], ...] = Field(
        default=(), description="The only marginals that matter. By default, all pairs and triples."
    )
    max_cells: int = Field(
        default=150_000, ge=1000, le=10**7, description="About the most cells in the model."
    )
    histogram_share: ClassVar[float] = 0.15

    @property
    def columns(self) -> list[str]:
        named = [name for marginal in self.workload for name in marginal]
        return named if self.target is None else [*named, self.target]


Width = Annotated[int, Field(ge=1, le=4096)]


class Neural(_Method):
    """Training by DP-SGD. Without privacy a step takes 500 rows, whatever the rate."""

    hidden: tuple[Width, ...] = Field(default=(64,), description="The hidden layers' widths.")
    latent: Width = Field(default=8, description="The number of latent dimensions.")
    steps: int | None = Field(
        default=None, ge=1, le=10**6, description="By default 600 if private, else 1,500."
    )
    sampling_rate: float = Field(
        default=1 / 32, gt=0, le=1, description="Each row's chance of being in a private step."
    )
    learning_rate: float | None = Field(
        default=None, gt=0, le=1, description="Adam's. By default it is higher if private."
    )
    clip_norm: float = Field(
        default=1.0, ge=1e-6, le=1e6, description="The most that one row's gradient counts."
    )
    columns_share: float = Field(
        default=0.2, gt=0, le=0.9, description="The share of the budget that learns the columns."
    )

    rates: ClassVar[tuple[float, float]]  # plain, then private

    @property
    def private_steps(self) -> int:
        """How many steps a private fit takes."""
        return self.steps or 600


class TVAE(Neural):
    """A variational autoencoder. It is trained by DP-SGD (Xu et al. 2019).

    Example:
        >>> from fedsim.dp.synthetic import TVAE
        >>> TVAE(hidden=[32, 32], steps=1000).hidden
        (32, 32)
    """

    name: Literal["tvae"] = "tvae"
    rates: ClassVar[tuple[float, float]] = (0.01, 0.02)


class CTGAN(Neural):
    """A conditional generative adversarial network. It runs on one table only (Xu et al. 2019).

    Example:
        >>> from fedsim.dp.synthetic import CTGAN
        >>> CTGAN(steps=1000).private_steps
        1000
    """

    name: Literal["ctgan"] = "ctgan"
    rates: ClassVar[tuple[float, float]] = (0.002, 0.005)


Method = Independent | Copula | MST | AIM | TVAE | CTGAN

METHODS: dict[str, type[Method]] = {
    "independent": Independent,
    "copula": Copula,
    "mst": MST,
    "aim": AIM,
    "tvae": TVAE,
    "ctgan": CTGAN,
}


def method_of(method: str | Method) -> Method:
    if isinstance(method, Method):
        return method
    if method not in METHODS:
        raise InputError(
            f"The method is one of {', '.join(METHODS)}, not {method!r}."
            + suggest(str(method), METHODS)
        )
    return METHODS[method]()
