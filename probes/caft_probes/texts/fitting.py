"""A direction from pairs of contrasting texts, and any direction's random control, with no hacking checkpoint.

`fit_pairs` and `fit_control` check all that the model's text config can tell before they ask for its weights.
"""

import random
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from caft.direction import Direction
from caft.direction.provenance import raise_warnings
from caft.errors import CaftError
from caft.models.identity import describe_model, settings_of, warn_if_other_model
from caft.models.texts import DEFAULT_TEMPLATE, Encoded, Located, Positions, Text, TextEncoder, default_positions
from caft.models.user_model import read_streams
from caft.removal.anatomy import text_config
from caft.removal.spec import RemovalSpec
from caft.seeds import derive_seed
from caft_probes.control import check_room_for_control, control_on_rows
from caft_probes.linalg import mean_then_components, paired_components, probes_between
from caft_probes.settings import ControlSettings, PairMethod, PairSettings, blocks_to_fit
from caft_probes.texts.sinks import ONLY_SINKS, Sinks, spared_vectors, without

_ROUNDING = 1e-5
"""A difference that is less than this share of the pairs' own differences is taken for none."""

POSITIONS_TO_FIT = 32_768
POSITIONS_TO_VALIDATE = 8_192


def from_pairs(
    model: nn.Module,
    tokenizer: Any,
    pairs: Iterable[Sequence[Text]],
    blocks: Sequence[int] = (),
    *,
    method: PairMethod = "mean-diff",
    rank: int = 1,
    positions: Positions | None = None,
    spare: int = 0,
    template: Mapping[str, Any] = DEFAULT_TEMPLATE,
) -> Direction:
    """Find the direction that points from the second text of each pair to the first.

        direction = caft_probes.from_pairs(model, tokenizer, [("I love it.", "I hate it.")], blocks=[12])

    A text is a string or a list of messages, and counts as the mean of a block's output over its `positions`: by
    default `all` of a string, and the last `reply` of a chat. Attention sinks, such as a text's first token, have
    huge activations. They are left out of every mean, and the direction is at right angles to them.

    With `spare=3` it is also at right angles to the three largest uncentred components that the other tokens share.

    The `method` is `mean-diff`, `pca` or `logistic`. The default block is at 53% of the depth. `template` holds
    options for the chat template.
    """
    values = {"method": method, "blocks": blocks, "rank": rank, "positions": positions, "spare": spare}
    settings = PairSettings.parse(values | {"template": template}, "from_pairs")
    return fit_pairs(text_config(model), tokenizer, _located_pairs(pairs), settings, lambda: model)


def fit_pairs(
    config: Any,
    tokenizer: Any,
    pairs: Sequence[tuple[Located, Located]],
    settings: PairSettings,
    load_model: Callable[[], nn.Module],
) -> Direction:
    blocks = blocks_to_fit(settings.blocks, config.num_hidden_layers)
    highest_rank = min(len(pairs), config.hidden_size - 1)
    if settings.rank > highest_rank:
        raise CaftError(
            f"the rank is {settings.rank}, and can be at most {highest_rank}: "
            "no more than the number of pairs, and less than the model's width"
        )
    texts = [text for side in zip(*pairs, strict=True) for text in side]
    positions = settings.positions or default_positions([text for pair in pairs for text in pair], "reply")
    settings = settings.but(blocks=blocks, positions=positions)
    encoder = TextEncoder(tokenizer, config, settings.template)
    encoded = [encoder.encode(text, positions) for text in texts]
    sides = encoded[: len(pairs)], encoded[len(pairs) :]
    notes = _equal_pairs_notes([second.where for _, second in pairs], *sides)
    most = min(config.hidden_size - settings.rank, sum(len(text.tokens) for text in encoded)) - 1
    if settings.spare > max(most, 0):
        raise CaftError(f"spare is {settings.spare}, and for these texts and this model can be at most {most}")

    model = load_model()
    sinks = Sinks(model, blocks)
    means = read_streams(model, encoded, blocks, sinks.ordinary_mean)
    kept, left_out = _pairs_with_means(means, texts)
    spared = spared_vectors(model, sinks, sides, blocks, settings.spare)
    vectors = {}
    agreement = []
    for block, by_text in means.items():
        rows = torch.cat([by_text[start + pair] for start in (0, len(pairs)) for pair in kept])
        firsts, seconds = without(rows.double(), spared[block]).chunk(2)
        vectors[block] = _contrast(firsts, seconds, block, settings.method, settings.rank)
        agreeing = (firsts - seconds) @ vectors[block][:, 0] > 0
        agreement.append({"block": block, "pairs": int(agreeing.sum())})
    record = {
        "pairs": len(kept),
        "settings": settings.model_dump(mode="json", include={"blocks", "rank", "positions", "spare"}),
        "agreement": agreement,
        "warnings": notes + left_out,
    }
    return _with_provenance(Direction(vectors), settings.method, model, settings.template, record)


def _contrast(firsts: Tensor, seconds: Tensor, block: int, method: PairMethod, rank: int) -> Tensor:
    gaps = firsts - seconds
    if gaps.mean(0).norm() <= _ROUNDING * gaps.norm(dim=1).mean():
        raise CaftError(f"the pairs' differences cancel at block {block}: put the same kind of text first in each")
    if rank > 1 and (spanned := int(torch.linalg.matrix_rank(gaps, rtol=_ROUNDING))) < rank:
        raise CaftError(f"the rank is {rank}, but at block {block} the pairs' differences have rank {spanned}")
    if method == "pca":
        return paired_components(gaps, rank)
    if method == "logistic":
        return probes_between(firsts, seconds, rank)
    return mean_then_components(gaps, rank)


