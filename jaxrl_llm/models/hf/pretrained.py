"""A model in Hugging Face's format, on the hub or in a folder: everything about it but the weights' values."""

import dataclasses
import functools
import logging
from pathlib import Path
from typing import Any

from jaxrl_llm.errors import UserError
from jaxrl_llm.models.architecture import ModelConfig
from jaxrl_llm.models.hf import hub, peft
from jaxrl_llm.models.hf.config import read_architecture, text_config
from jaxrl_llm.models.hf.families import MULTIMODAL

WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
# transformers says so as it is imported, but we use only its tokenizers.
logging.getLogger("transformers").addFilter(lambda record: not str(record.msg).startswith("PyTorch was not found"))


@dataclasses.dataclass(eq=False)
class Pretrained:
    """Weights are downloaded only when asked for, so that a mistake is reported before that."""

    name: str
    key: str  # what named it, for errors
    folder: Path
    config: dict[str, Any]  # of its language model
    stored: ModelConfig  # of the weight files, without the adapter
    adapter: peft.Adapter | None = None
    whole_config: dict[str, Any] | None = None  # of a multimodal model
    is_named_by_adapter: bool = False

    @property
    def is_multimodal(self) -> bool:
        return self.whole_config is not None

    @property
    def pinned_names(self) -> dict[str, str]:
        """Its name and its adapter's, as they were given, and with the commit that they meant on the hub."""
        folders = {self.name: self.folder} | ({self.adapter.name: self.adapter.file.parent} if self.adapter else {})
        return {name: hub.at_revision(name, hub.commit(name, folder)) for name, folder in folders.items()}

    @functools.cached_property
    def arch(self) -> ModelConfig:
        if not (adapter := self.adapter):
            return self.stored
        if (scorer := adapter.scorer) and scorer.kind == "sequence":
            scorer = dataclasses.replace(scorer, token_id=self.pad_id)
        embedding = adapter.tensors.get(peft.EMBEDDING)
        return dataclasses.replace(
            self.stored,
            scorer=scorer or self.stored.scorer,
            vocab_size=len(embedding) if embedding is not None and embedding.ndim == 2 else self.stored.vocab_size,
            tied_head=self.stored.tied_head and not adapter.unties,
        )

    @functools.cached_property
    def tokenizer(self) -> Any:
        import transformers  # takes seconds

        # Trainers save a tokenizer beside an adapter, often with another template or EOS token than the base's.
        folders = [*([self.adapter.file.parent] if self.adapter else []), self.folder]
        folder = next((x for x in folders if any((x / name).exists() for name in _TOKENIZER_FILES)), None)
        if not folder:
            raise UserError(f"{self.key}: {self.name} has no tokenizer.json. Save the tokenizer beside the model.")
        try:
            # Mistral's own format has no chat template. The fix leaves every other family's tokenizer as it is.
            return transformers.AutoTokenizer.from_pretrained(
                folder, trust_remote_code=False, mistral_format=False, fix_mistral_regex=True
            )
        except Exception as error:
            raise UserError(f"{self.key}: can't load the tokenizer of {self.name}: {error}") from error

    @functools.cached_property
    def generation_config(self) -> dict[str, Any]:
        path = self.folder / "generation_config.json"
        with hub.blaming(self.key):
            return hub.read_json(path) if path.exists() else {}

    @functools.cached_property
    def stop_ids(self) -> tuple[int, ...]:
        """Models name their stop tokens in three places, which often disagree. Any of them ends a reply."""
        named = self.config.get("eos_token_id"), self.generation_config.get("eos_token_id"), self.tokenizer.eos_token_id
        lists = (ids if isinstance(ids, list) else [ids] for ids in named if ids is not None)
        tokens = [token for ids in lists for token in ids]
        if not all(isinstance(token, int) for token in tokens):
            raise UserError(f"{self.key}: {self.name}: every eos_token_id should be a token's number, not {tokens}.")
        return tuple(sorted(set(tokens)))

    @property
    def pad_id(self) -> int | None:
        named = self.tokenizer.pad_token_id, self.config.get("pad_token_id"), self.tokenizer.eos_token_id
        return next((token for token in named if isinstance(token, int)), None)

    @functools.cached_property
    def weight_files(self) -> list[Path]:
        names = [WEIGHTS]
        with hub.blaming(self.key):
            if not (self.folder / WEIGHTS).exists() and (self.folder / WEIGHTS_INDEX).exists():
                names = sorted(set(hub.read_json(self.folder / WEIGHTS_INDEX).get("weight_map", {}).values()))
            return hub.weight_files(self.name, self.folder, names)

    def check_same_tokens(self, other: "Pretrained") -> None:
        if self.tokenizer.get_vocab() != other.tokenizer.get_vocab():
            raise UserError(
                f"{self.key}: {self.name} has another tokenizer than {other.name}, so an id would mean another token."
            )


def open_pretrained(name: str, key: str = "model.name", adapter: str = "") -> Pretrained:
    """`name` may be a PEFT adapter, which names its base; or the base of `adapter`."""
    with hub.blaming(key):
        folder = hub.locate(name)
        if is_adapter := (folder / peft.CONFIG).exists():
            if adapter:
                raise UserError(f"{name} is an adapter itself, so it can't be the base of {adapter}.")
            adapter, name = name, peft.read_base(folder)
            hint = "Give the base as model.name and the adapter as model.adapter, or to merge as --base."
            with hub.blaming(f"can't open the base model that the adapter {adapter} names. {hint} The cause"):
                folder = hub.locate(name)
                config = _read_config(name, folder)
        else:
            config = _read_config(name, folder)
        with hub.blaming(name):
            arch = read_architecture(config)
        added = peft.read_adapter(adapter, hub.locate(adapter), arch) if adapter else None
        whole = config if config["model_type"] in MULTIMODAL else None
        return Pretrained(name, key, folder, text_config(config), arch, added, whole, is_adapter)


def _read_config(name: str, folder: Path) -> dict[str, Any]:
    config = hub.read_json(folder / "config.json") if (folder / "config.json").is_file() else {}
    if "model_type" not in config:
        raise UserError(
            f"{name} is not a folder with a config.json that has a model_type. A run's model is RUN/export."
        )
    return config
