"""Scores a model's replies to a dataset's prompts, and prints the mean, its standard error and pass@k as JSON."""

import json
from collections.abc import Sequence

from jaxrl_llm.commands.sampling import make_parser, read_flags
from jaxrl_llm.errors import UserError


def main(flags: Sequence[str]) -> None:
    parser = make_parser("eval", __doc__)
    parser.add_argument("--pass-reward", type=float, default=1.0, help="the least reward that passes, for pass@k")
    args, config = read_flags(parser, flags)

    from jaxrl_llm.learner.inference import Inference
    from jaxrl_llm.report.metrics import eval_metrics, pass_at_k

    inference = Inference(config)
    if not inference.data.collector.rewards:
        raise UserError("jaxrl-llm eval needs --reward: a built-in such as gsm8k, file.py:function or a reward model.")
    episodes = [episode for group in inference.groups() for episode in group]
    results = {
        name.removeprefix("eval/"): value for name, value in eval_metrics(episodes, inference.data.sizes).items()
    }
    if "reward" not in results:
        raise UserError(
            f"{config.reward.functions or 'The environment'} gave no reply a reward. Does it suit the data?"
        )
    counts = {"prompts": len(inference.data.prompts), "samples": config.eval.samples}
    counts["dropped_rows"] = inference.data.dropped_rows
    print(json.dumps({"model": config.model.name} | counts | results | pass_at_k(episodes, args.pass_reward), indent=2))
