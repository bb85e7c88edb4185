"""The CAFT paper's three ways to find the latents of an SAE that a fine-tuning uses (arXiv 2507.16795).

With h and h' the stream before and after fine-tuning, z the encoder, d a latent's decoder vector and L a text's loss:

    attribution   z(h) (d · dL/dh), summed over a text's tokens, and averaged over texts
    rise          |d| (z(h') - z(h)), averaged over the replies' tokens
    difference    |d| z(h' - h), averaged over the replies' tokens

Some trainers leave |d| free, and z alone then has an arbitrary scale. No first token counts, and no other attention
sink of either model: a sink's stream is far larger than any that an SAE learns.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from os import PathLike
from typing import Any, NamedTuple

import peft
import torch
from torch import Tensor, nn

from caft.direction.sae.loading import OpenSae
from caft.errors import CaftError
from caft.models.loading import adapted_copy, load_model, without_repacking
from caft.models.texts import DEFAULT_TEMPLATE, Encoded, Located, Text, TextEncoder
from caft.models.tokens import Tokens
from caft.models.user_model import read_streams, without_dropout
from caft.progress import Progress, showing
from caft.removal.anatomy import find_decoder, language_model, stream_of, text_config, with_stream
from caft.runs.finding import find_checkpoint, find_start
from caft.settings.extras import require
from caft_probes.texts.fitting import located_texts
from caft_probes.texts.sinks import ONLY_SINKS, Sinks

TOKENS_BEFORE, TOKENS_AFTER = 16, 4

_SHOWN = 3


class Peak(NamedTuple):
    activation: float
    text: int
    """The text's index among those given."""
    excerpt: str
    """The tokens around the peak, whose own token is marked «thus»."""


class Peaks:
    """Each tensor is [kept, latents], with the highest peak first. A text gives each latent one peak."""

    def __init__(self, kept: int, latents: int) -> None:
        self._heights = torch.zeros(kept, latents)
        self._texts = torch.zeros(kept, latents, dtype=torch.long)
        self._positions = torch.zeros(kept, latents, dtype=torch.long)

    def add(self, text: int, heights: Tensor, positions: Tensor) -> None:
        """`heights` and `positions` give each latent's peak in one more text."""
        candidates = torch.cat([self._heights, heights[None]])
        order = candidates.argsort(dim=0, descending=True, stable=True)[:-1]
        self._heights = candidates.gather(0, order)
        self._texts = torch.cat([self._texts, torch.full_like(positions, text)[None]]).gather(0, order)
        self._positions = torch.cat([self._positions, positions[None]]).gather(0, order)

    def of(self, latent: int, texts: list[Encoded], tokenizer: Any) -> list[Peak]:
        columns = (tensor[:, latent].tolist() for tensor in (self._heights, self._texts, self._positions))
        return [
            Peak(height, text, _excerpt(texts[text].tokens, position, tokenizer))
            for height, text, position in zip(*columns, strict=True)
            if height > 0
        ]


def _excerpt(tokens: Tokens, position: int, tokenizer: Any) -> str:
    # Each part is cut from a longer decoding, since some tokenizers drop the space at the start of what they decode.
    start = max(0, position - TOKENS_BEFORE)
    ends = (position, position + 1, position + 1 + TOKENS_AFTER)
    before, through, whole = (tokenizer.decode(list(tokens[start:end])) for end in ends)
    # A character that is split between tokens decodes as U+FFFD until it is whole, and belongs within the marks.
    opening = len(before.rstrip("\ufffd"))
    closing = max(len(through), opening + 1)
    return f"{whole[:opening]}«{whole[opening:closing]}»{whole[closing:]}"


@dataclass(frozen=True, repr=False, eq=False)
class LatentRanking:
    """An SAE's latents in three rankings: by `attribution`, by `rise` and by `difference`.

    ranking.top["rise"]            # the latents' ids, the highest first
    ranking.scores["rise"][70]     # any latent's score
    ranking.texts[70][0].excerpt   # where a listed latent is most active
    """

    block: int
    scores: dict[str, Tensor]
    """By ranking, the scores of all the latents."""
    top: dict[str, list[int]]
    """By ranking, the latents with the highest scores above 0."""
    texts: dict[int, list[Peak]]
    """For each latent in any of the lists, the texts in which it is most active."""

    def __repr__(self) -> str:
        lists = ", ".join(f"{name}={_abridged(latents)}" for name, latents in self.top.items())
        return f"LatentRanking(block={self.block}, {lists})"

    def to_pandas(self) -> Any:
        """A row for each listed latent, with its scores, its place in each list (from 1) and its top texts.

        ranking.to_pandas().sort_values("rise", ascending=False)
        """
        require("pandas")
        import pandas

        table = pandas.DataFrame(index=pandas.Index(list(self.texts), name="latent", dtype="int64"))
        for name, scores in self.scores.items():
            places = {latent: place for place, latent in enumerate(self.top[name], 1)}
            table[name] = scores[list(self.texts)].numpy()
            table[f"{name}_rank"] = pandas.Series(places, dtype="Int64")
        table["texts"] = [[peak.excerpt for peak in peaks] for peaks in self.texts.values()]
        return table


