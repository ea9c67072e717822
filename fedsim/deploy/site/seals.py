"""A run's latest answers, kept so that the same question gets the same bytes again.

An answer is sealed in one transaction with what pays for it, and with the masking's secrets as it
leaves them. So wherever the process is killed, either nothing has left, or the masking has moved
on for good: no stage is answered in two ways, and no mask covers two inputs.
"""

import hashlib

import msgpack

from fedsim.clients.journal import Journal
from fedsim.clients.masking import ROUNDS_AT_ONCE
from fedsim.deploy.envelopes import SiteAnswer, SiteQuestion
from fedsim.deploy.site.offer import Answered

_SECRETS = "secrets"


def sealed_answer(journal: Journal, question: SiteQuestion) -> tuple[SiteAnswer, str] | None:
    """The answer that this very question had, and what it holds."""
    if (found := journal.sealed(question.sum_name, _digest(question))) is None:
        return None
    answer, what = msgpack.unpackb(found)
    return SiteAnswer(**answer), what


def sealed_secrets(journal: Journal, question: SiteQuestion) -> bytes | None:
    return journal.sealed(question.sum_name, _SECRETS)


def seal(journal: Journal, question: SiteQuestion, answered: Answered) -> None:
    """Books and seals an answer, and forgets the sums that the coordinator has moved on from."""
    own, sums = question.sum_name, journal.sealed_sums()
    if answered.opens or own not in sums:
        kept = [each for each in sums if each != own and not answered.gives]
        kept = kept[1 - ROUNDS_AT_ONCE :]
    else:
        kept = sums[sums.index(own) :] if answered.gives else sums
    parts = {_digest(question): msgpack.packb((answered.answer.model_dump(), answered.what))}
    parts |= {_SECRETS: answered.secrets} if answered.secrets else {}
    journal.seal(answered.entries, own, parts, forget={*sums} - {*kept})


def _digest(question: SiteQuestion) -> str:
    return hashlib.sha256(question.content).hexdigest()
