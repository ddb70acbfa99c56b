"""A short entry for each family: what sets it apart from Llama, given its `config.json`."""

from jaxrl_llm.models.hf.families import deepseek, gemma, gpt_oss, llama, olmo, qwen

FAMILIES = llama.FAMILIES | qwen.FAMILIES | gemma.FAMILIES | olmo.FAMILIES | gpt_oss.FAMILIES | deepseek.FAMILIES
# Of these only the language model is read.
MULTIMODAL = {name.removesuffix("_text"): name for name in FAMILIES if name.endswith("_text")}
