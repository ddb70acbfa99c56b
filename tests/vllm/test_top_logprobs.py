import pytest

import jaxrl_llm
from tests import tiny
from tests.runs.test_stabilisers import top_gap
from tests.vllm.servers import ROWS


def test_a_server_reports_its_likeliest_tokens_and_the_trainer_agrees(server, model_folder):
    model, tokenizer = jaxrl_llm.load_model(model_folder, tiny.mesh())
    sampler, prompts = jaxrl_llm.VllmSampler(model, [server.url]), jaxrl_llm.load_prompts(ROWS, tokenizer)
    options = {"batch_size": 2, "group_size": 2, "max_new_tokens": 24, "temperature": 0.7}
    with jaxrl_llm.Rollouts(sampler, prompts, rewards=None, top_logprobs=5, **options) as rollouts:
        assert top_gap(model, rollouts) < 1e-4
    with pytest.raises(jaxrl_llm.UserError, match="takes no top-k"):
        jaxrl_llm.Rollouts(sampler, prompts, rewards=None, top_logprobs=5, top_p=0.9, **options)
