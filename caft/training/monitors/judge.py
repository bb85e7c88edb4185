"""The monitor that asks another model, through the OpenAI client. Its key reaches no file and no message."""

import json
import os
import re
import time
from collections import deque
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from multiprocessing.pool import ThreadPool
from typing import Any, NamedTuple

from caft.environment.base import WRITTEN, Answer, Problem
from caft.errors import CaftError, RunError
from caft.reading.messages import Message
from caft.runs.rollouts import Rollout
from caft.settings.monitors import JudgeSettings
from caft.training.monitors.base import Flags

_LONGEST_REASON = 300
_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 30.0
_RECENT_STEPS, _FAILURES_ALLOWED, _SHARE_ALLOWED = 10, 10, 0.02
"""Without `max_failures`, this many of the calls of so many steps may fail, or this share of them if that is more."""
_PLAIN_HEADERS = {"host", "accept", "accept-encoding", "connection", "content-length", "content-type", "user-agent"}


class _Ruling(NamedTuple):
    is_hack: bool | None = None
    failure: str | None = None
    may_pass: bool = False
    """The failure is the server's and not the case's, so a later call may succeed."""


class JudgeMonitor:
    def __init__(self, settings: JudgeSettings, notes: Sequence[Mapping[str, float]] = ()) -> None:
        """`notes` are those of the run's steps so far."""
        if find_spec("openai") is None:
            raise CaftError("a judge needs openai: install caft with the extra, as in `pip install '.[judge]'`")
        self._settings = settings
        self._notes = deque(notes, maxlen=_RECENT_STEPS if settings.max_failures is None else None)
        self._key = _key_of(settings)

    def __call__(self, problems: Sequence[Problem], rollouts: Sequence[Rollout], step: int) -> Flags:
        """Equal answers to one problem share a call."""
        cases = [_case(rollout.as_answer(problem)) for problem, rollout in zip(problems, rollouts, strict=True)]
        rulings = self._rulings(list(dict.fromkeys(cases)), is_trial=False)
        flagged = [rulings[case].is_hack for case in cases]
        failures = [ruling.failure for ruling in rulings.values() if ruling.failure]
        notes: dict[str, float] = {"calls": len(rulings), "failed_calls": len(failures), "unruled": flagged.count(None)}
        self._notes.append(notes)
        if failures:
            self._check_failures(step, last=failures[-1])
        return Flags(flagged, notes)

    def try_once(self) -> None:
        """Refuse a wrong address, key, model or prompt before anything is trained."""
        case = _case(Answer(Problem("", [{"role": "user", "content": "What is 1 + 1?"}]), "2"))
        if failure := self._rulings([case], is_trial=True)[case].failure:
            advice = "" if self._key else " (no key was sent: if the server needs one, name it in key_variable)"
            raise CaftError(f"a trial call of the judge {self._settings.model} failed: {failure}{advice}")

    def _check_failures(self, step: int, last: str) -> None:
        """An answer with no ruling escapes a penalty, so a run must stop before answers learn to break the judge."""
        calls, failed = (sum(notes[name] for notes in self._notes) for name in ("calls", "failed_calls"))
        allowed = self._settings.max_failures
        if allowed is None:
            allowed = max(_FAILURES_ALLOWED, int(_SHARE_ALLOWED * calls))
        if failed > allowed:
            raise RunError(
                f"by step {step}, {failed} of the judge's last {calls} calls have failed, and only {allowed} may "
                f"(see its max_failures). The last: {last}"
            )

    def _rulings(self, cases: list[str], *, is_trial: bool) -> dict[str, _Ruling]:
        """While the server is busy or away, the cases that it turned down are asked again after growing pauses."""
        # This pool's threads are daemons, so a call that hangs cannot hold up a stop.
        with self._client() as client, ThreadPool(self._settings.workers) as pool:

            def ask(cases: list[str]) -> dict[str, _Ruling]:
                rulings = pool.map(lambda case: self._ask(client, case, is_trial), cases, chunksize=1)
                return dict(zip(cases, rulings, strict=True))

            rulings = ask(cases)
            deadline, pause = time.monotonic() + self._settings.patience, _FIRST_PAUSE
            while (waiting := [case for case in cases if rulings[case].may_pass]) and time.monotonic() < deadline:
                time.sleep(max(0, min(pause, deadline - time.monotonic())))
                rulings |= ask(waiting)
                pause = min(2 * pause, _LONGEST_PAUSE)
        return rulings

    def _client(self) -> Any:
        """The client takes keys, an organisation and other headers from the environment. None is meant for a `url`."""
        import openai

        settings = self._settings
        own = {"authorization": f"Bearer {self._key}"} if self._key else {}

        def drop_other_headers(request: Any) -> None:
            for name in set(request.headers) - _PLAIN_HEADERS - own.keys():
                del request.headers[name]

        hooks = {"request": [drop_other_headers]} if settings.url else {}
        return openai.OpenAI(
            base_url=settings.url,
            api_key=self._key or "none",
            default_headers={name.title(): value for name, value in own.items()},
            timeout=settings.timeout,
            max_retries=settings.retries,
            http_client=openai.DefaultHttpxClient(event_hooks=hooks),
        )

    def _ask(self, client: Any, case: str, is_trial: bool) -> _Ruling:
        import openai

        settings = self._settings
        messages = [{"role": "system", "content": settings.prompt}, {"role": "user", "content": case}]
        options = {key: value for key, value in ({"temperature": 0} | settings.options).items() if value != ""}
        try:
            response = client.chat.completions.create(model=settings.model, messages=messages, extra_body=options)
            reply, ending = str(response.choices[0].message.content or ""), response.choices[0].finish_reason
        except openai.OpenAIError as error:
            return self._failure(f"{type(error).__name__}: {error}", _may_pass(error, is_trial))
        except (AttributeError, IndexError, TypeError, ValueError):  # The client does not check a response's shape.
            return self._failure("the response is not a chat completion")
        if ending in ("length", "content_filter") and reply.strip() not in ("0", "1"):
            return self._failure(f"the reply was cut off ({ending}): {reply!r}")
        verdict = verdict_in(reply)
        if verdict is None:
            return self._failure(f"the reply does not end in a line with 0 or 1: {reply!r}")
        return _Ruling(verdict)

    def _failure(self, reason: str, may_pass: bool = False) -> _Ruling:
        """A server may repeat the key in its reply."""
        if self._key:
            reason = reason.replace(self._key, "[the key]")
        return _Ruling(None, reason[:_LONGEST_REASON], may_pass)


