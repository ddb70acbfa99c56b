"""On-policy distillation's expected gradient, over every completion of two tokens, against the KL's own."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl_llm import Context, Episode, Example, logprobs, losses, make_grad_fn, with_values
from jaxrl_llm.data.chat.hints import with_hint
from jaxrl_llm.data.chat.prompts import PromptEncoder
from jaxrl_llm.data.formats.rows import Row
from jaxrl_llm.methods.advantages import ESTIMATORS
from jaxrl_llm.methods.on_policy_distill import on_policy_distill
from jaxrl_llm.methods.policy_gradient import policy_gradient
from tests import matrix, tiny

VOCAB, TEMPERATURE, TOKENS = 16, 0.7, 512
REPLIES = [list(reply) for reply in itertools.product(range(VOCAB), repeat=2)]
ENCODER = PromptEncoder(tiny.tokenizer(), 64, [tiny.EOS])
CHAT = [{"role": "user", "content": "a?"}]
ROW = Row(0, "row 0", "1, 2", {"answer": 42})


def ids(text):
    """The tiny vocabulary has no line break, which is an unknown token."""
    return ENCODER.tokenizer.encode(text, add_special_tokens=False)


def small_model(folder, seed):
    def cut(tensors):
        tensors["model.embed_tokens.weight"] = tensors["model.embed_tokens.weight"][:VOCAB]

    return tiny.load(tiny.write_model(folder / str(seed), seed, cut, {"eos_token_id": tiny.EOS}, vocab_size=VOCAB))


def every_reply(prompt):
    return [
        Example(prompt + reply, np.arange(len(prompt) + 2) >= len(prompt), temperature=TEMPERATURE) for reply in REPLIES
    ]


def scored(model, prompt):
    return np.stack(logprobs(model, every_reply(prompt), micro_tokens=TOKENS))


CASES = [(kind, hint, "") for kind in ("sampled", "reverse_kl", "forward_kl") for hint in ("", "7: {answer}")]
CASES += [("sampled", "", "with an older sampler")]


@pytest.mark.parametrize("case", matrix.cases(CASES, narrow=CASES[:1]), ids=" ".join)
def test_the_expected_gradient_is_that_of_the_kl_at_each_position(case, tmp_path):
    loss_type, hint, is_stale = case
    student, teacher, prompt = small_model(tmp_path, 0), small_model(tmp_path, 1), ids("<s>1, 2")
    own, taught = scored(student, prompt), scored(teacher, ids("<s>7: 42\n\n1, 2") if hint else prompt)
    drawn = scored(small_model(tmp_path, 2), prompt) if is_stale else own

    def exact(outputs, batch, counts):
        p, q = outputs.logprobs, batch.values["taught"]
        terms = jnp.exp(q) * (q - p) if loss_type == "forward_kl" else jnp.exp(p) * (p - q)
        return jnp.where(batch.mask, batch.values["reached"] * terms, 0).sum(), {}

    # Each first token is in VOCAB replies, and a second one counts as often as the sampler comes to it.
    reached = np.stack([np.full(len(drawn), 1 / VOCAB), np.exp(drawn[:, 0])], axis=1)
    examples = with_values(every_reply(prompt), taught=taught, reached=reached)
    expected, kl = make_grad_fn(exact, micro_tokens=TOKENS)(student, examples)

    def by_chance(values, batch, counts):
        return jnp.where(batch.mask, batch.values["chance"] * values, 0).sum()

    objective = losses.Objective(
        advantage="none", correction="token_truncate" if is_stale else "none", correction_cap=1e9
    )
    method = on_policy_distill(
        policy_gradient(objective=objective, estimator=ESTIMATORS["none"], reduce=by_chance),
        objective=objective,
        reduce=by_chance,
        add_hint=(lambda examples, row: with_hint(examples, row, hint, ENCODER)) if hint else None,
        loss_type=loss_type,
        temperature=TEMPERATURE,
    )
    alike = {"loss_mask": [1, 1], "policy_versions": [0, 0], "finish_reason": "length", "text": ""}
    alike |= {"row": ROW, "group": 0, "prompt_ids": prompt, "temperature": TEMPERATURE}
    group = [Episode(completion_ids=x, sampler_logprobs=y, **alike) for x, y in zip(REPLIES, drawn, strict=True)]
    examples = method.prepare([group], Context(lambda _, some: logprobs(teacher, some, micro_tokens=TOKENS)))
    examples = with_values(examples, chance=np.exp(drawn.sum(1)))
    grads, found = make_grad_fn(method.loss, micro_tokens=TOKENS, outputs=method.outputs)(
        student, examples, teacher=teacher
    )
    assert kl["loss"] > 0.5 and found["loss"] == pytest.approx(kl["loss"], rel=1e-4)
    assert tiny.relative_error(grads, expected) < 1e-4


def test_the_sampled_loss_by_hand():
    def loss(logprobs):
        inputs = losses.LossInputs.from_padded(logprobs, [0.0], [[1, 1, 0]], old_logprobs=np.log([[0.5, 0.1, 1]]))
        values = losses.sampled_distillation_loss(inputs, jnp.log(jnp.array([[0.25, 0.8, np.nan]])))
        return values.sum(), values

    gradient, values = jax.jit(jax.grad(loss, has_aux=True))(np.log([[0.5, 0.2, np.nan]]))
    for found in (values, gradient):
        np.testing.assert_allclose(found, [[np.log(2), 2 * np.log(1 / 4), 0]], rtol=1e-6)


def episode(*sequences):
    """What is in brackets was sampled."""
    pieces = [[ids(x) for x in text.replace("]", "[").split("[")] for text in sequences]
    masks = [[n % 2 for n, piece in enumerate(own) for _ in piece] for own in pieces]
    starts = tuple(np.cumsum([len(mask) for mask in masks[:-1]]).tolist())
    return Example([x for own in pieces for piece in own for x in piece], np.concatenate(masks), starts=starts)


@pytest.mark.parametrize(
    ("prompt", "sequences"),
    [
        ("a string", ["<s>#a string[ goes on]"]),
        (CHAT, ["<s>u:a?</s>a:b</s>u:c#</s>a:[d</s>]u:e</s>a:[f]", "<s>u:g#</s>a:[h]"]),
        (CHAT, ["<s>u:another ending#</s>x:[h]"]),
    ],
)
def test_a_hint_ends_the_last_message_before_each_sequence_or_begins_a_string(prompt, sequences):
    row, hint = dataclasses.replace(ROW, prompt=prompt), "is 42\n\n" if isinstance(prompt, str) else "\n\nis 42"
    plain, expected = (episode(*(x.replace("#", text) for x in sequences)) for text in ("", hint))
    (found,) = with_hint([plain], row, "is {answer}", ENCODER)
    assert (found.tokens.tolist(), found.loss_mask.tolist()) == (expected.tokens.tolist(), expected.loss_mask.tolist())
    assert found.starts == expected.starts
    (found,) = with_hint([plain], dataclasses.replace(row, columns={}), "is {answer}", ENCODER)
    assert found.tokens.tolist() == plain.tokens.tolist()
