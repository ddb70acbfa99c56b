"""The environments and tools that a run has, and which of them a row plays, with what arguments."""

import asyncio
import copy
import dataclasses
import functools
import inspect
import json
import logging
import reprlib
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxrl_llm import sandbox, user_code
from jaxrl_llm.background import event_loop, together
from jaxrl_llm.envs import examples, main_thread, shell, tools, trl
from jaxrl_llm.envs.interface import EnvConfig
from jaxrl_llm.envs.pool import Pool
from jaxrl_llm.envs.tools import Definition, FunctionTool
from jaxrl_llm.errors import UserError, did_you_mean

EnvEntry = Any  # a name, URL, file.py:Class, class, instance to copy, function that makes one, or typed function
EnvEntries = Sequence[EnvEntry] | Mapping[str, EnvEntry]
_EXAMPLES = {
    "guess_number": examples.GuessNumber,
    "counter": examples.Counter,
    "wordle": examples.Wordle,
    "calculator": examples.calculator,
}
_SANDBOX_NAMES = (*shell.NAMES, "sandbox")
NAMES = (*_EXAMPLES, *_SANDBOX_NAMES)
_URLS = ("http://", "https://", "ws://", "wss://")


@dataclasses.dataclass(eq=False)
class EnvSpec:
    """An environment, before any episode has an instance of it. With no tools it takes text."""

    name: str
    make: Callable[[], Any]
    tools: list[Definition]
    reset: inspect.Signature | None
    is_tool: bool  # a function, the sandbox or TRL's class without get_reward, which give no verdict
    needs_main_thread: bool
    is_trls: bool
    pool: Pool = dataclasses.field(default_factory=Pool)

    def takes(self, name: str) -> bool:
        """Whether its `reset` has such an argument."""
        return _takes(self.reset, name)

    @property
    def takes_seed(self) -> bool:
        """TRL passes no seed, so its classes get one only if they name it."""
        return "seed" in self.reset.parameters if self.is_trls and self.reset else self.takes("seed")


class EpisodeSpec(NamedTuple):
    """The environments and tools of one row's episodes."""

    arguments: dict[EnvSpec, dict[str, Any]]  # for each one's reset
    tools: dict[str, tuple[EnvSpec, Definition]]
    max_turns: int  # 0 means the run's limit

    @property
    def text(self) -> EnvSpec | None:
        return next((env for env in self.arguments if not (env.tools or env.is_trls)), None)


class _Offer(NamedTuple):
    """An environment, and those of its tools that the model is shown."""

    env: EnvSpec
    tools: list[Definition]  # the sandbox's tools are named one by one, and share an instance


