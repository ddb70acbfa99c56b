"""What a training method is."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxrl_llm.data.batch import Batch, Counts, Example, Scalar, with_values
from jaxrl_llm.data.offline import READERS, Reader
from jaxrl_llm.errors import UserError
from jaxrl_llm.losses.inputs import PerToken
from jaxrl_llm.training.grad_fn import LossFn, OutputsFn
from jaxrl_llm.training.logprobs import Logprobs


@dataclasses.dataclass
class Context:
    """What a method's `prepare` can use and change.

    Attributes:
        logprobs: `logprobs(role, examples)` scores examples under the role `policy`, or under a model in the method's
            `needs`.
        carry: Numbers that last from one step to the next, and are saved in checkpoints. It starts empty.
        metrics: Whatever is put here is logged with the step.
        resting: Add a role to this set to skip its update in this step. Its metrics are still computed.
    """

    logprobs: Callable[[str, Sequence[Example]], Logprobs]
    carry: dict[str, float] = dataclasses.field(default_factory=dict)
    metrics: dict[str, float] = dataclasses.field(default_factory=dict)
    resting: set[str] = dataclasses.field(default_factory=set)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Method:
    """A training method, for `fit(config, method=...)`. To give it options, write a function that makes it.

    Attributes:
        loss: `loss(outputs, batch, counts)`, as for `make_grad_fn`.
        prepare: `prepare(data, context)` runs on the host once a step, and returns the step's examples. Compute here
            whatever needs the whole step, such as advantages or a reference's logprobs. `data` is a list of groups of
            episodes, or a list of examples if `rows` is set. `context` is a `Context`.
        rows: For an offline method, the kind of its data: `demonstrations`, `pairs` or `labels`. Without it, the method
            learns from its own completions and their rewards.
        needs: The models that it reads beside the policy: `reference`, `teacher`, or both.
        outputs: As for `make_grad_fn`. If the method needs a teacher, it gets that model's `Forward` as `teacher`.
        trains: A method for each other model that is trained on the same examples, by its role. The only role is
            `critic`. Its `prepare` gets the policy's examples, and its `loss` gets the critic's values as `outputs`.
    """

    loss: LossFn
    prepare: Callable[[Any, Context], Sequence[Example]] = lambda examples, context: examples
    rows: str | Reader | None = None
    needs: tuple[str, ...] = ()
    outputs: OutputsFn | None = None
    trains: Mapping[str, "Method"] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        if isinstance(self.rows, str) and self.rows not in READERS:
            raise UserError(f"A Method's rows are {', '.join(READERS)} or None, not {self.rows!r}.")
        if isinstance(self.needs, str) or {*self.needs} - {"reference", "teacher"} or {*self.trains} - {"critic"}:
            raise UserError('A Method needs some of ("reference", "teacher"), and may train a "critic".')

    def examples(self, data: Any, context: Context) -> list[Example]:
        found = self.prepare(data, context)
        examples = list(found) if isinstance(found, Iterable) else [found]
        if all(isinstance(x, Example) for x in examples):
            return examples
        raise UserError("A Method's prepare has to return a list of examples, as to_examples does.")

    @property
    def reader(self) -> Reader | None:
        return READERS[self.rows] if isinstance(self.rows, str) else self.rows


class Reduction(NamedTuple):
    """`Batch.reduce` with its options: turns per-token losses into a row's share of the update's loss."""

    kind: str = "token"
    constant_length: int = 0

    def __call__(self, values: PerToken, batch: Batch, counts: Counts) -> Scalar:
        return batch.reduce(values, counts, self.kind, self.constant_length)


def with_reference(examples: Sequence[Example], context: Context) -> list[Example]:
    return with_values(examples, ref_logprobs=context.logprobs("reference", examples))
