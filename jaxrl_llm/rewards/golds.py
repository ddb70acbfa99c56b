"""Names the rows whose gold answer a grader can't read, before any reply to them is sampled."""

import logging
import reprlib
from collections.abc import Sequence

from jaxrl_llm.errors import UserError
from jaxrl_llm.rewards.samples import Sample
from jaxrl_llm.rewards.scoring import Reward

_NAMED = 3


def check_golds(rewards: Sequence[Reward], rows: Sequence[Sample], dataset: str) -> None:
    """Refuses a dataset that no reward could score at all."""
    for reward in rewards:
        own = reward.route(dict(enumerate(rows))).values()
        if not (reward.has_gold and (unread := [row for row in own if not reward.has_gold(row)])):
            continue
        cases = "; ".join(f"{row.where}: {reprlib.repr(row.gold)}" for row in unread[:_NAMED])
        message = (
            f"The reward {reward.name} can't read the answer of {len(unread):,} of {len(own):,} rows checked in "
            f"{dataset}, and gives their replies no score. {cases}. Mend the rows, or choose another reward."
        )
        if len(unread) == len(rows) and len(rewards) == 1:
            raise UserError(message)
        logging.getLogger(__name__).warning("%s", message)
