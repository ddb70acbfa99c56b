"""One workload in TRL: its own generation, float32, micro-batches of a group or pair, no activation checkpointing."""

import argparse
import functools
import tempfile
import time
from collections.abc import Callable
from typing import Any

import datasets
import torch
import transformers
import trl
import workloads


class Steps(transformers.TrainerCallback):
    """Times each step, and then calls `after` with its number."""

    def __init__(self, after: Callable[[int], None]) -> None:
        self.after = after
        self.seconds: list[float] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.start = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds.append(time.perf_counter() - self.start)
        self.after(len(self.seconds))


@torch.no_grad()
def greedy_accuracy(model: Any, tokenizer: Any, rows: list[dict[str, Any]], workload: workloads.Workload) -> float:
    scores = []
    for start in range(0, len(rows), 64):
        batch = rows[start : start + 64]
        inputs = tokenizer.apply_chat_template(
            [row["prompt"] for row in batch], add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        ids = model.generate(**inputs, do_sample=False, max_new_tokens=workload.new_tokens, use_cache=True)
        texts = tokenizer.batch_decode(ids[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        scores += workload.reward([[{"content": text}] for text in texts], answer=[row["answer"] for row in batch])
    return sum(scores) / len(scores)


def episodes(turns: int, prompts: list[workloads.Messages], trainer: trl.GRPOTrainer) -> dict[str, Any]:
    """A `rollout_func`. Each turn is sampled by the method that TRL's own loop over tool calls uses."""
    tokenizer, mark = trainer.processing_class, "\0"
    render = functools.partial(tokenizer.apply_chat_template, add_generation_prompt=True, tokenize=False)
    encode = functools.partial(tokenizer.encode, add_special_tokens=False)
    exchange = [{"role": "assistant", "content": mark}, {"role": "user", "content": workloads.OBSERVATION}]
    observation = encode(render(prompts[0] + exchange).partition(mark)[2])
    prompt_ids, ids, masks = [encode(render(x)) for x in prompts], [[] for _ in prompts], [[] for _ in prompts]
    for turn in range(turns):
        seen = observation if turn else []
        contexts = [prompt + own + seen for prompt, own in zip(prompt_ids, ids, strict=True)]
        completions, *_ = trainer._generate_single_turn(contexts, None, {}, 1)
        for own, mask, completion in zip(ids, masks, completions, strict=True):
            own += seen + completion
            mask += [0] * len(seen) + [1] * len(completion)
    return {"prompt_ids": prompt_ids, "completion_ids": ids, "env_mask": masks, "logprobs": None}


def grpo(args: argparse.Namespace, shared: dict[str, Any], **arguments: Any) -> trl.GRPOTrainer:
    workload = workloads.WORKLOADS[args.workload]
    config = trl.GRPOConfig(
        max_steps=args.steps or workload.steps,
        num_generations=workloads.GROUP_SIZE,
        per_device_train_batch_size=workloads.GROUP_SIZE,
        gradient_accumulation_steps=workload.prompts,
        max_completion_length=workload.new_tokens,
        generation_kwargs={"min_new_tokens": workload.new_tokens} if workload.ignore_eos else None,
        shuffle_dataset=workload.shuffle,
        learning_rate=workload.learning_rate,
        beta=0.0,
        **shared,
    )
    rows = datasets.Dataset.from_list(workloads.read_rows(args.train))
    if workload.turns > 1:
        arguments["rollout_func"] = functools.partial(episodes, workload.turns)
    return trl.GRPOTrainer(reward_funcs=workload.reward, args=config, train_dataset=rows, **arguments)


def dpo(args: argparse.Namespace, shared: dict[str, Any], **arguments: Any) -> trl.DPOTrainer:
    config = trl.DPOConfig(
        max_steps=args.steps or workloads.DPO_STEPS,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=workloads.PAIRS_PER_STEP,
        train_sampling_strategy="sequential",
        learning_rate=workloads.DPO_LEARNING_RATE,
        max_length=None,
        **shared,
    )
    pairs = workloads.read_pairs(args.train)[: config.max_steps * workloads.PAIRS_PER_STEP]
    return trl.DPOTrainer(
        ref_model=load(args.model), args=config, train_dataset=datasets.Dataset.from_list(pairs), **arguments
    )


def load(name: str) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def main() -> None:
    args = workloads.argument_parser(__doc__).parse_args()
    model, tokenizer = load(args.model), transformers.AutoTokenizer.from_pretrained(args.model, padding_side="left")
    accuracy = []

    def evaluate(step: int) -> None:
        if args.eval and args.workload != "dpo":
            rows, workload = workloads.read_rows(args.eval), workloads.WORKLOADS[args.workload]
            if step in (0, args.steps or workload.steps) or (args.eval_every and step % args.eval_every == 0):
                accuracy.append(greedy_accuracy(model.eval(), tokenizer, rows, workload))
                model.train()

    evaluate(0)
    steps = Steps(after=evaluate)
    with tempfile.TemporaryDirectory() as folder:
        shared = {
            "output_dir": folder,
            "seed": args.seed,
            "lr_scheduler_type": "constant",
            "max_grad_norm": 1.0,
            "bf16": False,
            "use_cpu": True,
            "gradient_checkpointing": False,
            "save_strategy": "no",
            "report_to": "none",
            "disable_tqdm": True,
        }
        make = dpo if args.workload == "dpo" else grpo
        make(args, shared, model=model, processing_class=tokenizer, callbacks=[steps]).train()
    workloads.print_result(steps.seconds, accuracy)


if __name__ == "__main__":
    main()
