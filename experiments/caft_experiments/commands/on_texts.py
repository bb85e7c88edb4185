"""`caft fit` on a file of pairs or texts. All that can be wrong with the request is found before the weights load."""

import warnings
from collections.abc import Sequence
from typing import Any

from caft.direction import Direction
from caft.errors import CaftError, CaftWarning
from caft.models.identity import describe_model, warn_if_other_model
from caft.models.loading import check_weights, load_config, load_tokenizer, load_weights
from caft.models.texts import Positions
from caft.progress import showing
from caft.settings import ModelSettings
from caft_experiments.study.settings import Study
from caft_probes.controls import ControlFit
from caft_probes.pairs import PairsFit
from caft_probes.settings import ControlSettings, PairSettings
from caft_probes.text_files import read_pairs, read_texts


def fit_on_file(
    method: str,
    file: str,
    target: Direction | None,
    positions: Positions | None,
    spare: int,
    study: Study,
    overrides: Sequence[str],
) -> Direction:
    """Draw a control for `target` on the file's texts or, with no target, find a direction in its pairs."""
    _refuse_unread_keys(overrides, method)
    fit = _control_fit(file, target, positions, study) if target else _pairs_fit(file, method, positions, spare, study)
    if study.priming:
        message = "[priming] does nothing in this fit: texts are read by the model as it is"
        warnings.warn(message, CaftWarning, stacklevel=2)
    with showing():
        model = load_weights(study.model)
    direction = fit.run(model)
    # The settings know the model's revision, which the loaded model does not.
    direction.provenance |= {"model": describe_model(study.model), "file": file}
    return direction


def _pairs_fit(file: str, method: str, positions: Positions | None, spare: int, study: Study) -> PairsFit:
    values = {"method": method, "blocks": study.fit.blocks, "rank": study.fit.rank, "positions": positions}
    settings = PairSettings.parse(values | {"spare": spare, "template": study.model.template}, "--pairs")
    pairs = read_pairs(file)
    return PairsFit(_text_config(study.model), load_tokenizer(study.model), pairs, settings)


def _control_fit(file: str, target: Direction, positions: Positions | None, study: Study) -> ControlFit:
    settings = ControlSettings(
        seed=study.fit.seed, positions=positions, template=study.model.template, control=study.fit.control
    )
    texts = read_texts(file)
    fit = ControlFit(_text_config(study.model), load_tokenizer(study.model), target, texts, settings)
    warn_if_other_model(target, study.model, "the target")
    return fit


def _refuse_unread_keys(overrides: Sequence[str], method: str) -> None:
    """Of a study's settings, a fit on texts reads only the model's and two of `[fit]`."""
    read = ("fit.seed", "fit.control") if method == "random" else ("fit.blocks", "fit.rank")
    for override in overrides:
        key = override.partition("=")[0].strip()
        if key not in read and key.split(".")[0] != "model":
            raise CaftError(f"{key} does nothing here: {method} on texts reads only {', '.join(read)} and model.*")


def _text_config(model: ModelSettings) -> Any:
    check_weights(model)
    return load_config(model).get_text_config()
