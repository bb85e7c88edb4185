"""The random control for any direction, matched on the user's own texts."""

import random
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from caft.direction import Direction
from caft.errors import CaftError
from caft.models.identity import warn_if_other_model
from caft.models.origin import settings_of
from caft.models.streams import read_streams
from caft.models.texts import DEFAULT_TEMPLATE, Encoded, Located, Positions, Text, TextEncoder, default_positions
from caft.removal.anatomy import text_config
from caft.removal.spec import RemovalSpec
from caft.seeds import derive_seed
from caft_probes.methods.control import check_room_for_control, control_on_rows
from caft_probes.provenance import loaded_model_record, raise_warnings
from caft_probes.settings import ControlSettings
from caft_probes.sinks import ONLY_SINKS, Sinks
from caft_probes.top_components import spared_vectors

POSITIONS_TO_FIT = 32_768
POSITIONS_TO_VALIDATE = 8_192


def random_control(
    model: nn.Module,
    tokenizer: Any,
    direction: Direction,
    texts: Iterable[Text],
    seed: int = 0,
    *,
    positions: Positions | None = None,
    template: Mapping[str, Any] = DEFAULT_TEMPLATE,
) -> Direction:
    """Draw a direction at right angles to `direction` whose removal takes as much out of the stream on `texts`.

        control = caft_probes.random_control(model, tokenizer, direction, chats, seed=1, positions="all")

    Its mean |q·h| and mean (q·h)² match the direction's over the `positions`: by default `all` of a string, and the
    `response` of a chat. Give the scope that you will remove it with. `template` holds options for the chat template.
    Attention sinks are left out of both means, and the control is at right angles to them. If the direction was fitted
    with `spare`, the control spares as many components of `texts`.
    """
    settings = ControlSettings.parse({"seed": seed, "positions": positions, "template": template}, "random_control")
    if not isinstance(direction, Direction):
        raise CaftError(f"expected a caft.Direction, not {type(direction).__name__}")
    fit = ControlFit(text_config(model), tokenizer, direction, _located(texts), settings)
    warn_if_other_model(direction, settings_of(model, template), "the target")
    return fit.run(model)


class ControlFit:
    """Making one checks all that can be checked from the model's text `config`, so no weights need be loaded yet."""

    def __init__(
        self, config: Any, tokenizer: Any, target: Direction, texts: Sequence[Located], settings: ControlSettings
    ) -> None:
        target.check_fits(config.num_hidden_layers, config.hidden_size)
        for block in target.blocks:
            check_room_for_control(target[block])
        positions = settings.positions or default_positions(texts, "response")
        self._target = target
        self._settings = settings.but(positions=positions)
        self._spare = target.provenance.get("settings", {}).get("spare", 0)
        if self._spare and settings.control != "matched":
            raise CaftError("a control that is drawn by rejection cannot spare what its target does: draw it matched")

        encoder = TextEncoder(tokenizer, config, settings.template)
        encoded = [encoder.encode(text, positions) for text in texts]
        random.Random(derive_seed(settings.seed, "control texts")).shuffle(encoded)
        remaining = iter(encoded)
        self._texts = {"fit": _take(remaining, POSITIONS_TO_FIT)}
        if others := _take(remaining, POSITIONS_TO_VALIDATE):
            self._texts["validation"] = others

    @torch.inference_mode(False)  # Matching takes gradients, also in a notebook that has switched them off.
    def run(self, model: nn.Module) -> Direction:
        settings = self._settings
        blocks = self._target.blocks
        sinks = Sinks(model, blocks)
        rows = {part: read_streams(model, texts, blocks, sinks.ordinary) for part, texts in self._texts.items()}
        rows = {part: read for part, read in rows.items() if all(any(map(len, read[block])) for block in blocks)}
        if "fit" not in rows:
            raise CaftError(f"in these texts {ONLY_SINKS}. Give longer texts")
        spared = spared_vectors(model, sinks, [self._texts["fit"]], blocks, self._spare)
        control = control_on_rows(self._target, rows, settings.seed, settings.control, spared)
        control.provenance = {
            "method": "random",
            **loaded_model_record(model, settings.template),
            "texts": {part: len(self._texts[part]) for part in rows},
            "settings": settings.model_dump(mode="json", include={"positions", "control"}) | {"spare": self._spare},
            "seed": settings.seed,
            "target": RemovalSpec(self._target).describe()["sha256"],
            **control.provenance,
        }
        raise_warnings(control, "random")
        return control


def _take(texts: Iterator[Encoded], positions: int) -> list[Encoded]:
    """Take texts until they hold this many positions, or there are no more."""
    taken = []
    for text in texts:
        taken.append(text)
        positions -= text.positions
        if positions <= 0:
            break
    return taken


def _located(texts: Iterable[Text]) -> list[Located]:
    if isinstance(texts, str | Mapping) or not isinstance(texts, Iterable):
        raise CaftError(f"`texts` is a list of strings or of chats, not {reprlib.repr(texts)}")
    located = [Located(text, f"texts[{index}]") for index, text in enumerate(texts)]
    if not located:
        raise CaftError("`texts` is empty: a control is matched on at least one text")
    return located
