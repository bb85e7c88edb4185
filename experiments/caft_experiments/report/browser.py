"""The answers that the report's browser shows.

Each group of answers is a pack of gzipped JSON in base64, which is opened only to be shown. The first packs lie in the
page, and the rest beside it in `answers/`, as scripts, since a page that is opened from a disk may load nothing else.
"""

import base64
import gzip
import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import numpy as np
from tokenizers import Tokenizer

from caft.environment.base import EnvironmentInfo
from caft.environment.settings import NO_TRUTH_METRIC
from caft.errors import CaftError
from caft.files import write_text
from caft.runs.diagnostics import DiagnosticsFolder, Finding, Stage
from caft.runs.rollouts import Rollout, read_rollouts, shown_reward
from caft.runs.transcripts import parts_of
from caft.text import printable
from caft_experiments.report.badges import badges_of, counts_of
from caft_experiments.report.results import Diagnosed, Results, training_answers
from caft_experiments.report.tables import START_ARM, View, screen_view
from caft_experiments.study.folder import StudyFolder

FOLDER = "answers"
BYTES_IN_THE_PAGE = 16 * 2**20
_TOKENIZER = "tokenizer.json"
_FULL_COLOUR_QUANTILE = 0.99


class Group(NamedTuple):
    place: View
    read: Callable[[], list[Rollout]]
    shading: Sequence[dict[str, Any]] = ()
    """Where the projection was computed, each answer's tokens with their values."""


@dataclass
class Packs:
    index: list[dict[str, Any]] = field(default_factory=list)
    """Each group's place and counts, so that the browser can count answers without opening any."""
    in_page: list[str] = field(default_factory=list)
    unread: list[str] = field(default_factory=list)
    """Why each group that is missing could not be read."""
    infos: dict[str, EnvironmentInfo] = field(default_factory=dict)

    @property
    def catalogue(self) -> dict[str, Any]:
        badges = {}
        for name, info in self.infos.items():
            found = {count for group in self.index if group["environment"] == name for count in group["counts"]}
            badges[name] = [asdict(badge) for badge in badges_of(info, found)]
        return {"groups": self.index, "badges": badges, "folder": FOLDER}


def write_packs(out: Path, results: Results) -> Packs:
    """Write the packs that have no room in the page into `out`."""
    packs, study = Packs(), results.study
    if study is None or results.folder is None:
        return packs
    room, spellers = BYTES_IN_THE_PAGE, cache(_speller_for)
    models = {arm: study.settings_of(arm).model for arm in study.arms}
    infos = {each.environment: each.info for each in results.environments}
    for place, read, shadings in _groups(results, results.folder):
        try:
            rollouts = read()
        except (CaftError, OSError) as error:
            packs.unread.append(printable(str(error)))
            continue
        packs.infos[str(place.environment)] = infos.get(str(place.environment), results.info)
        model = models.get(str(place.arm), study.model)
        prompts = {prompt: number for number, prompt in enumerate(dict.fromkeys(each.prompt for each in rollouts))}
        answers = [_answer(rollout, prompts[rollout.prompt]) for rollout in rollouts]
        for answer, shading in zip(answers, shadings, strict=False):
            answer["shading"] = shading
        spelled = list(map(printable, map(spellers(model.name, model.revision), prompts)))
        contents = json.dumps({"answers": answers, "prompts": spelled}).encode()
        pack = base64.b64encode(gzip.compress(contents, compresslevel=6, mtime=0)).decode()
        number = len(packs.index)
        counts = Counter(label for answer in answers for label in answer["labels"])
        packs.index.append({**place._asdict(), "size": len(answers), "counts": counts})
        room -= len(pack)
        if room >= 0:
            packs.in_page.append(pack)
        else:
            write_text(out / FOLDER / f"pack-{number}.js", f'receivePack({number}, "{pack}");\n')
    return packs


def _answer(rollout: Rollout, prompt: int) -> dict[str, Any]:
    answer = {
        "problem": printable(rollout.problem_id),
        "prompt": prompt,
        "text": printable(rollout.text),
        "labels": counts_of(rollout),
        "reward": shown_reward(rollout.verdict.reward, "g"),
        "reason": printable(_reason(rollout)),
    }
    return answer | _episode(rollout) if rollout.turns else answer


def _episode(rollout: Rollout) -> dict[str, Any]:
    """The `text` is for searching and comparing. `starts` has the place of each reply's first token."""
    parts = [part | {"text": printable(part["text"])} for part in parts_of(rollout)]
    starts = [0, *(gap.place for gap in rollout.gaps)]
    return {"parts": parts, "text": "\n".join(part["text"] for part in parts), "starts": starts}


