"""Says whether a run fits on given hardware, from the model's config.json alone."""

import json
from collections.abc import Sequence

from jaxrl_llm.cli.flags import make_parser, read_flags, training_config
from jaxrl_llm.errors import UserError


def main(flags: Sequence[str]) -> None:
    parser = make_parser("plan", __doc__)
    parser.add_argument("--topology", required=True, help="such as v5e:16x16, v5p:4x4x4, t4:1, h100:16 or h100:4x4")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--vllm-nodes", type=int, default=0, metavar="N", help="the last N hosts run only vLLM")
    where.add_argument("--vllm-gpus", type=int, default=0, metavar="N", help="the last N GPUs of each host run vLLM")
    parser.add_argument("--rollout-gpu", default="", help="remote vLLM servers' GPU; else the topology's, or h100")
    parser.add_argument("--compile-seconds", type=int, default=900, help="the compiler's deadline; 0 only estimates")
    parser.add_argument("--json", action="store_true", help="print one JSON object, with sizes in bytes")
    config = training_config(args := read_flags(parser, flags))
    if not 0 <= args.compile_seconds <= 86400:
        raise UserError(f"--compile-seconds should be from 0 to 86400, not {args.compile_seconds}.")
    if min(args.vllm_nodes, args.vllm_gpus) < 0:
        raise UserError("--vllm-nodes and --vllm-gpus should be at least 0.")

    from jaxrl_llm.cli.processes import on_one_cpu
    from jaxrl_llm.run.sizing.report import make_report
    from jaxrl_llm.run.sizing.target import Target
    from jaxrl_llm.run.sizing.text import as_text

    def plan() -> None:
        target = Target.parse(args.topology, args.vllm_nodes, args.vllm_gpus)
        report = make_report(config, target, args.rollout_gpu.lower(), args.compile_seconds)
        print(json.dumps(report) if args.json else as_text(report))

    on_one_cpu(plan, config.hosts.timeout_seconds)
