"""Where a run starts: afresh, from its own newest checkpoint, or as a fork of another run's."""

import dataclasses
import logging

from ml_collections import FrozenConfigDict

from jaxrl_llm import storage
from jaxrl_llm.errors import UserError
from jaxrl_llm.learner.checkpoint_names import saved_steps
from jaxrl_llm.learner.checkpoints import Checkpoint, Position, check_can_save, find_checkpoint
from jaxrl_llm.learner.identify import identify
from jaxrl_llm.learner.identity import CRITIC_WEIGHTS, START_WEIGHTS, Identity
from jaxrl_llm.learner.optimizer import TrainState
from jaxrl_llm.learner.plan import Plan
from jaxrl_llm.learner.run_folder import RunFolder, versions
from jaxrl_llm.models import weights
from jaxrl_llm.parallel import hosts

_FORK = "checkpoint.fork"
_SHAPE_THE_STATE = ("optimizer.name", "lora.rank", "lora.alpha", "lora.targets", "lora.base_bits")
_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Start:
    identity: Identity
    position: Position
    checkpoint: Checkpoint | None = None
    resumed: bool = False  # the checkpoint is this run's own

    def load_states(self, plan: Plan) -> dict[str, TrainState]:
        """By network. A fork keeps its parent's critic only if it names the same one."""
        model, critic, states = plan.model, plan.critic, {}
        if critic:  # first, since it may be moved off the devices
            is_kept = self.checkpoint and self.checkpoint.identity.has_same(CRITIC_WEIGHTS, self.identity)
            states["critic"] = (
                self._restored(critic.abstract_state()) if is_kept else critic.initial_state(plan.config.seed)
            )
        if self.checkpoint:
            return states | {"policy": self._restored(plan.optimizer.abstract_state(model))}
        params = weights.load_weights(plan.source, model, seed=plan.config.seed)
        return states | {"policy": plan.optimizer.init(model, params)}

    def _restored(self, abstract: TrainState) -> TrainState:
        assert self.checkpoint
        state = self.checkpoint.restore(abstract)
        # The schedule counts updates, and a fork may make another number of them in a step.
        now, before = (
            x.config["batch.minibatches"] * x.config["batch.epochs"] for x in (self.identity, self.checkpoint.identity)
        )
        whole, rest = divmod(state.updates, before)  # a product of all three could pass int32
        return state._replace(updates=whole * now + rest * now // before)


def find_start(plan: Plan, folder: RunFolder) -> Start:
    config, identity = plan.config, identify(plan)
    packages = {f"the version of {name}": version for name, version in versions().items()}
    hosts.agree(identity.config | identity.fingerprints | identity.settings | packages)
    check_can_save(folder.checkpoints)
    if plan.critic and storage.absolute(storage.locate(config.critic.name)) == storage.absolute(folder.critic):
        raise UserError(
            f"critic.name: the run ends by replacing {folder.critic}. Move that, or choose another workdir."
        )
    if steps := hosts.lead(lambda: saved_steps(folder.checkpoints)):
        newest = _with_same_rows(Checkpoint.open(folder.checkpoints / str(steps[-1])), plan)
        return _resume(config, newest, identity, folder, steps)
    for written in filter(storage.children, [folder.export, *[folder.critic] * bool(plan.critic)]):
        what = "an export" if written == folder.export else "a critic"
        raise UserError(
            f"workdir: {folder.path} has {what} but no checkpoint to resume from, and a new run would replace it. "
            "Choose another workdir."
        )
    return (
        _fork(config, find_checkpoint(config.checkpoint.fork, _FORK), identity)
        if config.checkpoint.fork
        else Start(identity, Position())
    )


def _with_same_rows(checkpoint: Checkpoint, plan: Plan) -> Checkpoint:
    """A checkpoint may know a large dataset by every row's content, which is read only if the quick way differs."""
    known = checkpoint.identity.fingerprints
    for name, dataset in plan.datasets.items():
        if known.get(name) not in (None, dataset.fingerprint) and known[name] == dataset.full_fingerprint():
            known = known | {name: dataset.fingerprint}
    return dataclasses.replace(checkpoint, identity=dataclasses.replace(checkpoint.identity, fingerprints=known))


def _resume(
    config: FrozenConfigDict, newest: Checkpoint, identity: Identity, folder: RunFolder, saved: list[int]
) -> Start:
    differences, forked_from = newest.identity.differences(identity), newest.identity.config[_FORK]
    if config.checkpoint.fork not in ("", forked_from):
        differences.append(f"{_FORK}: {forked_from!r} -> {config.checkpoint.fork!r} (a fork needs a new workdir)")
    if differences:
        raise UserError(
            f"workdir: {folder.path} holds a run that differs from this one:\n  "
            + "\n  ".join(differences)
            + "\nTo resume it, set these as they were. To start afresh, choose another workdir. To go on from its "
            f"weights with these changes, also set {_FORK}={folder.path}/{newest.position.step}."
        )
    _check_steps(config.steps, newest)
    identity = dataclasses.replace(identity, config=identity.config | {_FORK: forked_from})
    for change in newest.identity.changed_functions(identity):
        _log.warning("The run goes on with a changed function. The hash for %s", change)
    for key in (rescored := newest.identity.changed_evaluation(identity)):
        _log.warning("%s changed, so evaluations from here on can't be compared with the earlier ones.", key)
    position = newest.position
    if rescored or (config.checkpoint.keep_best and position.best_step not in saved):
        position = dataclasses.replace(position, best_step=None, best_reward=None)  # the search starts again
    return Start(identity, position, newest, resumed=True)


def _fork(config: FrozenConfigDict, parent: Checkpoint, identity: Identity) -> Start:
    before = parent.identity
    if not before.has_same(START_WEIGHTS, identity):
        raise UserError(
            f"{_FORK}: {parent.path} began from {before.config['model.name']}, which stays its reference. "
            "Set model.name to that model."
        )
    has_head = "reward_model" in (before.config["method"], config.method)
    for key in _SHAPE_THE_STATE + ("method", "loss.type") * has_head:
        if before.config[key] != identity.config[key]:
            raise UserError(
                f"{_FORK} keeps the weights' and the optimizer's state. Set {key}={before.config[key]}, "
                "or begin a new run from an export."
            )
    if before.config["reference.name"] and not config.reference.name:
        raise UserError(
            f"{_FORK}: the reference of {parent.path} is not the start model. "
            f"Set reference.name={before.config['reference.name']} to keep it, or name another."
        )
    _check_steps(config.steps, parent)
    pending = [] if before.differences(identity) else parent.position.pending  # else their rows are sampled anew
    position = dataclasses.replace(parent.position, best_step=None, best_reward=None, metrics={}, pending=pending)
    if before.config["loss.beta"] != config.loss.beta:
        position.carry = {}  # which scales it
    if not before.has_same(CRITIC_WEIGHTS, identity):
        position.critic_steps = 0
    return Start(identity, position, parent)


def _check_steps(steps: int, checkpoint: Checkpoint) -> None:
    where, fix = (
        f"{checkpoint.path} is already at step {checkpoint.position.step}",
        "Raise steps, or use another workdir.",
    )
    if steps < checkpoint.position.step:
        raise UserError(f"steps={steps}, but {where}. {fix}")
    if steps == checkpoint.position.step:
        _log.warning("%s, so nothing is trained. %s", where, fix)
