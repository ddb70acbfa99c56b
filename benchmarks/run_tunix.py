"""The step workload in Tunix: its built-in sampler, float32, micro-batches of a group. For a Llama-style model."""

import time
from pathlib import Path
from typing import Any

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import optax
import transformers
import workloads
from flax import nnx
from tunix.common import configs
from tunix.models.llama3 import model as llama
from tunix.models.llama3.params import create_model_from_safe_tensors
from tunix.rl import rl_cluster
from tunix.rl.grpo.grpo_learner import GRPOConfig, GRPOLearner

_NO_TOKEN = -1  # as the stop token, since Tunix takes none to mean the tokenizer's


class TimedLearner(GRPOLearner):
    seconds: tuple[float, ...] = ()

    def _run_global_step(self, *arguments: Any) -> None:
        """Tunix's hooks see only the trainer's part of a step."""
        start = time.perf_counter()
        super()._run_global_step(*arguments)
        jax.block_until_ready(nnx.state(self.rl_engine.actor_trainer.model))
        self.seconds += (time.perf_counter() - start,)


def load(folder: str, mesh: jax.sharding.Mesh) -> Any:
    given = transformers.AutoConfig.from_pretrained(folder)
    config = llama.ModelConfig(
        num_layers=given.num_hidden_layers,
        vocab_size=given.vocab_size,
        embed_dim=given.hidden_size,
        hidden_dim=given.intermediate_size,
        num_heads=given.num_attention_heads,
        head_dim=given.head_dim,
        num_kv_heads=given.num_key_value_heads,
        rope_theta=given.rope_parameters["rope_theta"],
        norm_eps=given.rms_norm_eps,
        weight_tying=given.tie_word_embeddings,
    )
    return create_model_from_safe_tensors(folder, config, mesh, jnp.float32)


def main() -> None:
    parser = workloads.argument_parser(__doc__)
    if (args := parser.parse_args()).workload != "step":
        parser.error("Only the step workload runs in Tunix.")
    workload, patterns = workloads.WORKLOADS["step"], ["*.json", "*.jinja", "*.safetensors"]
    folder = args.model
    if not Path(folder).is_dir():
        folder = huggingface_hub.snapshot_download(args.model, allow_patterns=patterns)
    steps, tokenizer = args.steps or workload.steps, transformers.AutoTokenizer.from_pretrained(folder)
    prompts = [
        tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True, tokenize=False)
        for row in workloads.read_rows(args.train)[: steps * workload.prompts]
    ]
    longest = 1 + max(len(tokenizer.encode(prompt)) for prompt in prompts)  # it adds a first token
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (-1, 1)), ("fsdp", "tp"))
    cluster = configs.ClusterConfig(
        role_to_mesh=dict.fromkeys((rl_cluster.Role.ACTOR, rl_cluster.Role.REFERENCE, rl_cluster.Role.ROLLOUT), mesh),
        training_config=configs.RLTrainingConfig(
            actor_optimizer=optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(workload.learning_rate)),
            eval_every_n_steps=steps + 1,
            max_steps=steps,
            mini_batch_size=workload.prompts,
            rollout_micro_batch_size=workload.prompts,
            train_micro_batch_size=1,
            compute_logps_micro_batch_size=1,
        ),
        rollout_config=configs.RolloutConfig(
            max_tokens_to_generate=workload.new_tokens,
            temperature=1.0,
            max_prompt_length=longest,
            kv_cache_size=longest + workload.new_tokens,
            eos_tokens=[_NO_TOKEN],
        ),
    )
    engine = rl_cluster.RLCluster(actor=load(folder, mesh), tokenizer=tokenizer, cluster_config=cluster)

    def reward(completions: list[str], **_: Any) -> list[float]:
        return workload.reward([[{"content": text}] for text in completions])

    learner = TimedLearner(engine, GRPOConfig(num_generations=workloads.GROUP_SIZE, beta=0.0), reward)
    with mesh:
        learner.train({"prompts": batch} for batch in np.reshape(prompts, (steps, -1)))
    workloads.print_result(list(learner.seconds), [])


if __name__ == "__main__":
    main()
