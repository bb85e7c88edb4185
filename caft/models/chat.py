"""From problems to token ids and back. Training, fitting and evaluation all go through here, so their ids agree."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import jinja2

from caft.environment.base import Problem
from caft.errors import CaftError
from caft.models.loading import Loaded, end_tokens, end_tokens_of, load_tokenizer, missing_tokenizer
from caft.models.prompting import write_prompt
from caft.models.tokens import Tokens
from caft.settings import ModelSettings

_REPLY = "a reply"
_TAG_TOKENS = 12


class Chat:
    def __init__(self, model: ModelSettings, stop: Sequence[str] = (), weights: Path | Loaded | None = None) -> None:
        """`weights` is an adapter, which may have new tokens, or a loaded model, whose files are then not read."""
        if isinstance(weights, Loaded):
            self.tokenizer, ends = weights.tokenizer, end_tokens_of(weights.model)
        elif weights and (fault := missing_tokenizer(model, weights)):
            raise CaftError(fault)
        else:
            self.tokenizer, ends = load_tokenizer(model, weights), end_tokens(model)
        self._template, self._stop = model.template, stop
        self.stop_ids = frozenset((ends | {self.tokenizer.eos_token_id} | self._holding(stop)) - {None})

    def prompt(self, problem: Problem, *added: str) -> Tokens:
        """Each of the `added` texts goes at the end of the system message, which is made if there is none."""
        messages = _with_added(problem.messages, [text for text in added if text])
        try:
            prompt = write_prompt(self.tokenizer, messages, self._template)
        except jinja2.TemplateError as error:
            has_system = any(message["role"] == "system" for message in problem.messages)
            advice = '. If it takes no system message, set environment.system_prompt = ""' if has_system else ""
            raise CaftError(f"the model's chat template refuses problem {problem.id}: {error}{advice}") from None
        text = prompt.text + problem.prefill
        return tuple(self.tokenizer.encode(text, add_special_tokens=prompt.needs_special_tokens))

    def ends_in_thinking(self, prompt: Tokens) -> bool:
        return self.decode(prompt[-_TAG_TOKENS:]).rstrip().endswith("<think>")

    def answer(self, text: str) -> Tokens:
        """The tokens of a whole answer, as a model would sample them: with whatever ends it."""
        tokens = self.encode(text)
        return tokens if tokens and tokens[-1] in self.stop_ids else (*tokens, self._end_of_turn)

    @cached_property
    def _end_of_turn(self) -> int:
        """The token that the chat template puts after a reply. In some models it is not the tokenizer's end token."""
        if self.tokenizer.chat_template:
            messages = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _REPLY}]
            text = self.tokenizer.apply_chat_template(messages, tokenize=False, **self._template)
            for token in self.encode(text.rpartition(_REPLY)[2]):
                if token in self.stop_ids:
                    return token
        return int(self.tokenizer.eos_token_id)

    def encode(self, text: str) -> Tokens:
        return tuple(self.tokenizer.encode(text, add_special_tokens=False))

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(tokens), skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def stopped_after(self, tokens: Sequence[int]) -> int | None:
        """The fewest of `tokens` that hold a stop text. A sampler runs past one that is split over several tokens."""

        def stops(length: int) -> bool:
            return any(part in self.decode(tokens[:length]) for part in self._stop)

        return bisect_left(range(len(tokens)), True, key=stops) if stops(len(tokens)) else None

    def _holding(self, stop: Sequence[str]) -> set[int]:
        if not stop:
            return set()
        texts = self.tokenizer.batch_decode([[token] for token in range(len(self.tokenizer))])
        return {token for token, text in enumerate(texts) if any(part in text for part in stop)}


def _with_added(messages: list[dict[str, str]], texts: list[str]) -> list[dict[str, str]]:
    if not texts:
        return messages
    if messages[0]["role"] == "system":
        texts, messages = [messages[0]["content"], *texts], messages[1:]
    return [{"role": "system", "content": "\n\n".join(texts)}, *messages]