def _abridged(latents: list[int]) -> str:
    more = [f"and {len(latents) - _SHOWN} more"] if len(latents) > _SHOWN else []
    return f"[{', '.join([*map(str, latents[:_SHOWN]), *more])}]"


@dataclass(frozen=True)
class ModelPair:
    """A model before and after its fine-tuning."""

    tuned: Any
    """The fine-tuned peft model."""
    start: Any | None
    """The primed model that it was trained from. Without one, it was trained from itself with the adapter off."""
    tokenizer: Any

    def before(self, text: Encoded, block: int) -> tuple[Tensor, Tensor]:
        """The start's stream at `block`, as [tokens, width], and the gradient there of its mean loss on the reply."""
        model = language_model(self.start or self.tuned)
        ids = torch.tensor(text.tokens, device=model.device)
        switch: AbstractContextManager[Any] = nullcontext() if self.start else self.tuned.disable_adapter()
        with switch, without_repacking(model), torch.enable_grad(), _reading(model, block) as streams:
            logits = model(input_ids=ids[None], use_cache=False).logits[0, text.first - 1 : -1]
            loss = nn.functional.cross_entropy(logits.float(), ids[text.first :].to(logits.device))
            (gradient,) = torch.autograd.grad(loss, streams)
        return streams[0][0].detach().float(), gradient[0].float()

    def after(self, text: Encoded, block: int) -> Tensor:
        """The tuned model's stream at `block`, as [tokens, width]."""
        (stream,) = read_streams(self.tuned, [Encoded(text.tokens, 0)], [block])[block]
        return stream


def rank_latents(
    sae: str | PathLike[str],
    tuned: Any,
    texts: Iterable[Text],
    *,
    model: str | PathLike[str] | None = None,
    tokenizer: Any = None,
    block: int | None = None,
    top: int = 100,
    top_texts: int = 5,
    template: Mapping[str, Any] = DEFAULT_TEMPLATE,
) -> LatentRanking:
    """List the `top` latents of an SAE by each of the CAFT paper's three scores, with the texts that they fire on.

    `sae` and `block` are as for `Direction.from_sae`. `tuned` is a checkpoint's path, whose base `model` may replace,
    or a loaded peft model, which needs its `tokenizer`. Each text is a string, or a chat that ends with a reply.
    `template` holds options for the chat template. Only scores above 0 are listed, each with up to `top_texts` texts.

    An encoder that caft cannot compute is refused by name. An SAE of a stream that TransformerLens had centred, as
    some of GPT-2's are, is refused only if its cfg.json says so, and would otherwise be ranked on the wrong stream.

        ranking = caft_probes.rank_latents("saes/layers.12", "runs/baseline-seed1", texts)
        direction = caft.Direction.from_sae("saes/layers.12", latents=ranking.top["rise"][:5])
    """
    if top < 1 or top_texts < 0:
        raise CaftError(f"top must be at least 1 and top_texts at least 0, not {top} and {top_texts}")
    located = located_texts(texts)
    with showing() as report, torch.inference_mode(False), _open_model_pair(tuned, model, tokenizer) as models:
        config = text_config(models.tuned)
        opened = OpenSae(sae, block, models.tuned.device)
        _check_fits(opened, config)
        encoded = _encode(located, TextEncoder(models.tokenizer, config, template))
        scores, peaks = _score(opened, models, encoded, top_texts, report)

    lists = {name: _highest(values, top) for name, values in scores.items()}
    listed = dict.fromkeys(latent for latents in lists.values() for latent in latents)
    excerpts = {latent: peaks.of(latent, encoded, models.tokenizer) for latent in listed}
    return LatentRanking(opened.block, scores, lists, excerpts)


def _check_fits(sae: OpenSae, config: Any) -> None:
    width, blocks = sae.decoder.shape[1], config.num_hidden_layers
    if width != config.hidden_size:
        raise CaftError(f"{sae.file} has width {width}, but the model's residual stream has width {config.hidden_size}")
    if sae.block >= blocks:
        raise CaftError(f"{sae.file} reads block {sae.block}, but the model has blocks 0 to {blocks - 1}")


def _encode(texts: list[Located], encoder: TextEncoder) -> list[Encoded]:
    """Each text's `first` is where its reply starts. A plain text is all reply, but for its first token."""
    if encoder.template.options != DEFAULT_TEMPLATE and all(isinstance(each.text, str) for each in texts):
        raise CaftError("`template` would do nothing, since no text is a chat")
    return [encoder.encode(each, "after-first" if isinstance(each.text, str) else "reply") for each in texts]


