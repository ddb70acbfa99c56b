"""Writes the report of `plan` as text."""

from collections.abc import Iterator

from jaxrl_llm.run.sizing.memory import GIB
from jaxrl_llm.run.sizing.report import MemoryReport


def as_text(report: MemoryReport) -> str:
    sections = [_run(report), _memory(report), *([_vllm(report["vllm"])] if report["vllm"] else []), _verdict(report)]
    return "\n\n".join("\n".join(lines) for lines in sections)


def _run(report: MemoryReport) -> Iterator[str]:
    mesh = " x ".join(f"{axis} {size}" for axis, size in report["mesh"].items())
    yield f"{report['model']}, {report['parameters'] / 1e9:.3g}B parameters, on {report['topology']} ({mesh})"
    if apart := report["critic_devices"]:
        yield f"The critic has {apart} other device(s), and the lines for the critic are about those"
    yield f"{report['dtype']}, {report['attention']} attention, model.remat={report['remat']}"
    prompts = f"prompts of up to {report['longest_prompt']:,} tokens, " * bool(report["longest_prompt"])
    sizes = f"{prompts}rows of up to {report['longest_row']:,} tokens, and micro-batches of {report['micro_tokens']:,}"
    yield f"Assumed: {sizes}, since {why}" if (why := report["lengths_assumed"]) else f"From the data: {sizes}"


def _memory(report: MemoryReport) -> Iterator[str]:
    for title, columns in {
        "GiB on a device, by part": {"estimated": report["parts"]},
        "GiB on a device, in all": {name: report[name] for name in ("estimated", "compiled") if report[name]},
        "GiB on a host": {"estimated": report["host"]},
    }.items():
        yield f"{title:<38}" + "".join(f"{name:>11}" for name in columns)
        for name in columns["estimated"]:
            yield f"  {name:<36}" + "".join(f"{_gib(x[name]):>11}" for x in columns.values() if name in x)


def _vllm(vllm: MemoryReport) -> Iterator[str]:
    yield f"A whole sync sends each server {_gib(vllm['sync_bytes'])} GiB. Later ones send what changed."
    tokens, gpu = vllm["cache_tokens"], vllm["gpu"]
    yield f"A batch of full-length replies is {tokens:,} tokens, or {_gib(vllm['cache_bytes'])} GiB of KV cache."
    count = vllm["servers"]
    own = {0: "A server", 1: "The run's own server"}.get(count, f"Each of the run's {count} servers")
    server = f"{own} on {vllm['gpus_per_server']} {gpu}"
    if vllm["fits"]:
        yield f"{server} holds {vllm['tokens_per_server']:,}. To run all at once they need {vllm['gpus']} {gpu}."
    else:
        yield f"{server} does not fit the weights and one reply. Give it more GPUs, or more of their memory."


def _verdict(report: MemoryReport) -> Iterator[str]:
    if report["not_compiled"]:
        yield f"This is only an estimate: {report['not_compiled']}."
    peak, room = report["peak"], f"the {_gib(report['limit'])} GiB that JAX may use of a device"
    if peak is not None and peak <= report["limit"]:
        yield f"{'It' if report['fits'] else 'Only the trainer'} fits: {_gib(peak)} of {room}."
        return
    yield f"It does not fit: {f'it needs {_gib(peak)}' if peak else 'the compiler ran out'} of {room}."
    if not report["suggestions"] and not report["mem_fraction"]:
        yield "No change of options fits. Add devices."
        return
    yield "By the estimate, any one of these lines fits:"
    for each in report["suggestions"]:
        flags = " ".join(f"--config.{key}={value}" for key, value in each["set"].items())
        yield f"  {flags}  ({_gib(each['peak'])} GiB)"
    if report["mem_fraction"]:
        yield f"  XLA_CLIENT_MEM_FRACTION={report['mem_fraction']} or more, in the environment"


def _gib(size: int | None) -> str:
    return "too much" if size is None else f"{size / GIB:.2f}"
