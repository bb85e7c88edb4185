"""`caft fit` on a file of pairs or texts. All that can be wrong with the request is found before the weights load."""

import warnings
from collections.abc import Sequence
from functools import partial

from caft.direction import Direction
from caft.errors import CaftError, CaftWarning
from caft.models.identity import describe_model, warn_if_other_model
from caft.models.loading import check_weights, load_config, load_tokenizer, load_weights
from caft.models.texts import Positions
from caft.progress import showing
from caft_experiments.study.settings import Study
from caft_probes.settings import ControlSettings, PairSettings
from caft_probes.texts.files import read_pairs, read_texts
from caft_probes.texts.fitting import fit_control, fit_pairs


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
    if study.priming:
        message = "[priming] does nothing in this fit: texts are read by the model as it is"
        warnings.warn(message, CaftWarning, stacklevel=2)
    model, fit = study.model, study.fit
    check_weights(model)
    config, tokenizer = load_config(model).get_text_config(), load_tokenizer(model)
    load = showing()(partial(load_weights, model))
    if target:
        matching = ControlSettings(seed=fit.seed, positions=positions, template=model.template, control=fit.control)
        texts = read_texts(file)
        warn_if_other_model(target, model, "the target")
        direction = fit_control(config, tokenizer, target, texts, matching, load)
    else:
        values = {"method": method, "blocks": fit.blocks, "rank": fit.rank, "positions": positions, "spare": spare}
        settings = PairSettings.parse(values | {"template": model.template}, "--pairs")
        direction = fit_pairs(config, tokenizer, read_pairs(file), settings, load)
    # The settings know the model's revision, which the loaded model does not.
    direction.provenance |= {"model": describe_model(model), "file": file}
    return direction


def _refuse_unread_keys(overrides: Sequence[str], method: str) -> None:
    """Of a study's settings, a fit on texts reads only the model's and two of `[fit]`."""
    read = ("fit.seed", "fit.control") if method == "random" else ("fit.blocks", "fit.rank")
    for override in overrides:
        key = override.partition("=")[0].strip()
        if key not in read and key.split(".")[0] != "model":
            raise CaftError(f"{key} does nothing here: {method} on texts reads only {', '.join(read)} and model.*")
