"""Every key: its default, its help, the values it takes, and whether it may change when a run resumes."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Callable
from typing import Any

from ml_collections import ConfigDict, FieldReference

from jaxrl_llm.choices import ADVANTAGES, CHOICES, PRESETS, PROJECTIONS, SMOOTHED
from jaxrl_llm.config.defaults import derived, until_set
from jaxrl_llm.config.keys import (
    AXIS,
    DECAY,
    FRACTION,
    GIVEN,
    JSON_OBJECT,
    POSITIVE,
    WORDS,
    Key,
    Rule,
    Text,
    are_projections,
    at_least,
    is_date,
    is_encoding,
    is_number,
    is_template,
    one_of,
    some_of,
    split_list,
    split_stops,
)
from jaxrl_llm.config.methods import LOSS_TYPES, OFFLINE_DEFAULTS, ONLINE_PAIRS
from jaxrl_llm.envs.interface import AGENT_TURNS, ENV_TURNS, EnvConfig
from jaxrl_llm.sandbox.settings import BACKENDS, Settings

_GRPO, _ENV, _SANDBOX = PRESETS["grpo"], EnvConfig(), Settings()

USUAL_MICRO_TOKENS = 4096  # wherever none is set or chosen
AGENT_LIMITS = [
    f"env.{x}" for x in ("max_turns", "turn_tokens", "episode_seconds", "concurrency", "max_failures", "parser")
]
_PROGRAMS_AT_ONCE = 16

SCHEMA = {
    "workdir": Key(
        "runs/default",
        "The run's folder or URL. The same command again resumes from its newest checkpoint.",
        GIVEN,
        may_change=True,
    ),
    "method": Key(
        "online",
        "online learns from its own completions and their rewards, and the others from the rows. Or your own Method.",
        one_of(*LOSS_TYPES, or_function=True),
    ),
    "method_options": Key("", "For the function that makes your own method: its arguments.", JSON_OBJECT),
    "seed": Key(
        0,
        "Seeds the order of the data, every sampled token, and a new adapter or head.",
        Rule("from 0 to 2^31 - 1", lambda x: 0 <= x < 2**31),
    ),
    "steps": Key(100, "Batches to train on. A larger value extends a finished run.", at_least(0), may_change=True),
    "model.name": Key(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "A Hugging Face hub id (ID or ID@REVISION), folder or URL: a model, or a PEFT adapter that names one.",
        GIVEN,
    ),
    "model.adapter": Key("", "A PEFT adapter on model.name. It is trained on if lora.rank is set, and else merged in."),
    "model.dtype": Key(
        "auto",
        "The compute type; auto is bfloat16 where the device has it. Weights stay float32.",
        one_of("auto", "float32", "bfloat16"),
    ),
    "model.remat": Key(
        "auto",
        "What the backward pass recomputes: nothing, all but the matmuls' results, all but attention's output, "
        "or whole layers. auto chooses for the device and the model; on a CPU matmuls, or with LoRA attention.",
        one_of("none", "matmuls", "attention", "full", "auto"),
        may_change=True,
    ),
    "model.attention": Key(
        "auto",
        "The attention kernel; auto is splash on a TPU, mosaic on Hopper, triton on other GPUs from Ampere on, or xla.",
        one_of("auto", "xla", "splash", "triton", "mosaic"),
        may_change=True,
    ),
    "model.experts": Key(
        "auto",
        "The experts' kernel; auto is ragged_dot on a TPU, triton on a GPU from Ampere on, and xla elsewhere.",
        one_of("auto", "xla"),
        may_change=True,
    ),
    "model.router_replay": Key(False, "Train each token through the experts that the sampler chose for it."),
    "memory.budget_gb": Key(
        0.0,
        "GiB of each device that model.remat=auto and batch.micro_tokens=0 may plan for; 0 is all of it.",
        at_least(0),
        may_change=True,
    ),
    "memory.offload": Key(
        "",
        "Comma-separated: what is kept in the hosts' memory, and copied to the devices as it is used.",
        some_of("optimizer", "reference", "teacher", "reward", "critic"),
        may_change=True,
    ),
    "memory.accumulate_dtype": Key(
        "float32",
        "The type that gradients are summed in over micro-batches. bfloat16 halves their memory, and rounds.",
        one_of("float32", "bfloat16"),
        may_change=True,
    ),
    "lora.rank": Key(0, "The rank of the adapter that is trained; 0 trains every weight.", at_least(0)),
    "lora.alpha": Key(0.0, "The adapter is scaled by alpha / rank; 0 is the rank.", at_least(0)),
    "lora.targets": Key(
        "all",
        "The projections that get an adapter, of those that the model has.",
        Rule(f"all, or some of {', '.join(PROJECTIONS)}", are_projections),
    ),
    "lora.base_bits": Key(0, "QLoRA: hold the frozen projections in int8 or NF4; 0 is off.", one_of(0, 4, 8)),
    "reference.name": Key("", "The reference: a hub id, a folder or RUN/STEP. Empty is the start model."),
    "reference.cache": Key(
        "",
        "Offline: a folder for the reference's logprobs. They are computed first, and the reference is not kept.",
        may_change=True,
    ),
    "teacher.name": Key(
        "",
        "A hub id, a folder or RUN/STEP, with the policy's tokenizer. Online also a vLLM server's URL, or policy for "
        "the policy itself; more, as SOURCE=ENTRY, each teach that data_source.",
    ),
    "teacher.hint": Key(
        "",
        "Online: added to the prompt that the teacher reads, such as `The answer is {answer}.`",
        Rule("text with any {column} fields, and other braces doubled", lambda x: is_template(x + "{}")),
    ),
    "teacher.loss": Key(
        "sampled",
        "Online: KL(policy, teacher) from the sampled token, or either KL over the whole vocabulary.",
        one_of("sampled", *LOSS_TYPES["distill"]),
    ),
    "teacher.weight": Key(1.0, "Online: the weight of that loss, beside the one from the rewards.", POSITIVE),
    "critic.name": Key(
        "", "What the critic starts from: a language model, a reward model or RUN/STEP. Empty is the start model."
    ),
    "critic.devices": Key(
        0,
        "Devices that only the critic has, where it trains while the policy does; 0 shares the policy's, in turn.",
        at_least(0),
        may_change=True,
    ),
    "critic.learning_rate": Key(1e-5, "Its peak. The other optimizer keys apply to both networks.", at_least(0)),
    "critic.warmup_steps": Key(0, "The first steps, which train only the critic.", at_least(0)),
    "critic.gamma": Key(1.0, "The discount for each sampled token.", FRACTION),
    "critic.gae_lambda": Key(0.95, "From trusting the critic, at 0, to only the rewards, at 1.", FRACTION),
    "critic.whiten": Key(True, "Standardise the advantages over the step's tokens."),
    "critic.value_clip": Key(0.2, "How far from a step's first values the loss pulls; 0 is off.", at_least(0)),
    "data.train": Key(
        "largest", "Comma-separated files, globs, folders, URLs, hub ids (ID:SUBSET:SPLIT) or built-in tasks.", GIVEN
    ),
    "data.amounts": Key(
        "",
        "How much of each source: 0.5 or 2.0 times its rows, or 500 of them. Empty is all of each.",
        Rule(
            "comma-separated numbers", lambda x: all(re.fullmatch(r"\d{1,9}(\.\d*)?|\.\d+", n) for n in split_list(x))
        ),
    ),
    "data.eval": Key(
        "auto",
        "As data.train; NAME=SOURCE names a set. Empty is none; auto is a built-in task's own, or else none.",
    ),
    "data.held_out": Key(0.0, "Evaluate on this share of data.train, or from 1 this many rows; 0 is off.", at_least(0)),
    "data.columns": Key(
        "",
        "Which of the rows' fields stand for ours, such as `question=input,answer=extra_info.gold`. `system=` is none.",
        Rule("comma-separated OURS=THEIRS", lambda x: all(re.fullmatch(r"\w+\s*=.*", item) for item in split_list(x))),
    ),
    "data.encoding": Key(
        "",
        "Of text files. Such as utf-16 or cp1252; empty is UTF-8.",
        Rule("a codec's name", is_encoding),
        may_change=True,
    ),
    "data.as_chat": Key(False, "Make a prompt that is a string a user's message."),
    "data.system_prompt": Key("", "Begins every chat, in place of a row's own. A string prompt becomes a chat."),
    "data.chat_template": Key("", "Jinja text, or a file of it, in place of the model's. The export gets it too."),
    "data.chat_template_kwargs": Key(
        "",
        'For the template, such as `{"enable_thinking": false}`. A row\'s own come first.',
        JSON_OBJECT,
    ),
    "data.date": Key(
        "",
        "Today, for a chat template that writes the date. Empty is the day that the run began.",
        Rule("a date such as 2026-01-31", is_date),
        may_change=True,
    ),
    "data.shuffle": Key(True, "Shuffle the training rows, anew for each epoch."),
    "data.max_prompt_tokens": Key(
        -1,
        "Rows with a longer prompt are dropped and counted. -1 is the context less the completion; 0 is no limit.",
        at_least(-1),
    ),
    "data.max_tokens": Key(
        -1,
        "Offline: rows with a longer prompt and completion are dropped and counted. -1 is the context; 0 is no limit.",
        at_least(-1),
    ),
    "data.max_dropped": Key(
        0.05,
        "A run doesn't start if it would drop more than this share of its rows, besides those over a limit you set.",
        FRACTION,
        may_change=True,
    ),
    "data.template": Key(
        "",
        "A row's prompt, such as `Q: {question} A:`. For sft and distill its text, whose last field is the completion.",
        Rule("text with {column} fields or {}, and other braces doubled", is_template),
    ),
    "data.step_separator": Key("\n", "Ends each step for a process reward model.", Rule("not empty", bool)),
    "batch.size": Key(4, "Prompts, pairs or rows in a step.", at_least(1)),
    "batch.micro_tokens": Key(
        0,
        "Tokens in a micro-batch, for each data shard. Changes memory and speed, not the update. "
        f"0 chooses for the device and the model, and is {USUAL_MICRO_TOKENS} on a CPU.",
        at_least(0),
        may_change=True,
    ),
    "batch.grow": Key(
        True,
        "A sequence over batch.micro_tokens gets a larger micro-batch, and no error. False by default if you set that.",
        may_change=True,
    ),
    "batch.minibatches": Key(1, "Updates in one pass over a step's groups.", at_least(1)),
    "batch.epochs": Key(1, "Passes over a step's groups.", at_least(1)),
    "rollout.backend": Key("jax", "The built-in sampler, or vLLM servers.", one_of("jax", "vllm")),
    "rollout.max_lag": Key(0, "How many steps sampling runs ahead of training; 0 is on-policy.", at_least(0)),
    "rollout.in_flight": Key(
        False, "With vLLM and lag: running completions go on with new weights as soon as they exist."
    ),
    "rollout.max_refills": Key(
        0, "Dynamic sampling: how many times a step replaces groups whose rewards are all equal.", at_least(0)
    ),
    "rollout.curriculum": Key(
        0,
        "A row whose groups keep being tied is drawn as seldom as in one epoch of this many, such as 16; 0 is off.",
        Rule("0, or at least 2", lambda x: x == 0 or x > 1),
    ),
    "rollout.group_size": Key(8, "Replies sampled for each prompt.", at_least(1)),
    "rollout.max_new_tokens": Key(
        256, "The longest completion, or all of an episode's completions and observations.", at_least(1)
    ),
    "rollout.temperature": Key(1.0, "Used for sampling and for the trainer's logprobs alike.", POSITIVE),
    "rollout.top_k": Key(0, "Sample from only the k likeliest tokens; 0 is off.", at_least(0)),
    "rollout.top_p": Key(
        1.0,
        "Sample from only the likeliest tokens that hold this much probability; 1 is off.",
        Rule("above 0 and at most 1", lambda x: 0 < x <= 1),
    ),
    "rollout.min_p": Key(
        0.0,
        "Sample from only the tokens that are at least this share as likely as the likeliest; 0 is off.",
        DECAY,
    ),
    "rollout.logits_processor": Key(
        "",
        "A pure JAX function of (logits, previous_token, position), which sampling and training both apply.",
        Rule("file.py:function", lambda x: not x or ":" in x),
    ),
    "rollout.stop": Key(
        "",
        "A completion, or a turn, ends with the token that completes this string. Several are a JSON list.",
        Rule("a string, or a list of strings that aren't empty", lambda x: all(split_stops(x))),
    ),
    "rollout.ignore_eos": Key(False, "The model's stop tokens don't end a training completion."),
    "rollout.cache_tokens": Key(
        65536,
        "The most tokens in the JAX sampler's KV cache, for each data shard. It holds at least one whole sequence.",
        at_least(1),
        may_change=True,
    ),
    "rollout.gather_weights": Key(
        True,
        "Gather FSDP shards once for decoding. False gathers them for each token, in less memory.",
        may_change=True,
    ),
    "rollout.urls": Key(
        "", "Comma-separated vLLM servers. With none here and no file, the run starts its own.", may_change=True
    ),
    "rollout.urls_file": Key(
        "", "A file of more servers, one on a line. It is re-read as the run goes.", may_change=True
    ),
    "rollout.stall_seconds": Key(
        120.0, "A server that makes no progress for this long is left out until it works.", POSITIVE, may_change=True
    ),
    "rollout.wait_seconds": Key(
        300.0, "How long to wait while no server works, at the start or later.", POSITIVE, may_change=True
    ),
    "rollout.logprob_tolerance": Key(
        0.1,
        "The largest mean difference between a server's logprobs and the trainer's that the start accepts.",
        POSITIVE,
        may_change=True,
    ),
    "rollout.server_gpus": Key(
        1, "GPUs for the run's own server: the last visible ones, tensor parallel.", at_least(1), may_change=True
    ),
    "rollout.server_memory": Key(
        0.0,
        "The run's own server shares its GPUs with the trainer, and gets this much of their memory; 0 is off.",
        Rule("from 0 to 0.8", lambda x: 0 <= x <= 0.8),
        may_change=True,
    ),
    "rollout.snapshot_gb": Key(
        0.0,
        "GiB of host memory for the weights kept for vLLM; the rest goes to a file in TMPDIR. 0 is a third of it.",
        at_least(0),
        may_change=True,
    ),
    "rollout.server_python": Key(
        "", "The Python that runs the run's own server; empty is the trainer's.", may_change=True
    ),
    "rollout.server_flags": Key("", "More vLLM flags for the run's own server.", WORDS, may_change=True),
    "env.name": Key(
        "",
        "The environment: a built-in, file.py:Class or an OpenEnv URL. More, as NAME=ENTRY, are for rows to choose.",
    ),
    "env.tools": Key("", "Comma-separated tools for every episode: built-in names, file.py:function or file.py:Class."),
    "env.arguments": Key("", "For the environments' constructors and resets. A row's own come first.", JSON_OBJECT),
    "env.parser": Key(
        "auto",
        "Finds the tool calls in a completion; auto goes by the chat template.",
        one_of(
            *("auto", "hermes", "llama3", "qwen3_xml", "glm45", "deepseek_v3", "deepseek_v31"),
            *("olmo3", "gemma4", "harmony"),
            or_function=True,
        ),
    ),
    "env.combine": Key(
        "sum", "Which turns' rewards are added to those of reward.functions: all, or the last.", one_of("sum", "last")
    ),
    "env.error_reward": Key(_ENV.error_reward, "The reward of a call that is malformed, fails or hits a limit."),
    "env.max_turns": Key(ENV_TURNS, f"The most completions in an episode; {AGENT_TURNS} with an agent.", at_least(1)),
    "env.turn_tokens": Key(
        _ENV.turn_tokens, "The longest completion of an episode; 0 is all that is left.", at_least(0)
    ),
    "env.observation_tokens": Key(_ENV.observation_tokens, "A longer observation loses its middle.", at_least(1)),
    "env.timeout_seconds": Key(_ENV.timeout_seconds, "The deadline of one reset or step.", POSITIVE, may_change=True),
    "env.episode_seconds": Key(
        _ENV.episode_seconds,
        "An episode ends once its environments or its agent have taken this long.",
        POSITIVE,
        may_change=True,
    ),
    "env.concurrency": Key(
        _ENV.concurrency,
        f"A batch's episodes in play at once; {_PROGRAMS_AT_ONCE} with agent.command.",
        at_least(1),
        may_change=True,
    ),
    "env.reuse": Key(_ENV.reuse, "Reset instances for later episodes, and close them at the end.", may_change=True),
    "env.max_failures": Key(
        _ENV.max_failures,
        "The run stops when an environment or agent raises or is late in more than this share of a batch's episodes.",
        FRACTION,
        may_change=True,
    ),
    "agent.function": Key("", "Your own agent, as file.py:function. It gets each row, and a client for the policy."),
    "agent.command": Key("", "Or a program. It gets the row on its input, and OPENAI_BASE_URL and OPENAI_API_KEY."),
    "agent.host": Key("127.0.0.1", "The address that the agents' endpoint listens on.", GIVEN, may_change=True),
    "agent.port": Key(0, "Its port; 0 is any that is free.", at_least(0), may_change=True),
    "sandbox.backend": Key(
        _SANDBOX.backend,
        "What confines a model's code; auto is the first that is installed.",
        one_of("auto", *BACKENDS),
        may_change=True,
    ),
    "sandbox.image": Key(_SANDBOX.image, "For podman and docker. It needs python3 and bash.", GIVEN, may_change=True),
    "sandbox.seconds": Key(_SANDBOX.seconds, "The time limit of one command.", POSITIVE, may_change=True),
    "sandbox.memory_mb": Key(_SANDBOX.memory_mb, "The memory limit of a sandbox.", at_least(1), may_change=True),
    "sandbox.processes": Key(_SANDBOX.processes, "The most processes and threads.", at_least(1), may_change=True),
    "sandbox.disk_mb": Key(_SANDBOX.disk_mb, "The size of each writable folder.", at_least(1), may_change=True),
    "sandbox.output_bytes": Key(_SANDBOX.output_bytes, "The most that one command may print.", at_least(1)),
    "reward.functions": Key(
        "last_number",
        "Comma-separated: built-in names, file.py:function, module:function, servers' URLs, or reward models. "
        "SOURCE=ENTRY scores only that data_source.",
    ),
    "reward.weights": Key("", "Comma-separated, one for each function. Empty weighs each by 1."),
    "reward.after_think": Key(
        "auto",
        "Built-in graders read only what follows </think>: auto if a thought was opened, True always, False never.",
        one_of("auto", True, False),
    ),
    "reward.overlong_tokens": Key(
        0, "The reward overlong falls over this many tokens before the cap; 0 is a quarter of it.", at_least(0)
    ),
    "reward.timeout_seconds": Key(
        180.0, "The deadline of one call of a reward; shorter after late calls.", POSITIVE, may_change=True
    ),
    "reward.max_failures": Key(
        0.5,
        "The run stops when a reward fails or is late for more than this share of a batch.",
        FRACTION,
        may_change=True,
    ),
    "reward.isolation": Key(
        "auto",
        "Whether your functions run in worker processes; auto sends those named by a file or a library.",
        one_of("auto", "process", "none"),
        may_change=True,
    ),
    "reward.workers": Key(
        0, "The most processes for each reward; 0 is the cores, from 2 to 16.", at_least(0), may_change=True
    ),
    "reward.concurrency": Key(
        64, "Calls at once of a server, a judge or an async function.", at_least(1), may_change=True
    ),
    "judge.url": Key(
        "", "An OpenAI-compatible endpoint, or several joined by a bar. Its key is JUDGE_API_KEY.", may_change=True
    ),
    "judge.model": Key("", "The model to ask for."),
    "judge.criteria": Key(
        "", "Completes `Score from 0 to 10`. Empty asks whether the completion is correct and complete."
    ),
    "judge.max_tokens": Key(1024, "The longest verdict.", at_least(16), may_change=True),
    "judge.new_rubrics": Key(0, "Rubrics that the judge writes from each training group's completions.", at_least(0)),
    "loss.type": Key(
        "grpo",
        "One of the method's losses; it gives the keys below their defaults. A function is your own loss.",
        one_of(*itertools.chain(*LOSS_TYPES.values()), or_function=True),
    ),
    "loss.advantage": Key(
        _GRPO.advantage,
        "How rewards become advantages. gae trains a critic. With none a teacher is all that is learnt from.",
        one_of(*ADVANTAGES, or_function=True),
    ),
    "loss.surrogate": Key(
        _GRPO.surrogate, "PPO's clipped objective, or CISPO's clipped weight.", one_of(*CHOICES["surrogate"])
    ),
    "loss.ratio": Key(
        _GRPO.ratio, "Each token's own log-ratio, or its sequence's mean or sum.", one_of(*CHOICES["ratio"])
    ),
    "loss.clip_low": Key(_GRPO.clip_low, "The ratio is clipped below at 1 - clip_low.", FRACTION),
    "loss.clip_high": Key(_GRPO.clip_high, "The ratio is clipped above at 1 + clip_high.", at_least(0)),
    "loss.dual_clip": Key(
        _GRPO.dual_clip,
        "Caps the ratio where the advantage is negative; 0 is off.",
        Rule("0, or above 1", lambda x: x == 0 or x > 1),
    ),
    "loss.beta": Key(
        _GRPO.beta,
        "Online: the weight of the KL; at 0 no reference is loaded. For dpo and kto: their beta, 0.1 by default.",
        at_least(0),
    ),
    "loss.kl_estimator": Key(
        _GRPO.kl_estimator,
        "The per-token estimate of the KL. With kl_in=reward the default is k1.",
        one_of(*CHOICES["kl_estimator"]),
    ),
    "loss.kl_in": Key(
        _GRPO.kl_in, "Whether the KL is added to the loss or taken from the reward.", one_of(*CHOICES["kl_in"])
    ),
    "loss.kl_times_ratio": Key(
        _GRPO.kl_times_ratio,
        "Weigh the KL in the loss by the token's ratio, for the gradient of KL(policy, reference).",
    ),
    "loss.entropy_bonus": Key(_GRPO.entropy_bonus, "The weight of the entropy, subtracted from the loss.", at_least(0)),
    "loss.reduction": Key(
        _GRPO.reduction,
        "Divide by the scored tokens; or by the number of completions, and by each one's length or a constant.",
        one_of(*CHOICES["reduction"]),
    ),
    "loss.correction": Key(
        _GRPO.correction,
        "Importance weights from the sampler's logprobs. With vLLM or lag the default is token_truncate.",
        one_of(*CHOICES["correction"]),
    ),
    "loss.correction_floor": Key(_GRPO.correction_floor, "Smaller weights are raised to it, or masked.", FRACTION),
    "loss.correction_cap": Key(_GRPO.correction_cap, "Larger weights are lowered to it, or masked.", at_least(1)),
    "loss.dppo_mask": Key(
        _GRPO.dppo_mask,
        "Leave out a token that has moved too far from the sampler's probability, by this divergence.",
        one_of(*CHOICES["dppo_mask"]),
    ),
    "loss.dppo_delta": Key(_GRPO.dppo_delta, "How far that is. With kl the default is 0.05.", POSITIVE),
    "loss.score_centering": Key(
        _GRPO.score_centering,
        "Cancels the pull towards the sampler, from this many of its likeliest tokens, such as 8; 0 is off.",
        at_least(0),
    ),
    "loss.constant_length": Key(0, "The constant of that reduction; 0 is rollout.max_new_tokens.", at_least(0)),
    "loss.kl_target": Key(
        0.0, "With kl_in=reward, beta adapts to keep an episode's summed KL near this; 0 is off.", at_least(0)
    ),
    "loss.kl_horizon": Key(10_000, "The episodes over which beta may then change by a fifth.", at_least(1)),
    "loss.balance_weight": Key(0.0, "Of a mixture of experts' balance loss, in any method.", at_least(0)),
    "loss.mask_truncated": Key(False, "Leave completions that reach the cap without a stop token out of the loss."),
    "loss.keep_reference": Key(False, "Compute reference logprobs even at beta 0, for the kl metric or your own loss."),
    "loss.label_smoothing": Key(
        0.0,
        f"The share of pairs taken to be labelled wrongly, for {', '.join(SMOOTHED)}.",
        Rule("at least 0 and below 0.5", lambda x: 0 <= x < 0.5),
    ),
    "loss.simpo_gamma": Key(0.5, "The margin that simpo aims for.", at_least(0)),
    "loss.sft_weight": Key(
        0.0,
        "For dpo and distill: the weight of an SFT term on the chosen completion. 1 by default for orpo and cpo.",
        at_least(0),
    ),
    "loss.sft_on_prompt": Key(False, "For dpo: that term covers the prompt too. True by default for orpo, as in TRL."),
    "loss.desirable_weight": Key(1.0, "For kto: the weight of a good completion's loss.", at_least(0)),
    "loss.undesirable_weight": Key(1.0, "For kto: the weight of a bad completion's loss.", at_least(0)),
    "loss.temperature": Key(1.0, "For distill: divides both models' logits.", POSITIVE),
    "loss.center_weight": Key(0.0, "For bradley_terry: the weight of the squared sum of a pair's scores.", at_least(0)),
    "optimizer.name": Key(
        "adamw",
        "sgd has no momentum. Your own is an optax transformation, or a function of learning_rate that returns one.",
        one_of("adamw", "sgd", "muon", or_function=True),
    ),
    "optimizer.learning_rate": Key(1e-6, "The peak learning rate.", at_least(0)),
    "optimizer.schedule": Key(
        "constant",
        "All but constant begin with the warm-up. cosine and linear reach 0 after the last step.",
        one_of("constant", "warmup_constant", "cosine", "linear"),
    ),
    "optimizer.warmup_steps": Key(0, "Steps of linear warm-up.", at_least(0)),
    "optimizer.weight_decay": Key(0.0, "Decoupled decay, of everything but norms and biases.", at_least(0)),
    "optimizer.clip_norm": Key(1.0, "The largest global gradient norm; 0 is off.", at_least(0)),
    "optimizer.b1": Key(0.9, "Adam's decay of the mean.", DECAY),
    "optimizer.b2": Key(0.999, "Adam's decay of the variance.", DECAY),
    "optimizer.eps": Key(1e-8, "Adam's epsilon.", POSITIVE),
    "mesh.data": Key(
        1,
        "Devices that split the batch and each hold the weights. One axis may be -1: the remaining devices.",
        AXIS,
        may_change=True,
    ),
    "mesh.fsdp": Key(
        -1,
        "Devices that split the batch, the weights and the optimizer's state. 1 by default if another axis is -1.",
        AXIS,
        may_change=True,
    ),
    "mesh.tensor": Key(1, "Devices that split heads, MLPs and the vocabulary.", AXIS, may_change=True),
    "mesh.context": Key(1, "Devices that split a row's tokens, and in attention its heads.", AXIS, may_change=True),
    "mesh.expert": Key(
        1, "Devices that each hold some of a mixture's experts, and are otherwise fsdp's.", AXIS, may_change=True
    ),
    "hosts.timeout_seconds": Key(
        60,
        "A host that is silent for this long counts as dead: the others exit, and its lock on the run expires.",
        at_least(10),
        may_change=True,
    ),
    "checkpoint.every": Key(50, "Steps between checkpoints; 0 is only at the end.", at_least(0), may_change=True),
    "checkpoint.minutes": Key(
        0.0, "Also save when this long has passed since the last one; 0 is off.", at_least(0), may_change=True
    ),
    "checkpoint.keep": Key(2, "How many of the newest checkpoints to keep.", at_least(1), may_change=True),
    "checkpoint.keep_every": Key(
        0, "Also save and keep every step that is a multiple of this; 0 is off.", at_least(0), may_change=True
    ),
    "checkpoint.keep_best": Key(
        False, "Also save and keep the step with the highest eval/reward, or the lowest eval/loss.", may_change=True
    ),
    "checkpoint.fork": Key(
        "",
        "RUN/STEP, RUN/best, or RUN for its newest: start from its weights, optimizer, data position and reference.",
        may_change=True,
    ),
    "eval.every": Key(
        50, "Steps between evaluations; 0 is only at the start and the end.", at_least(0), may_change=True
    ),
    "eval.temperature": Key(
        0.0, "0 is greedy. Evaluation uses no top-k, top-p or min-p.", at_least(0), may_change=True
    ),
    "eval.max_new_tokens": Key(0, "The longest completion; 0 is rollout.max_new_tokens.", at_least(0), may_change=True),
    "eval.samples": Key(1, "Replies for each prompt.", at_least(1), may_change=True),
    "eval.pass_reward": Key(
        "",
        "The least reward that passes, for eval/pass@k. Without it, that is given only for verdicts of right or wrong.",
        Rule("a number", is_number),
        may_change=True,
    ),
    "eval.max_rows": Key(0, "Use only the first rows of each evaluation set; 0 is all.", at_least(0), may_change=True),
    "export.dtype": Key(
        "auto",
        "The exported weights' type; auto is bfloat16 if the model is stored and computed in that, else float32.",
        one_of("auto", "float32", "bfloat16"),
        may_change=True,
    ),
    "log.loggers": Key(
        "", "Comma-separated, beside metrics.jsonl: tensorboard, wandb, or file.py:function.", may_change=True
    ),
    "log.wandb_project": Key("jaxrl_llm", "The Weights & Biases project.", GIVEN, may_change=True),
    "log.rollout_groups": Key(
        -1, "Groups of each step to write to rollouts/; -1 is all.", at_least(-1), may_change=True
    ),
    "log.profile": Key(
        "",
        "Steps to capture a jax.profiler trace of, into profile/.",
        Rule("comma-separated step numbers", lambda x: all(map(str.isdecimal, split_list(x)))),
        may_change=True,
    ),
    "log.samples": Key(2, "Completions to show in the progress display.", at_least(0), may_change=True),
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
        """Until the key is set itself, it is `function(its default, *sources)`, whenever those are set."""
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
