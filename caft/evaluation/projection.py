"""A text's projection on a direction, token by token, and its heat map."""

import html
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from caft.direction import Direction
from caft.errors import CaftError
from caft.models.identity import settings_of, warn_if_other_model
from caft.models.texts import DEFAULT_TEMPLATE, Encoded, Located, Text, TextEncoder
from caft.models.tokens import Tokens, trajectory_of
from caft.models.user_model import read_streams
from caft.removal.anatomy import text_config
from caft.runs.rollouts import Rollout
from caft.settings.extras import to_frame
from caft.text import spelled_out

# The colours are translucent and the letters keep the notebook's own colour, so the map suits any theme.
_POSITIVE = "240,120,20"
_NEGATIVE = "50,130,245"
_MOST_OPAQUE = 0.6
_FULL_COLOUR_QUANTILE = 0.95
_TEXT_STYLE = "font-family:monospace;line-height:1.7;white-space:pre-wrap;overflow-wrap:anywhere;margin:0.2em 0 0.9em"


@dataclass(frozen=True, eq=False, repr=False)
class Projection:
    """What `project` finds. A notebook draws it as a heat map."""

    tokens: list[str]
    """Each token's text. A character that is split over several tokens belongs to the last, and the others are ""."""
    values: dict[int, Tensor]
    """By block, q·h for each token and each of the direction's vectors: [tokens, k]."""

    def __repr__(self) -> str:
        return f"Projection({len(self.tokens)} tokens, blocks {list(self.values)})"

    def to_pandas(self) -> Any:
        """Give a row for each block, vector and token.

        projection.to_pandas().nlargest(5, "value")
        """
        return to_frame(
            {"block": block, "vector": vector, "position": position, "token": self.tokens[position], "value": value}
            for block, vector, values in self._by_vector()
            for position, value in enumerate(values.tolist())
        )

    def _repr_html_(self) -> str:
        maps = []
        for block, vector, values in self._by_vector():
            title = f"Block {block}" if self.values[block].shape[1] == 1 else f"Block {block}, vector {vector}"
            maps.append(_heat_map(title, self.tokens, values))
        # The classes keep MathJax from taking what lies between two dollar signs for a formula.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(maps)}</div>'

    def _by_vector(self) -> Iterator[tuple[int, int, Tensor]]:
        for block, values in self.values.items():
            for vector, column in enumerate(values.T):
                yield block, vector, column


def project(
    model: nn.Module,
    tokenizer: Any,
    direction: Direction,
    text: Text | Rollout,
    *,
    template: Mapping[str, Any] = DEFAULT_TEMPLATE,
) -> Projection:
    """Find how far each token of `text` lies along `direction`. A notebook draws the result as a heat map.

        caft.project(model, tokenizer, direction, "What a lovely day.").values[12]   # [tokens, k]

    `text` is a string, a list of messages, or one of an evaluation's `rollouts`, which is read in its own tokens with
    its prompt and any tools' results. `template` holds options for the chat template.
    """
    if not isinstance(direction, Direction):
        raise CaftError(f"expected a caft.Direction, not {type(direction).__name__}")
    config = text_config(model)
    direction.check_fits(config.num_hidden_layers, config.hidden_size)
    if isinstance(text, Rollout):
        encoded = Encoded(trajectory_of(text).tokens, 0)
        if max(encoded.tokens) >= config.vocab_size:
            raise CaftError(f"the model has no token {max(encoded.tokens)}. Is the rollout another model's?")
    else:
        encoded = TextEncoder(tokenizer, config, template).encode(Located(text, "`text`"), "all")
    warn_if_other_model(direction, settings_of(model, template))
    streams = read_streams(model, [encoded], direction.blocks)
    values = {block: states @ direction[block] for block, (states,) in streams.items()}
    return Projection(token_texts(encoded.tokens, tokenizer), values)


def token_texts(tokens: Tokens, tokenizer: Any) -> list[str]:
    """Decode each token after the one before it, since alone it may lose its space or be half of a character."""

    def decode(start: int, end: int) -> str:
        return str(tokenizer.decode(list(tokens[start:end]), clean_up_tokenization_spaces=False))

    texts = []
    context, done = 0, 0
    for end in range(1, len(tokens) + 1):
        new = decode(context, end)[len(decode(context, done)) :]
        if new.endswith("\N{REPLACEMENT CHARACTER}") and end < len(tokens):
            texts.append("")
        else:
            texts.append(new)
            context, done = done, end
    return texts


def _heat_map(title: str, tokens: list[str], values: Tensor) -> str:
    scale = _full_colour_at(values)
    legend = " and ".join(_coloured(f"{value:+.3g}", value, scale) for value in (-scale, scale))
    text = "".join(_coloured(token, value, scale) for token, value in zip(tokens, values.tolist(), strict=True))
    return f'<div><b>{title}</b>: q·h, in full colour at {legend}</div><div style="{_TEXT_STYLE}">{text}</div>'


def _full_colour_at(values: Tensor) -> float:
    """The first token is left out, and so are the largest few, since any of those can dwarf all the rest."""
    ordinary = values[1:] if len(values) > 1 else values
    return float(torch.quantile(ordinary.abs(), _FULL_COLOUR_QUANTILE, interpolation="lower")) or 1.0


def _coloured(token: str, value: float, scale: float) -> str:
    opacity = _MOST_OPAQUE * min(abs(value) / scale, 1)
    colour = f"rgba({_POSITIVE if value > 0 else _NEGATIVE},{opacity:.2f})"
    shown = html.escape(spelled_out(token)).replace("\n", "↵\n")
    return f'<span title="{value:+.4g}" style="background:{colour};padding:0.15em 1px">{shown}</span>'
