"""One workload in jaxrl_llm: a bundled config, with only the workload's own settings changed."""

import argparse
import tempfile
from typing import Any

import jax
import workloads
from ml_collections import ConfigDict

import jaxrl_llm
from jaxrl_llm.config.loading import override


class HeldArrays:
    """A logger that measures the weights and optimizer state on the devices."""

    def log(self, step: int, metrics: dict[str, Any]) -> None:
        buffers = {
            shard.data.unsafe_buffer_pointer(): shard.data.nbytes
            for array in jax.live_arrays()
            for shard in array.addressable_shards
        }
        self.bytes = sum(buffers.values())

    def close(self) -> None:
        pass


class Listener:
    """An environment that has one answer to everything."""

    def step(self, completion: str) -> str:
        return workloads.OBSERVATION


def grpo(args: argparse.Namespace) -> tuple[ConfigDict, dict[str, Any]]:
    workload, config = workloads.WORKLOADS[args.workload], jaxrl_llm.get_config("grpo")
    config.steps = args.steps or workload.steps
    config.data.train, config.data.eval, config.data.shuffle = args.train, args.eval, workload.shuffle
    config.batch.size, config.rollout.group_size = workload.prompts, workloads.GROUP_SIZE
    config.rollout.max_new_tokens, config.rollout.ignore_eos = workload.new_tokens, workload.ignore_eos
    config.optimizer.learning_rate, config.batch.micro_tokens = workload.learning_rate, 1280
    if workload.turns == 1:
        return config, {"rewards": [workload.reward]}
    config.env.max_turns, config.env.turn_tokens = workload.turns, workload.new_tokens
    config.rollout.max_new_tokens = 2 * workload.turns * workload.new_tokens  # with room for the observations
    return config, {"rewards": [workload.reward], "env": Listener}


def dpo(args: argparse.Namespace) -> tuple[ConfigDict, dict[str, Any]]:
    config = jaxrl_llm.get_config("dpo")
    config.steps, config.batch.size = args.steps or workloads.DPO_STEPS, workloads.PAIRS_PER_STEP
    config.data.eval, config.data.shuffle = "", False
    config.optimizer.learning_rate, config.batch.micro_tokens = workloads.DPO_LEARNING_RATE, 1024
    return config, {"train_data": workloads.read_pairs(args.train)[: config.steps * config.batch.size]}


def main() -> None:
    parser = workloads.argument_parser(__doc__)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="another config key")
    args = parser.parse_args()
    config, given = dpo(args) if args.workload == "dpo" else grpo(args)
    config.seed, config.model.name, config.model.dtype = args.seed, args.model, "float32"
    config.eval.every, config.checkpoint.every = args.eval_every, 0
    override(config, dict(setting.split("=", 1) for setting in args.set))
    with tempfile.TemporaryDirectory() as config.workdir:
        metrics = jaxrl_llm.fit(config, loggers=[held := HeldArrays()], **given).metrics
    workloads.print_result(
        [line["time/step"] for line in metrics if "time/step" in line],
        [line["eval/reward"] for line in metrics if "eval/reward" in line],
        held_bytes=held.bytes,
    )


if __name__ == "__main__":
    main()
