"""What transformers does for Mistral's models alone."""

import numpy as np
import pytest
import tokenizers
import transformers

from jaxrl_llm import cli, fit
from tests import tiny
from tests.peers import reference

# Tekken as it was first converted, with another family's pattern, which keeps a contraction in one piece.
CONVERTED = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s+"
TEXT = "'The' McCoy"


@pytest.mark.parametrize(
    ("model_type", "name"),
    [
        ("ministral", "Ministral"),
        pytest.param("ministral", "Mistral", marks=pytest.mark.wide),  # as vLLM reports the one below
        pytest.param("mistral", "Mistral", marks=pytest.mark.wide),
    ],
)
def test_a_config_with_layer_types_gives_the_logprobs_of_transformers(tmp_path, model_type, name):
    fields = {"model_type": model_type, "architectures": [f"{name}ForCausalLM"], "head_dim": 8, "sliding_window": 6}
    folder = tiny.write_model(tmp_path / "model", layer_types=["sliding_attention", "full_attention"], **fields)
    result = fit(tiny.config(folder, tmp_path / "run", steps=1, optimizer__learning_rate=0.0))
    theirs = reference.load(result.export)
    assert type(theirs) is transformers.MinistralForCausalLM
    for episode in tiny.rollouts(result.workdir):
        expected = reference.logprobs_and_entropy(theirs, episode)[0].detach()
        np.testing.assert_allclose(episode["sampler_logprobs"], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "expected"), [("mistral", ["'The", "'", "ĠMc", "Coy"]), ("llama", ["'T", "he", "'"])]
)
def test_only_mistrals_tokenizer_gets_its_pattern_fixed(tmp_path, family, expected):
    folder = tiny.write_model(tmp_path / "model", model_type=family, architectures=None, transformers_version="4.50.0")
    words = ["<unk>", "<s>", "</s>", "'The", "'T", "he", "'", "ĠMc", "Coy", *map(str, range(131_072))]
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({x: n for n, x in enumerate(words)}, "<unk>"))
    split = tokenizers.pre_tokenizers.Split(tokenizers.Regex(CONVERTED), "isolated")
    to_bytes = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.pre_tokenizer = tokenizers.pre_tokenizers.Sequence([split, to_bytes])
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>").save_pretrained(folder)

    assert cli.main(["merge", str(folder), "--output", str(tmp_path / "out")]) == 0
    ours = tokenizers.Tokenizer.from_file(str(tmp_path / "out" / "tokenizer.json")).encode(TEXT)
    assert ours.ids == transformers.AutoTokenizer.from_pretrained(folder, fix_mistral_regex=True).encode(TEXT)
    assert ours.tokens[: len(expected)] == expected
