"""From a config's `data` keys to its datasets, and to how their text becomes tokens."""

import contextlib
import dataclasses
import datetime
import functools
import json
import sys
from collections.abc import Callable, Mapping
from typing import NamedTuple

from ml_collections import FrozenConfigDict

from jaxrl_llm import storage, user_code
from jaxrl_llm.config.keys import split_list
from jaxrl_llm.data.chat.prompts import PromptEncoder
from jaxrl_llm.data.formats import offline_rows
from jaxrl_llm.data.formats.layouts import Layout, template_fields
from jaxrl_llm.data.formats.rows import make_row
from jaxrl_llm.data.offline import Reader
from jaxrl_llm.data.sources.dataset import Dataset, Source, load_dataset
from jaxrl_llm.data.sources.locations import split_sources
from jaxrl_llm.data.tasks import TASKS
from jaxrl_llm.envs.parsers import PARSERS, users_parser
from jaxrl_llm.errors import UserError
from jaxrl_llm.models.hf.pretrained import Pretrained
from jaxrl_llm.run.parts.methods import make_method

Sources = Source | Mapping[str, Source]


class Datasets(NamedTuple):
    train: Dataset
    held_out: Dataset | None


def open_datasets(
    config: FrozenConfigDict,
    reader: Reader | None = None,
    train_data: Sources | None = None,
    eval_data: Sources | None = None,
) -> Datasets:
    data, load = config.data, _loader(config, reader)
    source, key = (data.train, "data.train") if train_data is None else (train_data, "train_data")
    name = _evaluation_source(data.eval, source)
    evaluation = (name, "data.eval") if eval_data is None else (eval_data, "eval_data")
    if data.held_out:
        if eval_data is not None or data.eval not in ("", "auto"):
            raise UserError("data.held_out takes the evaluation set from data.train. Unset it, or the other set.")
        train, held_out = load(source, key).hold_out(data.held_out)
    elif name or eval_data is not None:
        train = load(source, key, apart_from=(held_out := load(*evaluation, held_out=True)))
        if train.digests & held_out.digests:  # data.train names one of the same files
            held_out = load(*evaluation, held_out=True, apart_from=train)
    elif config.checkpoint.keep_best:
        raise UserError("checkpoint.keep_best compares evaluations, but there is no evaluation set. Set data.eval.")
    else:
        train, held_out = load(source, key), None
    if amounts := split_list(data.amounts):
        train = train.mix([int(x) if x.isdecimal() else float(x) for x in amounts], config.seed)
    return Datasets(train, held_out and held_out.first(config.eval.max_rows))


def open_held_out(config: FrozenConfigDict, reader: Reader | None = None) -> Dataset:
    """Reads the training rows only if the set is split off them. Without a `reader`, the rows are read as prompts."""
    data, load = config.data, _loader(config, reader)
    if data.held_out and data.eval in ("", "auto"):
        # The split depends on the prompts, so the rows have to be read as training read them.
        own = None if reader or config.method == "reward_model" else make_method(config, None).reader
        if held_out := open_datasets(config, reader or with_template(own, data.template)).held_out:
            return dataclasses.replace(load(data.train, "data.train"), parts=held_out.parts) if own else held_out
    if not (name := _evaluation_source(data.eval, data.train)):
        raise UserError("The config has no evaluation set. Give the rows as --data.")
    return load(name, "data.eval", held_out=True).first(config.eval.max_rows)


def most_held_out_rows(config: FrozenConfigDict) -> int:
    """An upper bound that needs no data."""
    data, each = config.data, config.eval.max_rows or sys.maxsize
    if data.held_out:
        return min(each, int(data.held_out)) if data.held_out >= 1 else each
    sources = _evaluation_source(data.eval, data.train)
    return each * len(split_sources(sources)) if sources else 0


def with_template(reader: Reader | None, template: str) -> Reader | None:
    """For demonstrations, data.template builds the whole text and not only the prompt."""
    if not (reader and template and reader.parse is offline_rows.demonstration):
        return reader
    return reader._replace(parse=functools.partial(offline_rows.templated, template))


def make_encoder(source: Pretrained, parser: str, date: str) -> PromptEncoder:
    own = users_parser(user_code.load_function(parser, "env.parser")) if ":" in parser else PARSERS.get(parser)
    day = datetime.date.fromisoformat(date)
    return PromptEncoder(source.tokenizer, source.arch.vocab_size, source.stop_ids, own, day)


def first_day(workdir: str) -> str:
    with contextlib.suppress(Exception):  # a new folder has no record, and opening a faulty one names the fault
        recorded = json.loads((storage.locate(workdir) / "config.json").read_bytes())["config"]["data"]["date"]
        return datetime.date.fromisoformat(recorded).isoformat()
    return datetime.date.today().isoformat()


def _evaluation_source(name: str, train: Sources) -> str:
    if name != "auto":
        return name
    sources = split_sources(train) if isinstance(train, str) else []
    return ",".join(source for source in sources if source in TASKS or source.startswith("reasoning_gym:"))


def _loader(config: FrozenConfigDict, reader: Reader | None) -> Callable[..., Dataset]:
    data, parse = config.data, reader.parse if reader else make_row
    has_reply = isinstance(parse, functools.partial) or config.method in ("sft", "distill")  # see `with_template`
    pairs = (item.partition("=") for item in split_list(data.columns))
    layout = Layout(
        columns={ours.strip(): theirs.strip() for ours, _, theirs in pairs},
        template="" if has_reply else data.template,
        fields=frozenset(template_fields(data.template)),
        as_chat=data.as_chat,
        system_prompt=data.system_prompt,
        template_arguments=json.loads(data.chat_template_kwargs or "{}"),
        encoding=data.encoding,
    )
    return functools.partial(load_dataset, parse=parse, layout=layout)
