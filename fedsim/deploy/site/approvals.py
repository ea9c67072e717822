"""Runs that wait for the site's operator. One approval admits one run of that plan, at that price.

A plan's state is its last entry in the log, so an auditor sees every decision.
"""

import getpass
import hashlib
import json
import os
from typing import TYPE_CHECKING

from fedsim.deploy.site.log import LogEntry, SiteLog
from fedsim.errors import InputError, ProtocolError

if TYPE_CHECKING:
    from fedsim.deploy.site.offer import Offer

CODE_LENGTH = 12
MOST_WAITING = 100


def digest_of_plan(offer: "Offer", fingerprint: str) -> str:
    """Without the run's id or the sites' counts, so that a coordinator can come back later."""
    price = f"{offer.price.epsilon:.2f} {offer.price.delta:.2g}"
    facts = json.dumps([fingerprint, offer.substance, price], sort_keys=True)
    return hashlib.sha256(facts.encode()).hexdigest()


class Approvals:
    def __init__(self, log: SiteLog) -> None:
        self._log = log

    def admits(self, plan: str, *, run: str, words: str, beginning: bool) -> bool:
        """Whether the run may go on, or now waits. Raises ProtocolError if it was rejected."""
        own = [entry for entry in self._log.decisions() if entry.plan == plan]
        if any(entry.happening == "began" and entry.run == run for entry in own):
            return True
        if (last := own[-1] if own else None) is None or last.happening == "began":
            if len(self.waiting()) >= MOST_WAITING:
                raise ProtocolError(f"{MOST_WAITING} runs already wait for the site's operator.")
            self._log.add([LogEntry.now("proposed", words, run=run, plan=plan)])
            return False
        if last.happening == "rejected":
            reason = last.what.partition("\n")[2]
            raise ProtocolError(f"The site's operator has rejected this run. {reason}".strip())
        if last.happening == "approved" and beginning:
            self._log.add([LogEntry.now("began", "the approved run", run=run, plan=plan)])
        return last.happening == "approved"

    def waiting(self) -> list[LogEntry]:
        return [entry for entry in self._states().values() if entry.happening == "proposed"]

    def find(self, code: str | None) -> LogEntry:
        """The proposal with this code, or with none the only one that waits."""
        if code is None:
            found = self.waiting()
        else:
            proposed = (each for each in self._log.decisions() if each.happening == "proposed")
            latest = {entry.plan: entry for entry in proposed}
            found = [each for plan, each in latest.items() if plan.startswith(code.lower())]
        if len(found) == 1 and (code is None or len(code) >= CODE_LENGTH):
            return found[0]
        codes = ", ".join(entry.plan[:CODE_LENGTH] for entry in self.waiting())
        raise InputError(
            f"Give the code of one of the runs that wait: {codes}. `fedsim site status` shows them."
            if codes
            else "No run waits for approval."
        )

    def decide(self, proposal: LogEntry, *, approve: bool, reason: str = "") -> None:
        """A decision can be changed until its run begins. The coordinator is told the `reason`."""
        if (last := self._states()[proposal.plan]).happening == "began":
            raise InputError(
                f"That run began at {last.time}. To end it, stop `fedsim site serve`. Another "
                "run of its plan will wait anew."
            )
        what = f"by {_operator()}\n{reason}".strip()
        decision = LogEntry.now("approved" if approve else "rejected", what, plan=proposal.plan)
        self._log.add([decision])

    def _states(self) -> dict[str, LogEntry]:
        return {entry.plan: entry for entry in self._log.decisions()}


def _operator() -> str:
    try:
        return os.environ.get("SUDO_USER") or getpass.getuser()
    except (KeyError, OSError):
        return f"user {os.getuid()}"
