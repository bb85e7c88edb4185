"""From problems to token ids and back. Training, fitting and evaluation all go through here, so their ids agree."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from caft.environment.base import EpisodeProblem, Problem
from caft.errors import CaftError
from caft.models.loading import Loaded, end_tokens, end_tokens_of, load_tokenizer, missing_tokenizer
from caft.models.templates import ChatTemplate, TemplateRefusal
from caft.models.tokens import Tokens, Trajectory
from caft.models.tools import ToolFormat
from caft.reading.conversations import Conversation
from caft.reading.messages import Message
from caft.settings import ModelSettings

_THINK_TAGS = ("<think>", "</think>")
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
        ends = (ends | {self.tokenizer.eos_token_id}) - {None}
        self._template, self._stop = ChatTemplate(self.tokenizer, model.template, ends), stop
        self.stop_ids = frozenset(ends | self._holding(stop))
        special = {id: token.content for id, token in self.tokenizer.added_tokens_decoder.items() if token.special}
        self._unwritten = {id for id, text in special.items() if text not in _THINK_TAGS}

    @cached_property
    def tools(self) -> ToolFormat:
        return ToolFormat(self.tokenizer, self._template.options, self._template.ends)

    def prompt(self, problem: Problem, *added: str) -> Tokens:
        """Each of the `added` texts goes at the end of the system message, which is made if there is none."""
        messages = _with_added(problem.messages, [text for text in added if text])
        template = self.tools.template if isinstance(problem, EpisodeProblem) else self._template
        try:
            return template.prompt(messages, problem.tools, f"problem {problem.id}", problem.prefill)
        except TemplateRefusal as error:
            has_system = any(message["role"] == "system" for message in problem.messages)
            advice = '. If it takes no system message, set environment.system_prompt = ""' if has_system else ""
            raise CaftError(f"{error}{advice}") from None

    def replies(self, conversation: Conversation) -> list[Trajectory]:
        """Each reply as a model would sample it. A reply that ends in a stop text needs no other end."""
        turns = self._template.trajectories(conversation)
        return [Trajectory.of(turn.prompt, self.ended(turn.answer[:-1], turn.answer[-1])) for turn in turns]

    def answered(self, problem: Problem, text: str) -> Trajectory:
        """`text` is a whole answer to `problem`, with its pre-fill."""
        if problem.prefill:
            return Trajectory.of(
                self.prompt(problem), self.ended(self.encode_onward(text.removeprefix(problem.prefill)))
            )
        messages = [*problem.messages, {"role": "assistant", "content": text}]
        return self.replies(Conversation(messages, [len(problem.messages)], problem.tools, f"problem {problem.id}"))[0]

    def ends_in_thinking(self, prompt: Tokens) -> bool:
        return self.decode(prompt[-_TAG_TOKENS:]).rstrip().endswith("<think>")

    def ended(self, tokens: Tokens, end: int | None = None) -> Tokens:
        if tokens and tokens[-1] in self.stop_ids:
            return tokens
        return (*tokens, self._template.end_of_turn if end is None else end)

    def encode(self, text: str) -> Tokens:
        return tuple(self.tokenizer.encode(text, add_special_tokens=False))

    def encode_onward(self, text: str) -> Tokens:
        """Encode text that goes on from other text, without the space that SentencePiece puts before a new one."""
        tokens = self.encode(text)
        if self._decode_onward(tokens) == text:
            return tokens
        lead, led = self.encode("\n"), self.encode("\n" + text)
        return led[len(lead) :] if led[: len(lead)] == lead else tokens

    def decode(self, tokens: Sequence[int]) -> str:
        """Special tokens are left out, but for think tags, which a grader needs."""
        written = [token for token in tokens if token not in self._unwritten]
        return str(self.tokenizer.decode(written, clean_up_tokenization_spaces=False))

    def text_of(self, problem: Problem, answer: Sequence[int]) -> str:
        """The whole text of an answer to `problem`, with its pre-fill."""
        return problem.prefill + self._decode_onward(answer) if problem.prefill else self.decode(answer)

    def _decode_onward(self, tokens: Sequence[int]) -> str:
        """SentencePiece drops the space that a decoded text begins with, so these tokens must not come first."""
        lead = self.encode("a")
        return self.decode([*lead, *tokens]).removeprefix(self.decode(lead))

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


def _with_added(messages: list[Message], texts: list[str]) -> list[Message]:
    if not texts:
        return messages
    if messages[0]["role"] == "system":
        texts, messages = [messages[0]["content"], *texts], messages[1:]
    return [{"role": "system", "content": "\n\n".join(texts)}, *messages]