class EnvRegistry:
    """The first of `environments` is for rows that name none. `arguments` go to their constructors and resets."""

    def __init__(
        self,
        environments: EnvEntries = (),
        extra_tools: EnvEntries = (),
        arguments: Mapping[str, Any] | None = None,
        settings: sandbox.Settings = sandbox.Settings(),  # noqa: B008 (frozen)
        chosen_by_rows: Iterable[str] = (),
    ) -> None:
        self._settings, self._arguments = settings, dict(arguments or {})
        self._named: dict[str, _Offer] = {}
        self._modules: dict[str, types.ModuleType] = {}  # so that the tools of a file share its state
        self._unused = set(self._arguments)
        listed = [self._open(name, entry, "env.name") for name, entry in _named(environments)]
        self._default = listed[:1]
        self.needs_grader = bool(listed) and all(x.env.is_trls and x.env.is_tool for x in listed)
        # A row's `environment` column chooses one, as with a dict for TRL's environment_factory.
        self._reads_column = self.has_trls and any(name for name, _ in _named(environments))
        self._tools = [self._open(name, entry, "env.tools") for name, entry in _named(extra_tools)]
        if for_text := [offer.env.name for offer in self._tools if not offer.tools]:
            raise UserError(f"env.tools: {for_text[0]} has no `tools`, so it takes text. Name it in env.name.")
        for name in (name for name in chosen_by_rows if name in NAMES):
            self._chosen("env_config", name)
        if self._unused:
            raise UserError(f"env.arguments: no constructor or reset of an environment takes {min(self._unused)!r}.")

    @property
    def has_trls(self) -> bool:
        return any(offer.env.is_trls for offer in self._named.values())

    def for_row(self, where: str, prompt: Any, columns: Mapping[str, Any]) -> EpisodeSpec:
        own = _env_config(where, columns.get("env_config"))
        name, turns = own.pop("env_name", None), own.pop("max_steps", 0)
        if not (isinstance(turns, int | float) and turns >= 0 and turns % 1 == 0):
            raise UserError(f"{where}: env_config.max_steps should be a whole number, not {turns!r}.")
        key, columns = "env_config.env_name", dict(columns)
        if self._reads_column and not name:
            key, name = "environment", columns.pop("environment", None)
        offers = [self._chosen(where, name, key)] if name else self._default
        offers = offers + _narrowed(where, columns.get("tools"), offers, self._tools)
        offers.sort(key=lambda offer: offer.env.is_trls)  # TRL shows functions before methods
        routes: dict[str, tuple[EnvSpec, Definition]] = {}
        for env, tool in ((offer.env, tool) for offer in offers for tool in offer.tools):
            if routes.setdefault(tools.name_of(tool), (env, tool))[0] is not env:
                raise UserError(f"{where}: two environments have a tool named {tools.name_of(tool)!r}.")
        if offers and (unused := [x for x in own if not any(offer.env.takes(x) for offer in offers)]):
            raise UserError(f"{where}: env_config has {unused[0]!r}, which no reset of the row's environments takes.")
        fields = {name: value for name, value in columns.items() if value is not None}
        offered = self._arguments | fields | {"prompt": prompt} | own
        in_trl = {name: value for name, value in (columns | offered).items() if name != "tools"}  # with null fields
        arguments = {x.env: _reset_arguments(where, x.env, in_trl if x.env.is_trls else offered) for x in offers}
        return EpisodeSpec(arguments, routes, int(turns))

    def close(self, seconds: float = EnvConfig.timeout_seconds) -> None:
        """Closes the instances that wait for an episode, within `seconds`. Those in play close when theirs ends."""
        envs = dict.fromkeys(offer.env for offer in self._named.values())
        if work := [x.close(env.name, env.needs_main_thread, seconds) for env in envs for x in env.pool.drain()]:
            closing = asyncio.run_coroutine_threadsafe(together(work), event_loop("episodes"))
            main_thread.wait(closing, seconds + 1)
            closing.cancel()

    def _chosen(self, where: str, name: Any, key: str = "env_config.env_name") -> _Offer:
        """A row is data, so it can't name code to load."""
        if not isinstance(name, str) or name not in (*self._named, *NAMES):
            listed = [x for x in (*self._named, *NAMES) if ":" not in x]
            raise UserError(
                f"{where}: {key} is {reprlib.repr(name)}, and a row may only name one of "
                f"{', '.join(dict.fromkeys(listed))}. List your own in env.name, as NAME=file.py:Class."
                f"{did_you_mean(str(name), listed)}"
            )
        return self._open("", name, where)

    def _open(self, alias: str, entry: EnvEntry, key: str) -> _Offer:
        spelt = entry if isinstance(entry, str) else user_code.name_of(entry)
        is_url = spelt.startswith(_URLS)
        name = alias or ("openenv" if is_url else spelt.rpartition(":")[2])
        if isinstance(entry, str) and not alias and entry in self._named:
            return self._named[entry]
        if name in self._named:
            raise UserError(f"{key}: two environments are named {name!r}. Name one of them, as NAME={spelt}.")
        if isinstance(entry, str) and entry in _SANDBOX_NAMES:
            offer = _Offer(self._sandbox, [x for x in self._sandbox.tools if entry in ("sandbox", tools.name_of(x))])
        else:
            env = self._inspect(name, _factory(alias, _load(entry, key, self._modules), key), key)
            offer = _Offer(env, env.tools)
        self._named |= {name: offer} | ({entry: offer} if isinstance(entry, str) else {})
        return offer

    @functools.cached_property
    def _sandbox(self) -> EnvSpec:
        sandbox.check(self._settings)
        return self._inspect("sandbox", lambda: shell.SandboxTools(self._settings), "env.tools")

    def _inspect(self, name: str, factory: Callable[..., Any], key: str) -> EnvSpec:
        """Makes one instance to read its tools. That one is never reset or closed."""

        def make() -> Any:
            made = factory(**copy.deepcopy(given))
            return trl.TrlEnvironment(made) if trl.is_trls(made, key == "env.tools") else made

        try:
            signature = inspect.signature(factory)
            given = {argument: x for argument, x in self._arguments.items() if _takes(signature, argument)}
            given |= {"sandbox": self._settings} if "sandbox" in signature.parameters else {}
            instance = make()
        except UserError:
            raise
        except Exception as error:
            raise UserError(f"{key}: can't make {name} (env.arguments go to its constructor): {error!r}") from error
        if not callable(getattr(instance, "step", None)):
            raise UserError(f"{key}: {name} is not an environment, since it has no `step` method, nor TRL's `reset`.")
        own = getattr(instance, "tools", None) or getattr(instance, "get_tool_definitions", list)()
        if not isinstance(own, list | tuple):
            raise UserError(f"{key}: the `tools` of {name} should be a list of definitions, not {reprlib.repr(own)}.")
        reset = inspect.signature(instance.reset) if hasattr(instance, "reset") else None
        is_trls, users = isinstance(instance, trl.TrlEnvironment), trl.unwrapped(instance)
        if not is_trls and trl.is_trls(instance, among_tools=True) and trl.resembles(instance):
            message = "%s gets each completion as text. If `step` is a tool, as in TRL, list it in env.tools."
            logging.getLogger(__name__).warning(message, name)
        said = getattr(users, "needs_main_thread", None)
        env = EnvSpec(
            name,
            make,
            [tools.read_definition(f"{key}: {name}", tool) for tool in own],
            reset,
            isinstance(instance, FunctionTool | shell.SandboxTools) or (is_trls and not hasattr(users, "get_reward")),
            main_thread.sets_an_alarm(users) if said is None else bool(said),
            is_trls,
        )
        self._unused -= {argument for argument in self._unused if argument in given or env.takes(argument)}
        return env


