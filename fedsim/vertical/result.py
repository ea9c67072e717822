"""The record of a vertical run, and its page."""

import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, ValidationError

from fedsim.durable import write_atomically
from fedsim.errors import InputError
from fedsim.federation.folder import LEDGER
from fedsim.report.page import Block, Facts, Figures, Heading, Notice, Table, write_page
from fedsim.reprs import shown, summary
from fedsim.settings import Model, Settings
from fedsim.vertical.intersection import Join
from fedsim.vertical.mechanisms import PartyTerms

RESULT, REPORT, PARTS = "result.json", "report.html", "parts"
SCORE_NAMES = {"auc": "AUC", "accuracy": "Accuracy", "r2": "R²", "rmse": "RMSE", "loss": "Loss"}

JOIN_NOTICES = {
    "private": Notice(
        "The join shows who is shared, and nobody else.",
        "By private set intersection, each party learns which of its own people the label holder "
        "has. The label holder learns whom a party holds among the people that it asks scores "
        "for. Each learns how many rows the other has. Epsilon covers none of this, and a party "
        "that adds a key to its table learns about that person too.",
    ),
    "plain": Notice(
        "The join is not private.",
        "Every other party learns the label holder's whole list of people, and the label holder "
        "learns whom each party holds. Keys travel as hashes, which hide nothing from anyone who "
        "can guess a key.",
        "warning",
    ),
}


def load_stored(model: type[Model], path: Path) -> Model:
    try:
        return model.model_validate_json(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Name a vertical run.") from None
    except ValidationError:
        raise InputError(f"{path} is not of a vertical run that this version can read.") from None


class PartyRecord(Settings):
    """`people` counts the label holder's people whom this party holds.

    The events are those of training, sized for replacement. No person is in both lists.
    """

    name: str
    columns: tuple[str, ...]
    people: int
    fit_events: list[dict[str, Any]]
    level_events: list[dict[str, Any]]


class VerticalResult(Settings):
    """`metrics` and `alone` are exact held-out scores, with and without the other parties."""

    format: Literal[1] = 1
    folder: Path = Field(default=Path(), exclude=True)
    key: str
    target: str
    label_holder: str
    terms: PartyTerms
    reproducible_seed: int | None
    join: Join = "plain"  # as in runs that do not say
    deployed: bool = False
    parties: tuple[PartyRecord, ...]
    test_people: int
    metrics: dict[str, float]
    alone: dict[str, float]
    notes: tuple[str, ...] = Field(default=(), exclude=True)  # exact in every party's data

    def __repr__(self) -> str:
        whole, each = self.epsilon_at_all_parties, self.terms.epsilon
        cost = f"epsilon {whole:g} per person, {each:g} at each of {len(self.parties)} parties"
        return summary(
            f"VerticalResult: {shown(self.target)} at {shown(self.label_holder)}",
            f"{cost}, with a {self.join} join" if self.private else "NOT PRIVATE",
            f"held out (exact, for the label holder only): {shown(self.metrics)}",
            f"alone: {shown(self.alone)}",
            f"folder: {self.folder}",
        )

    @classmethod
    def load(cls, folder: Path) -> Self:
        result = load_stored(cls, folder / RESULT).model_copy(update={"folder": folder})
        if not (folder / LEDGER).is_file():
            raise InputError(
                f"{folder / LEDGER} is missing, and no party scores without its ledger."
            )
        return result

    @property
    def names(self) -> list[str]:
        return [party.name for party in self.parties]

    @property
    def home(self) -> int:
        """The label holder's place among the parties."""
        return self.names.index(self.label_holder)

    @property
    def private(self) -> bool:
        return self.terms.private and self.reproducible_seed is None

    @property
    def epsilon_at_all_parties(self) -> float:
        """What training costs a person whose values are replaced at every party at once."""
        return len(self.parties) * self.terms.epsilon

    @property
    def report(self) -> Path:
        return self.folder / REPORT

    def part_path(self, site: int) -> Path:
        name = re.sub(r"\W+", "-", self.parties[site].name)[:40]
        return self.folder / PARTS / f"{site + 1}-{name}.json"

    def save(self, parts: Mapping[int, Settings]) -> None:
        """`result.json` comes after the parts, so it marks a run as finished."""
        for site, part in parts.items():
            self.part_path(site).parent.mkdir(exist_ok=True)
            write_atomically(self.part_path(site), part.model_dump_json().encode())
        _write_page(self)
        write_atomically(self.folder / RESULT, self.model_dump_json(indent=1).encode())

    def guarantee(self) -> dict[str, str]:
        if not self.private:
            why = "its noise follows from the seed" if self.terms.private else "it adds no noise"
            return {"Not private": f"This run protects nobody: {why}."}
        terms, count = self.terms, len(self.parties)
        return {
            "The whole person": f"Training is private with epsilon "
            f"{self.epsilon_at_all_parties:g} at delta {count * terms.delta:g}, for replacing one "
            "person's values at every party.",
            "At one party": f"Epsilon {terms.epsilon:g} at delta {terms.delta:g}, for replacing "
            "them there alone, against all the other parties together. A column or a fact that "
            "several parties hold is exposed by each, and their epsilons add.",
            "Predictions": f"Each new score costs its person epsilon {terms.epsilon:g} at the "
            f"party that gives it. A party refuses past {terms.cap:g} a person, training included, "
            f"so the most at all parties is {terms.epsilon + (count - 1) * terms.cap:g}.",
            "Public": "What was declared, each file's format and header, and what the join shows.",
            "Not covered": "The label holder's part of the model, its predictions and the "
            f"held-out scores are exact in its own data, and must stay at {self.label_holder}.",
        }


def _write_page(result: VerticalResult) -> Path:
    holder = result.label_holder
    keys = "blinded keys" if result.join == "private" else "list of people"
    lent = "Its blinded keys" if result.join == "private" else "Whom it holds"
    holders = Counter(column for party in result.parties for column in party.columns)
    headline = {
        SCORE_NAMES[name]: (score, f"{result.alone[name]:.3f} for {holder} alone")
        for name, score in result.metrics.items()
        if name in result.alone
    }
    rows = [
        (
            party.name,
            party.people,
            len(party.columns),
            sum(holders[column] > 1 for column in party.columns),
            f"Its {keys}, and one label signal of {result.terms.signal_levels} levels a person"
            if party.name == holder
            else f"{lent}, and one score of {result.terms.score_levels} levels a shared person",
        )
        for party in result.parties
    ]
    blocks: list[Block] = [
        Figures({**headline, "Held-out people": result.test_people}),
        JOIN_NOTICES[result.join],
        Heading("The guarantee"),
        Facts(result.guarantee()),
        Heading("The parties"),
        Table(("Party", "People joined", "Columns", "Also named elsewhere", "What left it"), rows),
    ]
    return write_page(
        result.report,
        kind="Vertical federation" if result.private else "Vertical federation, not private",
        title=f"Predicting {result.target} at {holder}",
        lead=f"{len(rows)} parties hold different columns of the same people, joined on "
        f"{result.key}. Each kept its columns.",
        blocks=blocks,
    )
