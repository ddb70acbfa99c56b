"""Every key: its default, its help, the values it takes, and whether it may change when a run resumes."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

from ml_collections import ConfigDict, FieldReference

from jaxrl_llm.choices import ADVANTAGES, CHOICES, PRESETS, SMOOTHED
from jaxrl_llm.config import rules
from jaxrl_llm.config.defaults import derived, until_set
from jaxrl_llm.config.keys import Key, Rule, Text
from jaxrl_llm.config.methods import LOSS_TYPES, OFFLINE_DEFAULTS, ONLINE_PAIRS
from jaxrl_llm.config.rules import at_least, one_of, some_of
from jaxrl_llm.envs.interface import AGENT_TURNS, ENV_TURNS, EnvConfig
from jaxrl_llm.sandbox.settings import BACKENDS, Settings

_GRPO, _ENV, _SANDBOX = PRESETS["grpo"], EnvConfig(), Settings()

USUAL_MICRO_TOKENS = 4096  # when batch.micro_tokens is neither set nor chosen for a device
_PROGRAMS_AT_ONCE = 16
_PARSERS = ("hermes", "llama3", "qwen3_xml", "glm45", "deepseek_v3", "deepseek_v31", "olmo3", "gemma4", "harmony")

SCHEMA = {
    "workdir": Key("runs/default", rules.NOT_EMPTY, may_change=True).describe(
        "The run's folder or URL. Running the same command again resumes from its newest checkpoint."
    ),
    "method": Key("online", one_of(*LOSS_TYPES, or_function=True)).describe(
        "The training method. `online` samples completions and learns from their rewards, as GRPO and PPO do. The "
        "others learn from the rows of the data. You can also name a `Method` of your own."
    ),
    "method_options": Key("", rules.JSON_OBJECT).describe(
        "The keyword arguments of the function that makes your own method."
    ),
    "seed": Key(0, Rule("from 0 to 2^31 - 1", lambda x: 0 <= x < 2**31)).describe(
        "Seeds the order of the data, every sampled token, and a new adapter or head."
    ),
    "steps": Key(100, at_least(0), may_change=True).describe(
        "The number of batches to train on. A larger value extends a finished run."
    ),
    "model.name": Key("HuggingFaceTB/SmolLM2-135M-Instruct", rules.NOT_EMPTY).describe(
        "The model to train: a Hugging Face hub id (`ID` or `ID@REVISION`), a folder or a URL. It may be a PEFT "
        "adapter that names its base model."
    ),
    "model.adapter": Key("").describe(
        "A PEFT adapter for model.name. If lora.rank is set, training continues this adapter. Otherwise the adapter "
        "is merged into the weights first."
    ),
    "model.dtype": Key("auto", one_of("auto", "float32", "bfloat16")).describe(
        "The type that the model computes in. `auto` is bfloat16 if the device supports it. The trained weights are "
        "always float32."
    ),
    "model.remat": Key("auto", one_of("none", "matmuls", "attention", "full", "auto"), may_change=True).describe(
        "Gradient checkpointing: which activations are kept for the backward pass, which recomputes the rest. `none` "
        "keeps all of them, `matmuls` the matmuls' results, `attention` each layer's input and attention output, and "
        "`full` only each layer's input. `auto` chooses the fastest that fits the device. On a CPU it is `matmuls`, "
        "or `attention` with LoRA."
    ),
    "model.attention": Key("auto", one_of("auto", "xla", "splash", "triton", "mosaic"), may_change=True).describe(
        "The attention kernel. `auto` is `splash` on a TPU, `mosaic` on a Hopper GPU, `triton` on other GPUs from "
        "Ampere on, and `xla` elsewhere."
    ),
    "model.experts": Key("auto", one_of("auto", "xla"), may_change=True).describe(
        "The kernel for a mixture of experts. `auto` uses ragged_dot on a TPU, Triton on a GPU from Ampere on, and "
        "`xla` elsewhere."
    ),
    "model.router_replay": Key(False).describe(
        "For a mixture of experts: in training, send each token to the experts that the sampler chose for it."
    ),
    "memory.budget_gb": Key(0.0, at_least(0), may_change=True).describe(
        "The GiB of each device that the run may use when it chooses model.remat and batch.micro_tokens. 0 allows all "
        "of it."
    ),
    "memory.offload": Key(
        "", some_of("optimizer", "reference", "teacher", "reward", "critic"), may_change=True
    ).describe(
        "What to keep in host memory, and copy to the devices only while it is used. Separate several with commas."
    ),
    "memory.accumulate_dtype": Key("float32", one_of("float32", "bfloat16"), may_change=True).describe(
        "The type in which the micro-batches' gradients are summed. bfloat16 halves their memory, but rounds the sum."
    ),
    "lora.rank": Key(0, at_least(0)).describe("The rank of the LoRA adapter to train. 0 trains every weight."),
    "lora.alpha": Key(0.0, at_least(0)).describe(
        "The adapter is scaled by alpha / rank. 0 means that alpha is the rank."
    ),
    "lora.targets": Key("all", rules.TARGETS).describe("The projections that get an adapter, separated by commas."),
    "lora.base_bits": Key(0, one_of(0, 4, 8)).describe(
        "QLoRA: quantise the frozen projections to int8 (8) or NF4 (4). 0 is off."
    ),
    "reference.name": Key("").describe(
        "The reference model, for the KL penalty and for losses such as DPO: a hub id, a folder or a checkpoint "
        "(`RUN/STEP`). By default it is the model that training starts from."
    ),
    "reference.cache": Key("", may_change=True).describe(
        "For offline methods: a folder for the reference model's logprobs. They are computed before training, so the "
        "reference takes no memory during it."
    ),
    "teacher.name": Key("").describe(
        "The model to distil from, which needs the policy's tokenizer: a hub id, a folder or `RUN/STEP`. With "
        "method=online it may also be a vLLM server's URL, or `policy` for the policy itself with a hint. There, a "
        "comma-separated list of `SOURCE=TEACHER` gives the rows of each data_source their own teacher."
    ),
    "teacher.hint": Key("", rules.HINT).describe(
        "For on-policy distillation: text that is added to the teacher's prompt only, such as `The answer is {answer}.`"
    ),
    "teacher.loss": Key("sampled", one_of("sampled", *LOSS_TYPES["distill"])).describe(
        "The loss of on-policy distillation. `sampled` estimates the reverse KL from the sampled token alone. The "
        "other two compute a KL over the whole vocabulary."
    ),
    "teacher.weight": Key(1.0, rules.POSITIVE).describe(
        "The weight of teacher.loss, which is added to the loss from the rewards."
    ),
    "critic.name": Key("").describe(
        "The model that PPO's critic starts from: a language model, a reward model or `RUN/STEP`. By default it is "
        "the model that the policy starts from."
    ),
    "critic.devices": Key(0, at_least(0), may_change=True).describe(
        "How many devices to reserve for the critic, so that it trains at the same time as the policy. With 0 the two "
        "take turns on the same devices."
    ),
    "critic.learning_rate": Key(1e-5, at_least(0)).describe(
        "The critic's peak learning rate. The other optimizer keys apply to both models."
    ),
    "critic.warmup_steps": Key(0, at_least(0)).describe("How many steps at the start train only the critic."),
    "critic.gamma": Key(1.0, rules.FRACTION).describe("The discount factor for each sampled token."),
    "critic.gae_lambda": Key(0.95, rules.FRACTION).describe(
        "GAE's lambda. At 0 advantages rely on the critic's next value, and at 1 on the actual rewards."
    ),
    "critic.whiten": Key(True).describe("Standardise the advantages over the step's tokens."),
    "critic.value_clip": Key(0.2, at_least(0)).describe(
        "The clip range of the value loss, around the values from before the step. 0 is off."
    ),
    "data.train": Key("largest", rules.NOT_EMPTY).describe(
        "The training data: comma-separated files, globs, folders, URLs, hub ids (`ID:SUBSET:SPLIT`) or built-in tasks."
    ),
    "data.amounts": Key("", rules.AMOUNTS).describe(
        "How much of each source in data.train to use. A decimal such as 0.5 or 2.0 multiplies its rows, and a whole "
        "number such as 500 counts them. By default all of each is used."
    ),
    "data.eval": Key("auto").describe(
        "The evaluation data, in the same form as data.train. `NAME=SOURCE` gives a set a name. Empty turns "
        "evaluation off. `auto` is the held-out rows of a built-in task, and nothing for other data."
    ),
    "data.held_out": Key(0.0, at_least(0)).describe(
        "Split an evaluation set off data.train. A value below 1 is a share of the rows, and any other is a number of "
        "rows. 0 is off."
    ),
    "data.columns": Key("", rules.COLUMNS).describe(
        "Maps the expected column names to your rows' fields, such as `question=input,answer=extra_info.gold`. With "
        "nothing after the sign, as in `system=`, that column is not used."
    ),
    "data.encoding": Key("", rules.ENCODING, may_change=True).describe(
        "The encoding of text files, such as utf-16 or cp1252. The default is UTF-8."
    ),
    "data.as_chat": Key(False).describe(
        "Turn a prompt that is a plain string into a user message, so that the chat template applies."
    ),
    "data.system_prompt": Key("").describe(
        "A system prompt for every chat, which replaces a row's own. It turns a prompt that is a plain string into a "
        "chat."
    ),
    "data.chat_template": Key("").describe(
        "A Jinja chat template, or a file that holds one, to use in place of the model's. The export gets it too."
    ),
    "data.chat_template_kwargs": Key("", rules.JSON_OBJECT).describe(
        'Arguments for the chat template, such as `{"enable_thinking": false}`. A row\'s own arguments take priority.'
    ),
    "data.date": Key("", rules.DATE, may_change=True).describe(
        "The date, for a chat template that writes today's. By default it is the day on which the run began."
    ),
    "data.shuffle": Key(True).describe("Shuffle the training rows, in a new order for each epoch."),
    "data.max_prompt_tokens": Key(-1, at_least(-1)).describe(
        "Rows with a longer prompt are dropped and counted. -1 is the model's context length, minus the room for a "
        "sampled completion. 0 is no limit."
    ),
    "data.max_tokens": Key(-1, at_least(-1)).describe(
        "For offline methods: rows whose prompt and completion are longer together are dropped and counted. -1 is the "
        "model's context length, and 0 is no limit."
    ),
    "data.max_dropped": Key(0.05, rules.FRACTION, may_change=True).describe(
        "The run refuses to start if it would drop more than this share of its rows. Rows that are over a limit that "
        "you set don't count."
    ),
    "data.template": Key("", rules.TEMPLATE).describe(
        "Builds each prompt from the row's columns, such as `Q: {question} A:`. For sft and distill it builds the "
        "whole text, and the completion begins at its last field."
    ),
    "data.step_separator": Key("\n", Rule("not empty", bool)).describe(
        "The text that ends each step of a solution, for a process reward model."
    ),
    "batch.size": Key(4, at_least(1)).describe("The number of prompts, pairs or rows in a step, over all devices."),
    "batch.micro_tokens": Key(0, at_least(0), may_change=True).describe(
        "The number of tokens in a micro-batch, for each data shard. It changes memory and speed, but not the update. "
        f"0 chooses a size that fits the device, and is {USUAL_MICRO_TOKENS} on a CPU."
    ),
    "batch.grow": Key(True, may_change=True).describe(
        "Give a sequence that is longer than batch.micro_tokens a larger micro-batch, in place of an error. If you "
        "set batch.micro_tokens, the default is False."
    ),
    "batch.minibatches": Key(1, at_least(1)).describe("Split each step's groups into this many optimizer updates."),
    "batch.epochs": Key(1, at_least(1)).describe("How many times each step passes over its groups."),
    "rollout.backend": Key("jax", one_of("jax", "vllm")).describe(
        "What samples the completions: the built-in JAX sampler, or vLLM servers."
    ),
    "rollout.max_lag": Key(0, at_least(0)).describe("How many steps sampling runs ahead of training. 0 is on-policy."),
    "rollout.in_flight": Key(False).describe(
        "With vLLM and rollout.max_lag: servers load new weights at once, and unfinished completions continue with "
        "them."
    ),
    "rollout.max_refills": Key(0, at_least(0)).describe(
        "Dynamic sampling: how many times a step may replace the groups whose rewards are all equal."
    ),
    "rollout.curriculum": Key(0, Rule("0, or at least 2", lambda x: x == 0 or x > 1)).describe(
        "Sample a row less often while its groups' rewards keep being all equal, down to one epoch in this many, such "
        "as 16. 0 is off."
    ),
    "rollout.group_size": Key(8, at_least(1)).describe("The number of completions that are sampled for each prompt."),
    "rollout.max_new_tokens": Key(256, at_least(1)).describe(
        "The most tokens in a completion. In an episode of several turns, it limits all the completions and "
        "observations together."
    ),
    "rollout.temperature": Key(1.0, rules.POSITIVE).describe(
        "The sampling temperature. The trainer computes logprobs at the same temperature."
    ),
    "rollout.top_k": Key(0, at_least(0)).describe("Sample only from the k likeliest tokens. 0 is off."),
    "rollout.top_p": Key(1.0, Rule("above 0 and at most 1", lambda x: 0 < x <= 1)).describe(
        "Sample only from the likeliest tokens that together have this much probability. 1 is off."
    ),
    "rollout.min_p": Key(0.0, rules.DECAY).describe(
        "Sample only from tokens whose probability is at least this share of the likeliest token's. 0 is off."
    ),
    "rollout.logits_processor": Key("", Rule("file.py:function", lambda x: not x or ":" in x)).describe(
        "A pure JAX function of `(logits, previous_token, position)` that returns new logits. Both sampling and "
        "training apply it."
    ),
    "rollout.stop": Key("", rules.STOPS).describe(
        "A stop string, or a JSON list of them. A completion or a turn ends with the token that completes one."
    ),
    "rollout.ignore_eos": Key(False).describe("Keep sampling a training completion past the model's stop tokens."),
    "rollout.cache_tokens": Key(65536, at_least(1), may_change=True).describe(
        "The most tokens in the JAX sampler's KV cache, for each data shard. It always has room for one whole sequence."
    ),
    "rollout.gather_weights": Key(True, may_change=True).describe(
        "The JAX sampler gathers FSDP's shards of the weights once, before it decodes. False gathers them for each "
        "token, which is slower but takes less memory."
    ),
    "rollout.urls": Key("", may_change=True).describe(
        "Comma-separated addresses of vLLM servers. Without these or rollout.urls_file, the run starts a local server."
    ),
    "rollout.urls_file": Key("", may_change=True).describe(
        "A file that lists more servers, one on each line. The run keeps reading it, so servers can come and go."
    ),
    "rollout.stall_seconds": Key(120.0, rules.POSITIVE, may_change=True).describe(
        "A server that makes no progress for this long is left out until it works again."
    ),
    "rollout.wait_seconds": Key(300.0, rules.POSITIVE, may_change=True).describe(
        "How long the run waits while no server works, at its start or later."
    ),
    "rollout.logprob_tolerance": Key(0.1, rules.POSITIVE, may_change=True).describe(
        "The run refuses to start if a server's logprobs differ from the trainer's by more than this on average."
    ),
    "rollout.server_gpus": Key(1, at_least(1), may_change=True).describe(
        "The number of GPUs for the local vLLM server, which takes the last visible ones and is tensor parallel."
    ),
    "rollout.server_memory": Key(0.0, Rule("from 0 to 0.8", lambda x: 0 <= x <= 0.8), may_change=True).describe(
        "The share of the trainer's GPUs' memory that the local vLLM server takes, or 0 to give it GPUs of its own."
    ),
    "rollout.snapshot_gb": Key(0.0, at_least(0), may_change=True).describe(
        "The GiB of host memory for the copies of the weights that are sent to vLLM. Any more goes to a file in "
        "TMPDIR. 0 allows a third of the host's memory."
    ),
    "rollout.server_python": Key("", may_change=True).describe(
        "The Python interpreter that runs the local vLLM server, which by default is the trainer's."
    ),
    "rollout.server_flags": Key("", rules.WORDS, may_change=True).describe(
        "More command-line flags for the local vLLM server."
    ),
    "env.name": Key("").describe(
        "The environment: a built-in name, `file.py:Class` or an OpenEnv URL. List more as `NAME=ENVIRONMENT`, with "
        "commas, and each row can choose one by name."
    ),
    "env.tools": Key("").describe(
        "The tools of every episode: comma-separated built-in names, `file.py:function` or `file.py:Class`."
    ),
    "env.arguments": Key("", rules.JSON_OBJECT).describe(
        "Keyword arguments for each environment's constructor and `reset`. A row's own arguments take priority."
    ),
    "env.parser": Key("auto", one_of("auto", *_PARSERS, or_function=True)).describe(
        "The format of the model's tool calls. `auto` finds it from the chat template."
    ),
    "env.combine": Key("sum", one_of("sum", "last")).describe(
        "How the turns' rewards make the environment's reward: their sum, or only the last. It is added to those of "
        "reward.functions."
    ),
    "env.error_reward": Key(_ENV.error_reward).describe(
        "The reward for a tool call or step that is malformed, fails or hits a limit."
    ),
    "env.max_turns": Key(ENV_TURNS, at_least(1)).describe(
        f"The most completions in an episode. With an agent the default is {AGENT_TURNS}."
    ),
    "env.turn_tokens": Key(_ENV.turn_tokens, at_least(0)).describe(
        "The most tokens in one turn's completion. 0 allows all that is left of rollout.max_new_tokens."
    ),
    "env.observation_tokens": Key(_ENV.observation_tokens, at_least(1)).describe(
        "The most tokens in an observation. A longer one has its middle cut out."
    ),
    "env.timeout_seconds": Key(_ENV.timeout_seconds, rules.POSITIVE, may_change=True).describe(
        "The time limit of one call of `reset` or `step`."
    ),
    "env.episode_seconds": Key(_ENV.episode_seconds, rules.POSITIVE, may_change=True).describe(
        "An episode ends once its environments or its agent have taken this long."
    ),
    "env.concurrency": Key(_ENV.concurrency, at_least(1), may_change=True).describe(
        f"How many of a batch's episodes run at once. With agent.command the default is {_PROGRAMS_AT_ONCE}."
    ),
    "env.reuse": Key(_ENV.reuse, may_change=True).describe(
        "Keep each environment instance and `reset` it for later episodes. Instances are closed when the run ends."
    ),
    "env.max_failures": Key(_ENV.max_failures, rules.FRACTION, may_change=True).describe(
        "The run stops if an environment or agent raises or times out in more than this share of a batch's episodes."
    ),
    "agent.function": Key("").describe(
        "Your own agent, as `file.py:function`. It is called with each row and a client for the policy."
    ),
    "agent.command": Key("", rules.WORDS).describe(
        "A program to run as the agent, once for each episode. It gets the row on standard input, and the policy's "
        "endpoint in OPENAI_BASE_URL and OPENAI_API_KEY."
    ),
    "agent.host": Key("127.0.0.1", rules.NOT_EMPTY, may_change=True).describe(
        "The address on which the policy's endpoint listens for agents."
    ),
    "agent.port": Key(0, at_least(0), may_change=True).describe("The port of that endpoint. 0 picks a free one."),
    "sandbox.backend": Key(_SANDBOX.backend, one_of("auto", *BACKENDS), may_change=True).describe(
        "The sandbox that runs code which the model wrote. `auto` is the first of the others that is installed."
    ),
    "sandbox.image": Key(_SANDBOX.image, rules.NOT_EMPTY, may_change=True).describe(
        "The container image for podman and docker. It needs python3 and bash."
    ),
    "sandbox.seconds": Key(_SANDBOX.seconds, rules.POSITIVE, may_change=True).describe(
        "The time limit of one command in a sandbox."
    ),
    "sandbox.memory_mb": Key(_SANDBOX.memory_mb, at_least(1), may_change=True).describe(
        "The memory limit of a sandbox."
    ),
    "sandbox.processes": Key(_SANDBOX.processes, at_least(1), may_change=True).describe(
        "The most processes and threads in a sandbox."
    ),
    "sandbox.disk_mb": Key(_SANDBOX.disk_mb, at_least(1), may_change=True).describe(
        "The size of each folder that a sandbox can write to."
    ),
    "sandbox.output_bytes": Key(_SANDBOX.output_bytes, at_least(1)).describe("The most that one command may print."),
    "reward.functions": Key("last_number").describe(
        "The rewards, separated by commas: built-in names, `file.py:function`, `module:function`, servers' URLs or "
        "reward models. `SOURCE=REWARD` scores only the rows with that data_source."
    ),
    "reward.weights": Key("").describe(
        "Comma-separated weights, one for each of reward.functions. By default each is 1."
    ),
    "reward.after_think": Key("auto", one_of("auto", True, False)).describe(
        "Whether built-in graders read only the text after `</think>`. `auto` does so if a `<think>` block was "
        "opened. True always does, so a completion without one is wrong. False reads the whole completion."
    ),
    "reward.overlong_tokens": Key(0, at_least(0)).describe(
        "The built-in reward `overlong` falls from 0 to -1 over this many tokens before rollout.max_new_tokens. 0 is "
        "a quarter of that limit."
    ),
    "reward.timeout_seconds": Key(180.0, rules.POSITIVE, may_change=True).describe(
        "The time limit of one call of a reward. After calls have timed out, the rest of the batch gets less time."
    ),
    "reward.max_failures": Key(0.5, rules.FRACTION, may_change=True).describe(
        "The run stops if a reward fails or times out for more than this share of a batch."
    ),
    "reward.isolation": Key("auto", one_of("auto", "process", "none"), may_change=True).describe(
        "Whether your reward functions run in worker processes. With `auto`, those that are named by a file or an "
        "installed module do."
    ),
    "reward.workers": Key(0, at_least(0), may_change=True).describe(
        "The most worker processes for each reward. 0 is one for each core, but at least 2 and at most 16."
    ),
    "reward.concurrency": Key(64, at_least(1), may_change=True).describe(
        "The most calls at once to a reward server, a judge or an async function."
    ),
    "judge.url": Key("", may_change=True).describe(
        "The OpenAI-compatible endpoint of the model that the rewards `judge` and `rubrics` ask. Separate several "
        "with vertical bars. Put its key in JUDGE_API_KEY."
    ),
    "judge.model": Key("").describe("The name of the judge's model at that endpoint."),
    "judge.criteria": Key("").describe(
        "What the judge scores, in words that continue `Score from 0 to 10`. By default it is whether the completion "
        "is correct and complete."
    ),
    "judge.max_tokens": Key(1024, at_least(16), may_change=True).describe("The most tokens in the judge's reply."),
    "judge.new_rubrics": Key(0, at_least(0)).describe(
        "How many more rubrics the judge writes for each training group, to tell its completions apart."
    ),
    "loss.type": Key("grpo", one_of(*itertools.chain(*LOSS_TYPES.values()), or_function=True)).describe(
        "The variant of the method's loss. It sets the defaults of the other loss keys. You can also name a loss "
        "function of your own."
    ),
    "loss.advantage": Key(_GRPO.advantage, one_of(*ADVANTAGES, or_function=True)).describe(
        "How rewards become advantages. `gae` trains a critic. `none` ignores the rewards, for a run that learns only "
        "from a teacher."
    ),
    "loss.surrogate": Key(_GRPO.surrogate, one_of(*CHOICES["surrogate"])).describe(
        "The policy gradient's objective: PPO's clipped ratio, or CISPO's clipped importance weight."
    ),
    "loss.ratio": Key(_GRPO.ratio, one_of(*CHOICES["ratio"])).describe(
        "Whether the importance ratio is each token's own, or comes from the mean or the sum of its sequence's "
        "log-ratios."
    ),
    "loss.clip_low": Key(_GRPO.clip_low, rules.FRACTION).describe("The ratio is clipped below at 1 - clip_low."),
    "loss.clip_high": Key(_GRPO.clip_high, at_least(0)).describe("The ratio is clipped above at 1 + clip_high."),
    "loss.dual_clip": Key(_GRPO.dual_clip, Rule("0, or above 1", lambda x: x == 0 or x > 1)).describe(
        "The largest ratio that counts where the advantage is negative, or 0 for no limit."
    ),
    "loss.beta": Key(_GRPO.beta, at_least(0)).describe(
        "The weight of the KL penalty, which at 0 needs no reference model. For dpo and kto it is their beta, and the "
        "default is 0.1."
    ),
    "loss.kl_estimator": Key(_GRPO.kl_estimator, one_of(*CHOICES["kl_estimator"])).describe(
        "How the KL is estimated at each token. With loss.kl_in=reward the default is `k1`."
    ),
    "loss.kl_in": Key(_GRPO.kl_in, one_of(*CHOICES["kl_in"])).describe(
        "Whether the KL penalty is added to the loss or subtracted from the reward."
    ),
    "loss.kl_times_ratio": Key(_GRPO.kl_times_ratio).describe(
        "Multiply the KL in the loss by the token's ratio, which gives the gradient of KL(policy, reference)."
    ),
    "loss.entropy_bonus": Key(_GRPO.entropy_bonus, at_least(0)).describe(
        "The weight of the entropy, which is subtracted from the loss."
    ),
    "loss.reduction": Key(_GRPO.reduction, one_of(*CHOICES["reduction"])).describe(
        "How the tokens' losses become one number: `token` is their mean, `sequence` is the mean of each completion's "
        "mean, and `constant` is their sum divided by the number of completions and by a constant length."
    ),
    "loss.correction": Key(_GRPO.correction, one_of(*CHOICES["correction"])).describe(
        "Importance weights that correct for the difference between the sampler and the trainer. With vLLM or "
        "rollout.max_lag the default is `token_truncate`."
    ),
    "loss.correction_floor": Key(_GRPO.correction_floor, rules.FRACTION).describe(
        "A correction weight below this is raised to it, or masked."
    ),
    "loss.correction_cap": Key(_GRPO.correction_cap, at_least(1)).describe(
        "A correction weight above this is lowered to it, or masked."
    ),
    "loss.dppo_mask": Key(_GRPO.dppo_mask, one_of(*CHOICES["dppo_mask"])).describe(
        "DPPO: mask tokens whose probability has moved too far from the sampler's, as measured by this divergence."
    ),
    "loss.dppo_delta": Key(_GRPO.dppo_delta, rules.POSITIVE).describe(
        "The divergence above which DPPO masks a token. With loss.dppo_mask=kl the default is 0.05."
    ),
    "loss.score_centering": Key(_GRPO.score_centering, at_least(0)).describe(
        "How many of the sampler's likeliest tokens score centering uses, such as 8, or 0 for off. Score centering "
        "cancels the drift that a difference between the sampler and the trainer causes."
    ),
    "loss.constant_length": Key(0, at_least(0)).describe(
        "The length that loss.reduction=constant divides by. 0 is rollout.max_new_tokens."
    ),
    "loss.kl_target": Key(0.0, at_least(0)).describe(
        "With loss.kl_in=reward: adapt loss.beta to keep each episode's summed KL near this value. 0 is off."
    ),
    "loss.kl_horizon": Key(10_000, at_least(1)).describe(
        "How slowly loss.kl_target adapts loss.beta: by about a fifth at most over this many episodes."
    ),
    "loss.balance_weight": Key(0.0, at_least(0)).describe(
        "The weight of the load-balancing loss of a mixture of experts, in any method."
    ),
    "loss.mask_truncated": Key(False).describe(
        "Leave completions that reach rollout.max_new_tokens without stopping out of the loss."
    ),
    "loss.keep_reference": Key(False).describe(
        "Compute the reference's logprobs even when loss.beta is 0, for the `kl` metric or your own loss."
    ),
    "loss.label_smoothing": Key(0.0, Rule("at least 0 and below 0.5", lambda x: 0 <= x < 0.5)).describe(
        f"The share of pairs that are assumed to be labelled wrongly, for {', '.join(SMOOTHED)}."
    ),
    "loss.simpo_gamma": Key(0.5, at_least(0)).describe(
        "For simpo: the target margin between the chosen and the rejected completion."
    ),
    "loss.sft_weight": Key(0.0, at_least(0)).describe(
        "For dpo and distill: the weight of an added SFT loss on the chosen completion. For orpo and cpo the default "
        "is 1."
    ),
    "loss.sft_on_prompt": Key(False).describe(
        "For dpo: the added SFT loss covers the prompt too. For orpo the default is True, as in TRL."
    ),
    "loss.desirable_weight": Key(1.0, at_least(0)).describe("For kto: the weight of a desirable completion's loss."),
    "loss.undesirable_weight": Key(1.0, at_least(0)).describe(
        "For kto: the weight of an undesirable completion's loss."
    ),
    "loss.temperature": Key(1.0, rules.POSITIVE).describe(
        "For distill: the temperature that divides both models' logits."
    ),
    "loss.center_weight": Key(0.0, at_least(0)).describe(
        "For bradley_terry: the weight of a penalty that keeps scores near 0, the squared sum of a pair's scores."
    ),
    "optimizer.name": Key("adamw", one_of("adamw", "sgd", "muon", or_function=True)).describe(
        "The optimizer. `sgd` has no momentum. You can also name an optax transformation, or a function of "
        "`learning_rate` that returns one."
    ),
    "optimizer.learning_rate": Key(1e-6, at_least(0)).describe("The peak learning rate."),
    "optimizer.schedule": Key("constant", one_of("constant", "warmup_constant", "cosine", "linear")).describe(
        "The learning rate's schedule. All but `constant` begin with the warm-up. `cosine` and `linear` then decay to "
        "0 after the last step."
    ),
    "optimizer.warmup_steps": Key(0, at_least(0)).describe("The number of steps of linear warm-up."),
    "optimizer.weight_decay": Key(0.0, at_least(0)).describe(
        "Decoupled weight decay, which applies to everything but norms and biases."
    ),
    "optimizer.clip_norm": Key(1.0, at_least(0)).describe("Gradients are clipped to this global norm. 0 is off."),
    "optimizer.b1": Key(0.9, rules.DECAY).describe("Adam's beta 1, the decay of the gradient's mean."),
    "optimizer.b2": Key(0.999, rules.DECAY).describe("Adam's beta 2, the decay of the squared gradient's mean."),
    "optimizer.eps": Key(1e-8, rules.POSITIVE).describe("Adam's epsilon."),
    "mesh.data": Key(1, rules.AXIS, may_change=True).describe(
        "Data parallelism: how many ways the batch is split, each with its own copy of the weights. One mesh axis may "
        "be -1, which gives it the remaining devices."
    ),
    "mesh.fsdp": Key(-1, rules.AXIS, may_change=True).describe(
        "FSDP: how many ways the batch, the weights and the optimizer's state are all split. If another axis is -1, "
        "the default is 1."
    ),
    "mesh.tensor": Key(1, rules.AXIS, may_change=True).describe(
        "Tensor parallelism: how many ways attention heads, MLPs and the vocabulary are split."
    ),
    "mesh.context": Key(1, rules.AXIS, may_change=True).describe(
        "Context parallelism: how many ways a micro-batch's tokens are split. Inside attention these devices split "
        "the heads."
    ),
    "mesh.expert": Key(1, rules.AXIS, may_change=True).describe(
        "Expert parallelism: how many ways a mixture's experts are split. For everything else this axis acts as "
        "mesh.fsdp."
    ),
    "hosts.timeout_seconds": Key(60, at_least(10), may_change=True).describe(
        "A host that is silent for this long counts as dead. The other hosts exit, and its lock on the run's folder "
        "expires."
    ),
    "checkpoint.every": Key(50, at_least(0), may_change=True).describe(
        "The number of steps between checkpoints. 0 saves only at the end."
    ),
    "checkpoint.minutes": Key(0.0, at_least(0), may_change=True).describe(
        "Also save once this many minutes have passed since the last checkpoint. 0 is off."
    ),
    "checkpoint.keep": Key(2, at_least(1), may_change=True).describe("How many of the newest checkpoints to keep."),
    "checkpoint.keep_every": Key(0, at_least(0), may_change=True).describe(
        "Also save every step that is a multiple of this, and never delete it. 0 is off."
    ),
    "checkpoint.keep_best": Key(False, may_change=True).describe(
        "Also save and keep the step with the highest eval/reward, or the lowest eval/loss."
    ),
    "checkpoint.fork": Key("", may_change=True).describe(
        "Start a new run from another's checkpoint, with its weights, optimizer state, position in the data and "
        "reference. Write `RUN/STEP`, `RUN/best`, or `RUN` for its newest step."
    ),
    "eval.every": Key(50, at_least(0), may_change=True).describe(
        "The number of steps between evaluations. 0 evaluates only at the start and the end."
    ),
    "eval.temperature": Key(0.0, at_least(0), may_change=True).describe(
        "The sampling temperature of evaluation, where 0 is greedy. Evaluation uses no top-k, top-p or min-p."
    ),
    "eval.max_new_tokens": Key(0, at_least(0), may_change=True).describe(
        "The most tokens in an evaluation's completion. 0 is rollout.max_new_tokens."
    ),
    "eval.samples": Key(1, at_least(1), may_change=True).describe(
        "The number of completions for each evaluation prompt."
    ),
    "eval.pass_reward": Key("", rules.NUMBER, may_change=True).describe(
        "The lowest reward that counts as a pass in eval/pass@k. Without it, pass@k is reported only for rewards that "
        "say right or wrong."
    ),
    "eval.max_rows": Key(0, at_least(0), may_change=True).describe(
        "Use only this many rows from the start of each evaluation set. 0 uses all of them."
    ),
    "export.dtype": Key("auto", one_of("auto", "float32", "bfloat16"), may_change=True).describe(
        "The type of the exported weights. `auto` is bfloat16 if the model is both stored and computed in bfloat16, "
        "and otherwise float32."
    ),
    "log.loggers": Key("", may_change=True).describe(
        "Where metrics go besides metrics.jsonl: a comma-separated list of `tensorboard`, `wandb` or "
        "`file.py:function`."
    ),
    "log.wandb_project": Key("jaxrl_llm", rules.NOT_EMPTY, may_change=True).describe("The Weights & Biases project."),
    "log.rollout_groups": Key(-1, at_least(-1), may_change=True).describe(
        "How many of each step's groups are written to rollouts/. -1 writes all of them."
    ),
    "log.profile": Key("", rules.STEPS, may_change=True).describe(
        "The steps of which a jax.profiler trace is written to profile/."
    ),
    "log.samples": Key(2, at_least(0), may_change=True).describe("How many completions the progress display shows."),
}


def _first_loss_type(default: str, method: str) -> str:
    return LOSS_TYPES.get(method, [default])[0]


def _from_preset(option: str, default: Any, method: str, loss_type: str) -> Any:
    if method == "online" and loss_type not in ONLINE_PAIRS:
        return getattr(PRESETS.get(loss_type, _GRPO), option, default)
    return (OFFLINE_DEFAULTS.get(method, {}) | OFFLINE_DEFAULTS.get(loss_type, {})).get(option, default)


def _estimator_for(default: str, kl_in: str) -> str:
    return "k1" if kl_in == "reward" else default


def _delta_for(default: float, divergence: str) -> float:
    return 0.05 if divergence == "kl" else default


def _correct_off_policy(default: str, backend: str, max_lag: int) -> str:
    return "token_truncate" if backend == "vllm" or max_lag else default


def _remaining_devices(_: int, *other_axes: int) -> int:
    return 1 if -1 in other_axes else -1


def _if_any(value: int, default: int, *sources: str) -> int:
    return value if any(sources) else default


def default_config() -> ConfigDict:
    values = {name: derived(key.default) for name, key in SCHEMA.items()}
    values |= {name: Text(name, values[name]) for name, key in SCHEMA.items() if isinstance(key.default, str)}
    values["reward.after_think"] = derived(FieldReference("auto", field_type=object))  # or a bool

    def derive(name: str, function: Callable[..., Any], *sources: str) -> None:
        """Until the key is set, it reads as `function(its default, *the current values of sources)`."""
        values[name] = derived(SCHEMA[name].default, function, *(values[key] for key in sources))

    derive("loss.type", _first_loss_type, "method")
    for option in (*dataclasses.asdict(_GRPO), "sft_weight", "sft_on_prompt"):
        derive(f"loss.{option}", functools.partial(_from_preset, option), "method", "loss.type")
    derive("loss.kl_estimator", _estimator_for, "loss.kl_in")
    derive("loss.dppo_delta", _delta_for, "loss.dppo_mask")
    derive("loss.correction", _correct_off_policy, "rollout.backend", "rollout.max_lag")
    derive("mesh.fsdp", _remaining_devices, "mesh.data", "mesh.tensor", "mesh.context", "mesh.expert")
    derive("env.max_turns", functools.partial(_if_any, AGENT_TURNS), "agent.function", "agent.command")
    derive("env.concurrency", functools.partial(_if_any, _PROGRAMS_AT_ONCE), "agent.command")
    values["batch.grow"] = until_set(values["batch.micro_tokens"])

    config = ConfigDict()
    for name, value in values.items():
        section, _, field = name.rpartition(".")
        if section and section not in config:
            config[section] = ConfigDict()
        (config[section] if section else config)[field] = value
    return config.lock()