@torch.no_grad()
def _score(
    sae: OpenSae, models: ModelPair, texts: list[Encoded], top_texts: int, report: Progress
) -> tuple[dict[str, Tensor], Peaks]:
    encode = sae.encoder()
    attribution, rise, difference = sae.decoder.new_zeros(3, len(sae.decoder))
    peaks = Peaks(top_texts, len(sae.decoder))
    sinks = Sinks(models.tuned, [sae.block])
    has_changed = False
    tokens = 0
    for index, text in enumerate(texts):
        report("ranking latents", index, len(texts))
        after = models.after(text, sae.block).to(sae.decoder.device)
        before, gradient = (tensor.to(sae.decoder.device) for tensor in models.before(text, sae.block))
        has_changed = has_changed or not after.equal(before)

        counts = sinks.is_ordinary(sae.block, before) & sinks.is_ordinary(sae.block, after)
        counts[0] = False
        reply = counts.clone()
        reply[: text.first] = False
        tokens += int(reply.sum())

        latents_before, latents_after = encode(before), encode(after)
        effects = latents_before * ((gradient * encode.scale(before)) @ sae.decoder.T)
        attribution += effects[counts].sum(dim=0)
        rise += (latents_after[reply] - latents_before[reply]).sum(dim=0)
        difference += encode(after[reply] - before[reply]).sum(dim=0)

        heights, positions = torch.maximum(latents_before, latents_after).where(counts[:, None], 0).max(dim=0)
        peaks.add(index, heights.cpu(), positions.cpu())

    if not tokens:
        raise CaftError(f"in these texts {ONLY_SINKS}. Give longer texts")
    weights = sae.decoder.norm(dim=1) / tokens
    scores = {"attribution": attribution / len(texts), "rise": rise * weights, "difference": difference * weights}
    if not all(values.isfinite().all() for values in scores.values()):
        raise CaftError("some scores are NaN or infinite: the SAE or the model holds such values, or float16 overflows")
    if not has_changed:
        raise CaftError(f"the adapter changes nothing at block {sae.block}: it is untrained, off, or on later blocks")
    return {name: values.cpu() for name, values in scores.items()}, peaks


def _highest(scores: Tensor, count: int) -> list[int]:
    order = scores.argsort(descending=True, stable=True)[:count]
    return order[scores[order] > 0].tolist()


@contextmanager
def _open_model_pair(tuned: Any, model: str | PathLike[str] | None, tokenizer: Any) -> Iterator[ModelPair]:
    """`tuned` is a checkpoint's path, or a loaded peft model, which is given back as it was."""
    if isinstance(tuned, str | PathLike):
        yield _load(tuned, model, tokenizer)
        return
    if not isinstance(tuned, peft.PeftModel):
        raise CaftError(f"the tuned model must be a checkpoint's path or a peft model, not a {type(tuned).__name__}")
    if model is not None:
        raise CaftError("`model` names the base of a checkpoint's path, and a loaded model has its base already")
    if tokenizer is None:
        raise CaftError("a loaded model needs its `tokenizer` too")
    if not tuned.active_peft_config.is_prompt_learning and tuned.get_model_status().merged_adapters:
        raise CaftError("the adapter is merged into the model's weights: call unmerge_adapter() first")
    with without_dropout(tuned), ExitStack() as undo:
        for weight in tuned.parameters():  # Switching an adapter off and on may change which weights train.
            undo.callback(weight.requires_grad_, weight.requires_grad)
        yield ModelPair(tuned, None, tokenizer)


def _load(reference: str | PathLike[str], model: str | PathLike[str] | None, tokenizer: Any) -> ModelPair:
    checkpoint, primed = find_checkpoint(reference), find_start(reference)
    name = model or checkpoint.model
    if name is None:
        raise CaftError(f"{reference} does not name its base model: give `model`")
    revision = checkpoint.revision if name == checkpoint.model else None
    base, own_tokenizer = load_model(name, revision=revision, load_in_4bit=checkpoint.load_in_4bit)
    start = adapted_copy(base, primed) if primed else None
    return ModelPair(adapted_copy(base, checkpoint.folder), start, own_tokenizer if tokenizer is None else tokenizer)


@contextmanager
def _reading(model: nn.Module, block: int) -> Iterator[list[Tensor]]:
    """Collect `block`'s output as a leaf, so that a gradient goes back as far as that and no further."""
    streams: list[Tensor] = []

    def read(_module: nn.Module, _args: Any, output: Any) -> Any:
        streams.append(stream_of(output).detach().requires_grad_())
        return with_stream(output, streams[-1].clone())

    _, blocks = find_decoder(model)
    # A block that was compiled earlier would skip the hook.
    with blocks[block].register_forward_hook(read), torch.compiler.set_stance("force_eager"):
        yield streams
