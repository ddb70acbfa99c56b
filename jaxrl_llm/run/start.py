"""Where a run starts: afresh, from its own newest checkpoint, or as a fork of another run's."""

import dataclasses
import logging

from jaxrl_llm import storage
from jaxrl_llm.errors import UserError
from jaxrl_llm.parallel import hosts
from jaxrl_llm.run.checkpoints.checkpointer import Checkpoint, Progress, check_can_save, find_checkpoint
from jaxrl_llm.run.checkpoints.fingerprint import CRITIC_WEIGHTS, START_OF, START_WEIGHTS, RunFingerprint
from jaxrl_llm.run.checkpoints.names import saved_steps
from jaxrl_llm.run.run_folder import RunFolder, versions
from jaxrl_llm.training.state import TrainState

_FORK = "checkpoint.fork"
_SHAPE_THE_STATE = ("optimizer.name", "lora.rank", "lora.alpha", "lora.targets", "lora.base_bits")
_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Start:
    fingerprint: RunFingerprint
    progress: Progress
    checkpoint: Checkpoint | None = None
    resumed: bool = False  # the checkpoint is this run's own

    def holds(self, role: str) -> bool:
        """Whether the checkpoint has that role's state. A fork keeps its parent's critic only if it names the same."""
        if not self.checkpoint:
            return False
        names = START_OF + role, *[CRITIC_WEIGHTS] * (role == "critic")
        return all(self.checkpoint.fingerprint.has_same(name, self.fingerprint) for name in names)

    def restored(self, role: str, state: TrainState) -> TrainState:
        if not (self.checkpoint and self.holds(role)):
            return state
        state = self.checkpoint.restore(role, state)
        # The schedule counts updates, and a fork may make another number of them in a step.
        configs = self.fingerprint.config, self.checkpoint.fingerprint.config
        now, before = (config["batch.minibatches"] * config["batch.epochs"] for config in configs)
        whole, rest = divmod(state.step, before)  # a product of all three could pass int32
        return state.at_step(whole * now + rest * now // before)


def find_start(fingerprint: RunFingerprint, folder: RunFolder, fork: str = "") -> Start:
    config, has_critic = fingerprint.config, CRITIC_WEIGHTS in fingerprint.fingerprints
    packages = {f"the version of {name}": version for name, version in versions().items()}
    hosts.agree(config | fingerprint.fingerprints | fingerprint.settings | packages)
    check_can_save(folder.checkpoints)
    if has_critic and storage.absolute(storage.locate(config["critic.name"])) == storage.absolute(folder.critic):
        raise UserError(
            f"critic.name: the run ends by replacing {folder.critic}. Move that, or choose another workdir."
        )
    if steps := hosts.on_leader(lambda: saved_steps(folder.checkpoints)):
        return _resume(Checkpoint.open(folder.checkpoints / str(steps[-1])), fingerprint, folder, steps)
    for written in filter(storage.children, [folder.export, *[folder.critic] * has_critic]):
        what = "an export" if written == folder.export else "a critic"
        raise UserError(
            f"workdir: {folder.path} has {what} but no checkpoint to resume from, and a new run would replace it. "
            "Choose another workdir."
        )
    if fork:
        return forked(find_checkpoint(fork, _FORK), fingerprint)
    return Start(fingerprint, Progress())


def _resume(newest: Checkpoint, now: RunFingerprint, folder: RunFolder, saved: list[int]) -> Start:
    before, progress = newest.fingerprint, newest.progress
    differences, forked_from = before.differences(now), before.config[_FORK]
    if now.config[_FORK] not in ("", forked_from):
        differences.append(f"{_FORK}: {forked_from!r} -> {now.config[_FORK]!r} (a fork needs a new workdir)")
    if differences:
        raise UserError(
            f"workdir: {folder.path} holds a run that differs from this one:\n  "
            + "\n  ".join(differences)
            + "\nTo resume it, set these as they were. To start afresh, choose another workdir. To go on from its "
            f"weights with these changes, also set {_FORK}={folder.path}/{progress.step}."
        )
    _check_steps(now.config["steps"], newest)
    for change in before.changed_functions(now):
        _log.warning("The run goes on with a changed function. The hash for %s", change)
    for key in (rescored := before.changed_evaluation(now)):
        _log.warning("%s changed, so evaluations from here on can't be compared with the earlier ones.", key)
    if rescored or (now.config["checkpoint.keep_best"] and progress.best_step not in saved):
        progress = dataclasses.replace(progress, best_step=None, best_reward=None)  # the search starts again
    return Start(dataclasses.replace(now, config=now.config | {_FORK: forked_from}), progress, newest, resumed=True)


def forked(parent: Checkpoint, now: RunFingerprint) -> Start:
    before = parent.fingerprint
    if not before.has_same(START_WEIGHTS, now):
        raise UserError(
            f"{_FORK}: {parent.path} began from {before.config['model.name']}, which stays its reference. "
            "Set model.name to that model."
        )
    has_head = "reward_model" in (before.config["method"], now.config["method"])
    for key in _SHAPE_THE_STATE + ("method", "loss.type") * has_head:
        if before.config[key] != now.config[key]:
            raise UserError(
                f"{_FORK} keeps the weights' and the optimizer's state. Set {key}={before.config[key]}, "
                "or begin a new run from an export."
            )
    if before.config["reference.name"] and not now.config["reference.name"]:
        raise UserError(
            f"{_FORK}: the reference of {parent.path} is not the start model. "
            f"Set reference.name={before.config['reference.name']} to keep it, or name another."
        )
    _check_steps(now.config["steps"], parent)
    # The fork's changes may invalidate some of the saved state: completions that were sampled ahead, the adaptive
    # KL weight, the critic's warm-up, and the curriculum's record of each row.
    stale = {"pending"} if before.differences(now) else set()
    stale |= {"kl_scale"} if before.config["loss.beta"] != now.config["loss.beta"] else set()
    stale |= set() if before.has_same(CRITIC_WEIGHTS, now) else {"critic_steps"}
    rows = [name for name in before.fingerprints if name.startswith(("the rows of data.train", "the rows of position"))]
    stale |= set() if all(before.has_same(name, now) for name in rows) else {"curriculum"}
    states = [{key: x for key, x in state.items() if key not in stale} for state in parent.progress.states]
    return Start(now, Progress(parent.progress.step, states=states), parent)


def _check_steps(steps: int | None, checkpoint: Checkpoint) -> None:
    where = f"{checkpoint.path} is already at step {checkpoint.progress.step}"
    fix = "Raise steps, or use another workdir."
    if steps is not None and steps < checkpoint.progress.step:
        raise UserError(f"steps={steps}, but {where}. {fix}")
    if steps == checkpoint.progress.step:
        _log.warning("%s, so nothing is trained. %s", where, fix)
