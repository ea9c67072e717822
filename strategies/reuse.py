"""Lets one strategy object serve several runs, each from the state in which it was given.

A run works on the user's own object, so that they can read its state afterwards.
"""

import copy
from dataclasses import dataclass
from typing import Any

from flwr.serverapp.strategy import Strategy

ATTRIBUTE = "_fedsim_use"
_ABSENT = object()


@dataclass
class _Use:
    before: dict[str, Any]  # copies
    after: dict[str, Any] | None = None  # the values themselves


def begin_run(strategy: Strategy) -> None:
    """Undoes what an earlier run did to the strategy. What the user has set since then stays."""
    state = vars(strategy)
    last: _Use | None = state.pop(ATTRIBUTE, None)
    if last is not None and last.after is not None:
        for name, left in last.after.items():
            found = state.get(name, _ABSENT)
            if found is left or (type(found) is type(left) in (int, float) and found == left):
                del state[name]
                state |= {name: last.before[name]} if name in last.before else {}
    copies: dict[int, Any] = {id(strategy): strategy}
    state[ATTRIBUTE] = _Use({name: _copied(value, copies) for name, value in state.items()})


def end_run(strategy: Strategy) -> None:
    if isinstance(optimiser := vars(strategy).get("optimiser"), Strategy):
        end_run(optimiser)
    if use := vars(strategy).get(ATTRIBUTE):
        use.after = {name: value for name, value in vars(strategy).items() if name != ATTRIBUTE}


def _copied(value: Any, copies: dict[int, Any]) -> Any:
    try:
        return copy.deepcopy(value, copies)
    except Exception:  # such as a lock or an open file, which runs then share
        return value
