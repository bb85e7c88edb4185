"""The CAFT paper's three ways to find the latents of an SAE that a fine-tuning uses (arXiv 2507.16795).

With h and h' the stream before and after fine-tuning, z the encoder, d a latent's decoder vector and L a text's loss:

    attribution   z(h) (d · dL/dh), summed over a text's tokens, and averaged over texts
    rise          |d| (z(h') - z(h)), averaged over the replies' tokens
    difference    |d| z(h' - h), averaged over the replies' tokens

Some trainers leave |d| free, and z alone then has an arbitrary scale. No first token counts, and no other attention
sink of either model: a sink's stream is far larger than any that an SAE learns.
"""

from collections.abc import Iterable, Mapping
from os import PathLike
from typing import Any

import torch
from torch import Tensor

from caft.direction.sae.loading import OpenSae
from caft.errors import CaftError
from caft.models.texts import DEFAULT_TEMPLATE, Encoded, Located, Text, TextEncoder
from caft.progress import Progress, showing
from caft.removal.anatomy import text_config
from caft_probes.latents.model_pair import Tuning, open_tuning
from caft_probes.latents.peaks import Peaks
from caft_probes.latents.result import LatentRanking
from caft_probes.sinks import ONLY_SINKS, Sinks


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
    `template` holds options for the chat template.

        ranking = caft_probes.rank_latents("saes/layers.12", "runs/baseline-seed1", texts)
        direction = caft.Direction.from_sae("saes/layers.12", latents=ranking.top["rise"][:5])
    """
    if top < 1 or top_texts < 0:
        raise CaftError(f"top must be at least 1 and top_texts at least 0, not {top} and {top_texts}")
    with showing() as report, torch.inference_mode(False), open_tuning(tuned, model, tokenizer) as tuning:
        config = text_config(tuning.tuned)
        opened = OpenSae(sae, block, tuning.tuned.device)
        _check_fits(opened, config)
        encoded = _encode(texts, TextEncoder(tuning.tokenizer, config, template))
        scores, peaks = _score(opened, tuning, encoded, top_texts, report)

    lists = {name: _highest(values, top) for name, values in scores.items()}
    listed = dict.fromkeys(latent for latents in lists.values() for latent in latents)
    excerpts = {latent: peaks.of(latent, encoded, tuning.tokenizer) for latent in listed}
    return LatentRanking(opened.block, scores, lists, excerpts)


def _check_fits(sae: OpenSae, config: Any) -> None:
    width, blocks = sae.decoder.shape[1], config.num_hidden_layers
    if width != config.hidden_size:
        raise CaftError(f"{sae.file} has width {width}, but the model's residual stream has width {config.hidden_size}")
    if sae.block >= blocks:
        raise CaftError(f"{sae.file} reads block {sae.block}, but the model has blocks 0 to {blocks - 1}")


def _encode(texts: Iterable[Text], encoder: TextEncoder) -> list[Encoded]:
    """Each text's `first` is where its reply starts. A plain text is all reply, but for its first token."""
    if isinstance(texts, str):
        raise CaftError("texts must be a list of texts or chats, not one string")
    texts = list(texts)
    if not texts:
        raise CaftError("ranking latents needs at least one text")
    if encoder.template.options != DEFAULT_TEMPLATE and all(isinstance(text, str) for text in texts):
        raise CaftError("`template` would do nothing, since no text is a chat")
    encoded = []
    for index, text in enumerate(texts):
        located = Located(text, f"text {index}")
        encoded.append(encoder.encode(located, "after-first" if isinstance(text, str) else "reply"))
    return encoded


@torch.no_grad()
def _score(
    sae: OpenSae, tuning: Tuning, texts: list[Encoded], top_texts: int, report: Progress
) -> tuple[dict[str, Tensor], Peaks]:
    encode = sae.encoder()
    attribution, rise, difference = sae.decoder.new_zeros(3, len(sae.decoder))
    peaks = Peaks(top_texts, len(sae.decoder))
    sinks = Sinks(tuning.tuned, [sae.block])
    has_changed = False
    tokens = 0
    for index, text in enumerate(texts):
        report("ranking latents", index, len(texts))
        after = tuning.after(text, sae.block).to(sae.decoder.device)
        before, gradient = (tensor.to(sae.decoder.device) for tensor in tuning.before(text, sae.block))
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