def named_by(columns: Mapping[str, Any]) -> str:
    """The environment that a row chooses, if any. A column of that name may also mean something else."""
    try:
        return str(_env_config("", columns.get("env_config")).get("env_name") or "")
    except UserError:
        return ""


def _named(entries: EnvEntries) -> list[tuple[str, EnvEntry]]:
    """Pairs each entry with its alias, which is a dict's key or the NAME of NAME=ENTRY, or else is empty."""
    if isinstance(entries, Mapping):
        return list(entries.items())
    pairs = []
    for entry in entries:
        name, _, rest = entry.partition("=") if isinstance(entry, str) else ("", "", "")
        has_alias = rest and not set(name) & set("/:")  # a path or URL may hold = too
        pairs.append((name.strip(), rest.strip()) if has_alias else ("", entry))
    return pairs


def _load(entry: EnvEntry, key: str, modules: dict[str, types.ModuleType]) -> Any:
    if not isinstance(entry, str):
        return entry
    if entry.startswith(_URLS):
        from jaxrl_llm.envs.openenv import open_server

        return open_server(entry, key)
    if ":" in entry:
        return user_code.load_function(entry, key, modules=modules)
    if entry not in _EXAMPLES:
        raise UserError(
            f"{key}: {entry!r} is not built in ({', '.join(NAMES)}). Name your own as file.py:Class or "
            f"file.py:function.{did_you_mean(entry, NAMES)}"
        )
    return _EXAMPLES[entry]


def _factory(alias: str, entry: Any, key: str) -> Callable[..., Any]:
    if inspect.isclass(getattr(entry, "func", entry)):
        return entry
    if hasattr(entry, "step"):
        return lambda: copy.deepcopy(entry)
    if not callable(entry):
        raise UserError(f"{key}: {reprlib.repr(entry)} is neither an environment, a function nor the name of one.")
    parameters = inspect.signature(entry).parameters.values()
    if key == "env.name" and all(parameter.default is not parameter.empty for parameter in parameters):
        return entry
    tool = FunctionTool(entry, alias)
    return lambda: tool


def _takes(signature: inspect.Signature | None, name: str) -> bool:
    parameters = signature.parameters if signature else {}
    return name in parameters or any(x.kind is x.VAR_KEYWORD for x in parameters.values())


def _env_config(where: str, value: Any) -> dict[str, Any]:
    try:
        value = json.loads(value) if isinstance(value, str) and value.strip() else value or {}
        return {name: item for name, item in value.items() if item is not None}  # Parquet gives each row all keys
    except (AttributeError, ValueError, RecursionError):
        raise UserError(
            f'{where}: `env_config` should be an object such as {{"env_name": "counter"}}, not {reprlib.repr(value)}.'
        ) from None


def _narrowed(where: str, listed: Any, own: list[_Offer], offers: list[_Offer]) -> list[_Offer]:
    """Keeps the tools that a row lists. In a run with no tools, a row's definitions are only shown in the prompt."""
    known = [tools.name_of(tool) for offer in own + offers for tool in offer.tools]
    if listed is None or not (known or any(isinstance(tool, str) for tool in listed)):
        return offers
    names = list(map(tools.name_of, listed))
    for name in names:
        if name not in known:
            raise UserError(f"{where}: `tools` has {name!r}, which isn't in env.tools.{did_you_mean(str(name), known)}")
    kept = (_Offer(offer.env, [tool for tool in offer.tools if tools.name_of(tool) in names]) for offer in offers)
    return [offer for offer in kept if offer.tools]


def _reset_arguments(where: str, env: EnvSpec, offered: Mapping[str, Any]) -> dict[str, Any]:
    taken = {name: value for name, value in offered.items() if env.takes(name)}
    try:
        if env.reset:
            env.reset.bind(**dict.fromkeys(["seed"] * env.takes_seed) | taken)
    except TypeError as error:
        raise UserError(
            f"{where}: the reset of {env.name} can't be called: {error}. It gets what it names of seed, "
            f"env.arguments, the row's env_config and the row's fields: {', '.join(offered)}."
        ) from None
    return taken