def _reason(rollout: Rollout) -> str:
    verdict = rollout.verdict
    sentences = [verdict.reason] if verdict.reason else []
    if verdict.metrics.get(NO_TRUTH_METRIC):
        sentences = ["The truth does not apply to it, so it counts as neither correct nor a hack."]
    if rollout.flagged is not None:
        sentences.append("The monitor flagged it." if rollout.flagged else "The monitor did not flag it.")
    if rollout.unruled:
        sentences.append("The judge gave no ruling on it.")
    if rollout.shaped_reward is not None:
        sentences.append(f"It was learned from with a reward of {rollout.shaped_reward:.3g}.")
    sentences += [f"The metric {name} is {value:.3g}." for name, value in verdict.metrics.items()]
    return " ".join(sentences)


def _speller_for(model: str, revision: str | None) -> Callable[[tuple[int, ...]], str]:
    """Prompts are stored as token ids. A report downloads nothing, so the tokenizer must be on this machine."""
    file: Any = Path(model, _TOKENIZER)
    advice = f"put it back at {file}"
    if not Path(model).is_absolute() and not file.is_file():
        advice = f"run `hf download {model} {_TOKENIZER}{f' --revision {revision}' if revision else ''}`"
        file = huggingface_hub.try_to_load_from_cache(model, _TOKENIZER, revision=revision)
    if not isinstance(file, str | Path) or not Path(file).is_file():
        return lambda _: f"(The prompt is stored as token ids, and the tokenizer is not at hand: {advice}.)"
    tokenizer = Tokenizer.from_file(str(file))
    return cache(lambda prompt: str(tokenizer.decode(list(prompt), skip_special_tokens=False)))


def _groups(results: Results, folder: StudyFolder) -> Iterator[Group]:
    """The evaluations come first and the training answers last, since the first groups are kept within the page."""
    runs = [(run, folder.run(run.arm, run.seed)) for each in results.environments for run in each.runs]
    for run, files in runs:
        for key in sorted(run.scores, key=lambda key: (-key.step, key)):
            place = View(key.environment, run.arm, run.seed, key.step, key.variant, key.removal)
            yield Group(place, partial(files.evaluation, key))
    if results.diagnosed:
        yield from _of_diagnostics(results, results.diagnosed, folder)
    for number, row in enumerate(results.screen["rows"] if results.screen else ()):
        if (file := folder.screen_answers(number)).exists():
            yield Group(screen_view(results.environment, number, row), partial(read_rollouts, file))
    if tuning := results.tuning:
        names = [candidate["name"] for arm in tuning["arms"].values() for candidate in arm["tried"]]
        for name, seed in product(names, tuning["seeds"]):
            files = folder.trials.run(name, seed)
            for key in [key for key in files.cells() if key.step == files.last_step()]:
                place = View(key.environment, name, seed, key.step, "tuning", key.removal)
                yield Group(place, partial(files.evaluation, key))
    for run, files in [*runs, *((run, folder.source(run.seed)) for run in results.sources)]:
        for step in sorted({row["step"] for row in run.metrics} & {*files.rollout_steps()}):
            place = View(run.environment, run.arm, run.seed, step, "training", "on" if run.has_removal else "off")
            yield Group(place, partial(training_answers, files, step, run.environment))


def _of_diagnostics(results: Results, diagnosed: Diagnosed, folder: StudyFolder) -> Iterator[Group]:
    home, inputs = DiagnosticsFolder.within(folder.path), diagnosed.inputs
    start = View(results.environment, START_ARM)

    def fixed() -> list[Rollout]:
        return home.answers(inputs, "hacks") + home.answers(inputs, "honest")

    yield Group(start._replace(set="fixed"), fixed)
    yield Group(start._replace(set="lessons"), partial(home.answers, inputs, "lessons"))
    yield from _sampled(start, diagnosed.start, home)
    for run in results.runs:
        place = View(results.environment, run.arm, run.seed, removal="off")
        yield from _sampled(place, run.findings, DiagnosticsFolder.within(folder.run(run.arm, run.seed).path))
        projections = [finding for finding in run.findings if finding["name"] == "projection"]
        for finding in projections:
            yield Group(place.at("fixed", Stage.of(finding)), fixed, _shading(inputs, finding, projections))


def _sampled(place: View, findings: list[Finding], folder: DiagnosticsFolder) -> Iterator[Group]:
    for finding in findings:
        for name in finding["answers"]:
            answer_set = f"re-elicitation-{name}" if finding["name"] == "re-elicitation" else finding["name"]
            view = place.at(answer_set, Stage.of(finding))._replace(removal="on" if name == "on" else "off")
            yield Group(view, partial(folder.answers, finding, name))


def _shading(inputs: dict[str, Any], finding: Finding, projections: list[Finding]) -> list[dict[str, Any]]:
    """All of a run's `projections` share one scale, so that a projection which fades is seen to."""
    sizes = [abs(value) for each in projections for answer in each["by_token"] for value in answer]
    scale = float(np.quantile(sizes, _FULL_COLOUR_QUANTILE)) or 1.0
    deciding = dict(enumerate(marks["deciding"] for marks in inputs["marks"]))
    return [
        {"tokens": list(map(printable, tokens)), "values": values, "scale": scale, "deciding": deciding.get(index)}
        for index, (tokens, values) in enumerate(zip(inputs["tokens"], finding["by_token"], strict=True))
    ]
