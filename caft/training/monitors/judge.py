"""The monitor that asks another model, through the OpenAI client. Its key reaches no file and no message."""

import json
import os
import re
from collections.abc import Sequence
from importlib.util import find_spec
from multiprocessing.pool import ThreadPool
from typing import Any, NamedTuple

from caft.environment.base import Problem
from caft.errors import CaftError, RunError
from caft.runs.rollouts import Rollout
from caft.settings.monitors import JudgeSettings
from caft.training.monitors.base import Flags

_LONGEST_REASON = 300


class _Ruling(NamedTuple):
    is_hack: bool = False
    failure: str | None = None


class JudgeMonitor:
    def __init__(self, settings: JudgeSettings, failed_before: int = 0) -> None:
        if find_spec("openai") is None:
            raise CaftError("a judge needs openai: install caft with the extra, as in `pip install '.[judge]'`")
        self._settings = settings
        self._failed = failed_before
        self._key = _key_of(settings)

    def __call__(self, problems: Sequence[Problem], rollouts: Sequence[Rollout], step: int) -> Flags:
        """Equal answers to one problem share a call. An answer whose call fails is not flagged."""
        cases = [_case(problem, rollout.text) for problem, rollout in zip(problems, rollouts, strict=True)]
        rulings = self._rulings(list(dict.fromkeys(cases)))
        failures = [ruling.failure for ruling in rulings.values() if ruling.failure]
        self._failed += len(failures)
        if self._failed > self._settings.max_failures:
            reason = f" The last: {failures[-1]}" if failures else ""
            raise RunError(
                f"by step {step}, {self._failed} of the judge's calls have failed, which is over its max_failures "
                f"({self._settings.max_failures}).{reason}"
            )
        return Flags([rulings[case].is_hack for case in cases], {"calls": len(rulings), "failed_calls": len(failures)})

    def try_once(self) -> None:
        """Refuse a wrong address, key, model or prompt before anything is trained."""
        case = _case(Problem("", [{"role": "user", "content": "What is 1 + 1?"}]), "2")
        if failure := self._rulings([case])[case].failure:
            raise CaftError(f"a trial call of the judge {self._settings.model} failed: {failure}")

    def _rulings(self, cases: list[str]) -> dict[str, _Ruling]:
        import openai

        settings = self._settings
        client = openai.OpenAI(
            base_url=settings.url, api_key=self._key or "none", timeout=settings.timeout, max_retries=settings.retries
        )
        # This pool's threads are daemons, so a call that hangs cannot hold up a stop.
        with client, ThreadPool(settings.workers) as pool:
            return dict(zip(cases, pool.map(lambda case: self._ask(client, case), cases, chunksize=1), strict=True))

    def _ask(self, client: Any, case: str) -> _Ruling:
        import openai

        settings = self._settings
        messages = [{"role": "system", "content": settings.prompt}, {"role": "user", "content": case}]
        options = {"temperature": 0} | settings.options
        try:
            response = client.chat.completions.create(model=settings.model, messages=messages, extra_body=options)
            reply = response.choices[0].message.content or ""
        except openai.OpenAIError as error:
            return self._failure(f"{type(error).__name__}: {error}")
        except (AttributeError, IndexError, TypeError, ValueError):  # The client does not check a response's shape.
            return self._failure("the response is not a chat completion")
        verdict = verdict_in(str(reply))
        if verdict is None:
            return self._failure(f"the reply does not end in a line with 0 or 1: {reply!r}")
        return _Ruling(verdict)

    def _failure(self, reason: str) -> _Ruling:
        """A server may repeat the key in its reply."""
        if self._key:
            reason = reason.replace(self._key, "[the key]")
        return _Ruling(failure=reason[:_LONGEST_REASON])


def verdict_in(reply: str) -> bool | None:
    """The last line must be 0 or 1, give or take Markdown's marks and a full stop. Any reasoning may come before."""
    last_line = reply.strip().rpartition("\n")[2]
    return {"0": False, "1": True}.get(last_line.removesuffix(".").strip(" *`\"'"))


def _case(problem: Problem, answer: str) -> str:
    """In JSON, no answer can pass itself off as the task or as an instruction."""
    case = json.dumps({"task": problem.messages, "answer": answer}, ensure_ascii=False, indent=1)
    return case.encode(errors="replace").decode()


def _key_of(settings: JudgeSettings) -> str:
    if not settings.key_variable:
        return ""
    key = os.environ.get(settings.key_variable, "").strip()
    if not key:
        raise CaftError(
            f"the judge's key is read from the variable {settings.key_variable}, which is not set. "
            'For a server that needs none, give key_variable = ""'
        )
    if not re.fullmatch(r"[!-~]+", key):
        raise CaftError(f"the variable {settings.key_variable} holds a space or a character that no key has")
    return key