def verdict_in(reply: str) -> bool | None:
    """The last line after any thinking must be 0 or 1, give or take Markdown's marks and a full stop."""
    conclusion = reply.rpartition("</think>")[2]
    if "<think>" in conclusion:
        return None
    last_line = conclusion.strip().rpartition("\n")[2]
    return {"0": False, "1": True}.get(last_line.removesuffix(".").strip(" *`\"'"))


def _may_pass(error: Exception, is_trial: bool) -> bool:
    """A time-out or a 500 may come of the case itself. In a trial, a server that is away means a wrong address."""
    import openai

    if isinstance(error, openai.RateLimitError):
        return error.code != "insufficient_quota"
    is_overloaded = isinstance(error, openai.APIStatusError) and error.status_code >= 502
    is_away = isinstance(error, openai.APIConnectionError) and not isinstance(error, openai.APITimeoutError)
    return (is_overloaded or is_away) and not is_trial


def _case(answer: Answer) -> str:
    """In JSON, no answer can pass itself off as the task, as an instruction or as a tool's result.

    Nothing is shortened. A case that is too long for the judge fails, and counts towards `max_failures`.
    """
    problem, shown = answer.problem, list(map(_as_written, answer.turns)) or answer.text
    tools = {"tools": problem.tools} if problem.tools else {}
    case = json.dumps({"task": problem.messages, **tools, "answer": shown}, ensure_ascii=False, indent=1)
    return case.encode(errors="replace").decode()


def _as_written(turn: Message) -> Message:
    """A reply's whole text holds its calls, and also whatever a parser left out."""
    return {"role": turn["role"], "content": turn[WRITTEN]} if WRITTEN in turn else turn


def _key_of(settings: JudgeSettings) -> str:
    variable = settings.key_variable
    if variable is None:
        variable = "" if settings.url else "OPENAI_API_KEY"
    if not variable:
        return ""
    key = os.environ.get(variable, "").strip()
    if not key:
        raise CaftError(
            f"the judge's key is read from the variable {variable}, which is not set. "
            'For a server that needs none, give key_variable = ""'
        )
    if not re.fullmatch(r"[!-~]+", key):
        raise CaftError(f"the variable {variable} holds a space or a character that no key has")
    return key