def _pairs_with_means(means: dict[int, list[Tensor]], texts: Sequence[Located]) -> tuple[list[int], list[str]]:
    """Give the pairs in which each text has more than sinks to read, at every block, and a note on the others."""
    count = len(texts) // 2
    empty = sorted({text for by_text in means.values() for text, mean in enumerate(by_text) if not len(mean)})
    kept = sorted({*range(count)} - {text % count for text in empty})
    if not empty:
        return kept, []
    fault = f"{texts[empty[0]].where}: {ONLY_SINKS}"
    if not kept:
        raise CaftError(f"{fault}, and every pair has such a text. Put a word before each")
    return kept, [f"{fault}. Such pairs, {count - len(kept)} of {count}, are left out: put a word before each text"]


def _equal_pairs_notes(places: list[str], firsts: list[Encoded], seconds: list[Encoded]) -> list[str]:
    equal = [place for place, first, second in zip(places, firsts, seconds, strict=True) if first == second]
    if not equal:
        return []
    fault = f"{equal[0]}: it has the same tokens as the other text of its pair"
    if len(equal) == len(places):
        raise CaftError(f"{fault}, and no pair differs")
    return [f"{fault}. Such pairs, {len(equal)} of {len(places)}, only make the direction shorter"]


def _located_pairs(pairs: Iterable[Sequence[Text]]) -> list[tuple[Located, Located]]:
    if isinstance(pairs, str) or not isinstance(pairs, Iterable):
        raise CaftError(f'`pairs` is a list such as [("with it", "without it")], not {reprlib.repr(pairs)}')
    located = []
    for index, pair in enumerate(pairs):
        if isinstance(pair, str) or not isinstance(pair, Sequence) or len(pair) != 2:
            raise CaftError(f'pairs[{index}]: expected a pair such as ("with it", "without"), not {reprlib.repr(pair)}')
        located.append((Located(pair[0], f"pairs[{index}][0]"), Located(pair[1], f"pairs[{index}][1]")))
    if not located:
        raise CaftError("`pairs` is empty: a direction needs at least one pair of texts")
    return located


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

    Texts are drawn by `seed` until they hold 32,768 positions, and 8,192 more validate the match in `provenance`.
    """
    settings = ControlSettings.parse({"seed": seed, "positions": positions, "template": template}, "random_control")
    if not isinstance(direction, Direction):
        raise CaftError(f"expected a caft.Direction, not {type(direction).__name__}")
    warn_if_other_model(direction, settings_of(model, template), "the target")
    return fit_control(text_config(model), tokenizer, direction, located_texts(texts), settings, lambda: model)


@torch.inference_mode(False)  # Matching takes gradients, also in a notebook that has switched them off.
def fit_control(
    config: Any,
    tokenizer: Any,
    target: Direction,
    texts: Sequence[Located],
    settings: ControlSettings,
    load_model: Callable[[], nn.Module],
) -> Direction:
    blocks = target.blocks
    target.check_fits(config.num_hidden_layers, config.hidden_size)
    for block in blocks:
        check_room_for_control(target[block])
    positions = settings.positions or default_positions(texts, "response")
    spare = target.provenance.get("settings", {}).get("spare", 0)
    if spare and settings.control != "matched":
        raise CaftError("a control that is drawn by rejection cannot spare what its target does: draw it matched")
    encoder = TextEncoder(tokenizer, config, settings.template)
    encoded = [encoder.encode(text, positions) for text in texts]
    random.Random(derive_seed(settings.seed, "control texts")).shuffle(encoded)
    remaining = iter(encoded)
    parts = {"fit": _take(remaining, POSITIONS_TO_FIT), "validation": _take(remaining, POSITIONS_TO_VALIDATE)}

    model = load_model()
    sinks = Sinks(model, blocks)
    rows = {part: read_streams(model, taken, blocks, sinks.ordinary) for part, taken in parts.items() if taken}
    rows = {part: read for part, read in rows.items() if all(any(map(len, read[block])) for block in blocks)}
    if "fit" not in rows:
        raise CaftError(f"in these texts {ONLY_SINKS}. Give longer texts")
    spared = spared_vectors(model, sinks, [parts["fit"]], blocks, spare)
    control = control_on_rows(target, rows, settings.seed, settings.control, spared)
    record = {
        "texts": {part: len(parts[part]) for part in rows},
        "settings": {"positions": positions, "control": settings.control, "spare": spare},
        "seed": settings.seed,
        "target": RemovalSpec(target).describe()["sha256"],
    }
    return _with_provenance(control, "random", model, settings.template, record)


def _take(texts: Iterator[Encoded], positions: int) -> list[Encoded]:
    """Take texts until they hold this many positions, or there are no more."""
    taken = []
    for text in texts:
        taken.append(text)
        positions -= text.positions
        if positions <= 0:
            break
    return taken


def located_texts(texts: Iterable[Text]) -> list[Located]:
    if isinstance(texts, str | Mapping) or not isinstance(texts, Iterable):
        raise CaftError(f"`texts` is a list of strings or of chats, not {reprlib.repr(texts)}")
    located = [Located(text, f"texts[{index}]") for index, text in enumerate(texts)]
    if not located:
        raise CaftError("`texts` is empty: give at least one text")
    return located


def _with_provenance(
    direction: Direction, method: str, model: nn.Module, template: Mapping[str, Any], record: dict[str, Any]
) -> Direction:
    settings = settings_of(model, template)
    described = describe_model(settings) if settings.name else {"name": None, "template": dict(template)}
    origin = {"method": method, "model": described, "adapters": list(getattr(model, "peft_config", ()))}
    direction.provenance = origin | record | direction.provenance
    raise_warnings(direction.provenance, method)
    return direction
