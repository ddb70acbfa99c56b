"""Turns given replies into token ids, with a mark on those that are scored."""

from collections.abc import Sequence

import numpy as np

from jaxrl_llm.data.batch import Example
from jaxrl_llm.data.chat.prompts import PromptEncoder
from jaxrl_llm.data.chat.template import MARK
from jaxrl_llm.data.formats.conversation import Messages, is_trained
from jaxrl_llm.data.formats.rows import Row, shared_start
from jaxrl_llm.data.limits import LONGEST, Limit
from jaxrl_llm.data.stream import SkipRow
from jaxrl_llm.errors import UserError


class ReplyEncoder:
    """A prompt gets the ids that a sampler would be given, and a reply's scored ids are those it would have drawn."""

    def __init__(self, encode: PromptEncoder, prompt_limit: Limit = LONGEST, limit: Limit = LONGEST) -> None:
        self._encode, self._stop_ids = encode, set(encode.stop_ids)
        self._prompt_limit, self._limit = prompt_limit, limit
        eos = encode.tokenizer.eos_token_id
        self._eos = list(encode.stop_ids[:1]) if eos is None else [eos]

    def scored(self, row: Row) -> list[list[Example]]:
        """For each reply: its assistant turns or its text, each with one stop token. Usually that is one sequence."""
        self._check_replies(row)
        if not isinstance(row.prompt, str):
            return [self._turns(row, row.prompt, reply) for reply in row.replies if not isinstance(reply, str)]
        texts = [reply for reply in row.replies if isinstance(reply, str)]
        if row.prompt:
            start = len(prompt := self._encode(row, self._prompt_limit))
            wholes = [prompt + self._encode.following(row, row.prompt, text, self._limit) for text in texts]
        else:
            wholes = [self._ids(row, text, self._limit) for text in texts]
            start = shared_start(*wholes) if len(wholes) > 1 else 1
        wholes = [self._terminated(whole, start) for whole in wholes]
        if not start:
            raise SkipRow("it has no prompt, and its replies have no common start to serve as one")
        return [[self._example(whole, [(start, len(whole))], start)] for whole in wholes]

    def whole(self, row: Row, reply: str | Messages, is_sampled: bool = True) -> list[int]:
        """The prompt and a reply as one text, which is how reward models read them. A sampled one is never refused."""
        if isinstance(row.prompt, str):
            return self._terminated(self._ids(row, f"{row.prompt}{reply}", self._limit), 0)
        assert not isinstance(reply, str)
        template, chat = self._encode.template, row.conversation(row.prompt + reply)
        try:
            text = template.render(chat) if is_sampled else template.checked(chat)
        except UserError:
            if not is_sampled:
                raise
            # Mistral's templates refuse a turn without words, which a model may well write.
            marked = [x | {"content": x["content"] + MARK} for x in reply]
            text = template.render(chat.of(row.prompt + marked)).replace(MARK, "")
        return self._ids(row, text, self._limit)

    def judged(self, row: Row) -> list[list[int]]:
        """What a reward model is trained on: `whole` for each of the row's replies, within the limits."""
        self._check_replies(row)
        if row.prompt:
            self._encode(row, self._prompt_limit)
        wholes = [self.whole(row, reply, is_sampled=False) for reply in row.replies]
        self._limit.check(max(map(len, wholes)))
        return wholes

    def steps(self, row: Row, separator: str) -> tuple[list[int], list[int]]:
        """The prompt and the steps, each tokenised alone and followed by `separator`; and where each step ends."""
        if not row.replies:
            raise SkipRow("it has no steps, so there is nothing to score")
        ids, ends = self._encode(row, self._prompt_limit), []
        for step in row.replies:
            ids += self._encode.plain(row, str(step), self._limit) + self._encode.plain(row, separator)
            ends.append(len(ids) - 1)
        self._limit.check(len(ids))
        return ids, ends

    def _turns(self, row: Row, prompt: Messages, reply: Messages) -> list[Example]:
        """A template may rewrite earlier turns, as by dropping their reasoning. The next then starts a sequence."""
        messages = prompt + reply
        sequences: list[tuple[list[int], list[tuple[int, int]]]] = []
        for turn in range(max(len(prompt), 1), len(messages)):
            if not is_trained(messages[turn]):
                continue
            before, text = self._encode.template.last_turn(row.conversation(messages[: turn + 1]))
            start = self._encode.plain(row, before, self._limit if sequences else self._prompt_limit)
            context, joint = self._encode.with_bos(start), self._encode.plain(row, before + text, self._limit)
            is_fused = joint[: len(start)] != start
            written = self._encode.following(row, "\n", text, self._limit) if is_fused else joint[len(start) :]
            if not context or not written:
                raise UserError(f"{row.where}: the model's chat template doesn't append an assistant's turn.")
            ids = context + self._up_to_the_stop(written)
            extends = sequences and sequences[-1][0] == context[: len(sequences[-1][0])]
            sequences.append((ids, [*(sequences.pop()[1] if extends else []), (len(context), len(ids))]))
        if not sequences:
            raise SkipRow("it has no assistant turn to train on after a prompt, so there is nothing to score")
        return [self._example(ids, spans, sequences[0][1][0][0]) for ids, spans in sequences]

    def _up_to_the_stop(self, turn: list[int]) -> list[int]:
        """What a template writes after the token that ends a turn, such as a line break, was never the model's."""
        stops = [n for n, token in enumerate(turn) if token in self._stop_ids]
        while len(stops) > 1 and not self._encode.tokenizer.decode(turn[stops[-2] + 1 : stops[-1]]).strip():
            stops.pop()
        return turn[: stops[-1] + 1] if stops else turn + self._eos

    def _terminated(self, ids: list[int], start: int) -> list[int]:
        return ids if len(ids) > start and ids[-1] in self._stop_ids else ids + self._eos

    def _example(self, ids: list[int], spans: Sequence[tuple[int, int]], prompt_tokens: int) -> Example:
        self._prompt_limit.check(prompt_tokens)
        self._limit.check(len(ids))
        scored = np.zeros(len(ids), bool)
        for start, end in spans:
            scored[start:end] = True
        if not scored.any():
            raise SkipRow("a reply has no tokens, so there is nothing to score")
        return Example(np.array(ids, np.int32), scored)

    def _check_replies(self, row: Row) -> None:
        for reply in row.replies:
            if not reply or (not isinstance(reply, str) and not any(x["content"] or is_trained(x) for x in reply)):
                raise SkipRow("a reply is empty or missing, so there is nothing to score")
        if len(row.replies) == 2 and row.replies[0] == row.replies[1]:
            raise SkipRow("`chosen` and `rejected` are identical")

    def _ids(self, row: Row, text: str, limit: Limit) -> list[int]:
        return self._encode.with_bos(self._encode.plain(row, text, limit))
