"""A direction: for each of some blocks, a unit vector or an orthonormal set."""

from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from caft.direction.arrays import Choice, Numbering, Stored, faults_of
from caft.direction.files import read_direction, write_direction
from caft.direction.sae.loading import read_latents
from caft.errors import CaftError

_FINAL_NORMS = ("norm", "ln_f", "norm_f", "final_norm", "final_layernorm", "final_layer_norm")


class Direction:
    """Vectors in the residual stream, by the block whose output they lie in.

    direction = Direction({19: q})   # q is [width] or [width, k]
    direction[19]                    # float32 [width, k], orthonormal columns
    direction.sizes[19]              # [k], how long the vectors were: the step that adding them takes
    """

    def __init__(self, vectors: Mapping[int, Any], provenance: Mapping[str, Any] | None = None) -> None:
        if not vectors:
            raise CaftError("a direction needs at least one block")
        self.provenance = dict(provenance or {})
        self.sizes: dict[int, Tensor] = {}
        self._bases: dict[int, Tensor] = {}
        for block in sorted(vectors):
            if int(block) != block or block < 0:
                raise CaftError(f"block {block!r} is out of range: blocks count from 0")
            self._bases[int(block)], self.sizes[int(block)] = _orthonormalise(vectors[block], block)
        if len(widths := {len(basis) for basis in self._bases.values()}) > 1:
            raise CaftError(f"the direction's blocks differ in width: {sorted(widths)}")

    def __getitem__(self, block: int) -> Tensor:
        return self._bases[block]

    def __repr__(self) -> str:
        return f"Direction({ {block: list(basis.shape) for block, basis in self._bases.items()} })"

    @property
    def blocks(self) -> list[int]:
        return list(self._bases)

    @property
    def width(self) -> int:
        return len(self[self.blocks[0]])

    def check_fits(self, blocks: int, width: int) -> None:
        if self.width != width:
            raise CaftError(f"the direction has width {self.width}, but the model's residual stream has width {width}")
        if self.blocks[-1] >= blocks:
            raise CaftError(f"block {self.blocks[-1]} is out of range: the model has blocks 0 to {blocks - 1}")

    def cosine(self, other: "Direction") -> dict[int, float]:
        """How alike two directions are, at each block that both have.

        Two vectors' cosine is signed. If either is a subspace, it is the cosine of the smallest angle between them.

            direction.cosine(other)   # {19: 0.83}
        """
        if not isinstance(other, Direction):
            raise CaftError(f"a cosine is taken with another Direction, not with a {type(other).__name__}")
        if other.width != self.width:
            raise CaftError(f"the directions differ in width: {self.width} and {other.width}")
        shared = [block for block in self.blocks if block in other.blocks]
        if not shared:
            raise CaftError(f"the directions share no block: one has {self.blocks}, and the other {other.blocks}")
        return {block: _cosine(self[block], other[block]) for block in shared}

    def top_tokens(self, model: Any, tokenizer: Any, k: int = 10) -> dict[int, list[str]]:
        """By block, the `k` tokens whose logits the direction raises most, through the final norm and the unembedding.

        What later blocks make of the direction is left out. A subspace has no sign, so it gives the tokens that any
        one of its unit vectors raises most.

            direction.top_tokens(model, tokenizer, k=3)   # {19: [" love", " lovely", " fine"]}
        """
        config = model.config.get_text_config()
        self.check_fits(config.num_hidden_layers, config.hidden_size)
        return {block: _promoted_tokens(self[block], model, tokenizer, k) for block in self.blocks}

    def save(self, path: str | PathLike[str], *, model_hint: str | None = None) -> None:
        """As safetensors, or as a control vector if the name ends in .gguf, for a model type such as `qwen3`."""
        sizes = {block: size.tolist() for block, size in self.sizes.items()}
        write_direction(Path(path), Stored(self._bases, self.provenance, sizes), model_hint)

    @classmethod
    def load(
        cls,
        path: str | PathLike[str],
        *,
        blocks: Sequence[int] | None = None,
        key: str | None = None,
        numbering: Numbering | None = None,
        ignore_spec: bool = False,
    ) -> "Direction":
        """Read our own file or another tool's. The options may also follow the name: `bank.npz#key=rnd_s1,blocks=19`.

        `blocks` picks among a file's blocks, or places a bare vector. `key` picks one of several arrays. `numbering`
        says what a bare array's rows are: `blocks` (row b is block b), `hidden-states` (row b+1 is, and the last is
        left out), `bank` (row b+1 is) or a `subspace`.
        `ignore_spec` loads a q.safetensors that, by the spec.json beside it, its run never removed.
        """
        stored = read_direction(path, Choice(key, blocks, numbering, ignore_spec))
        with faults_of(path):
            direction = cls(stored.vectors, stored.provenance)
        if stored.sizes:
            direction.sizes = {block: torch.tensor(stored.sizes[block]) for block in direction.blocks}
        return direction

    @classmethod
    def from_sae(cls, path: str | PathLike[str], latents: Sequence[int], block: int | None = None) -> "Direction":
        """The span of some latents' decoder vectors, from an SAE of the residual stream.

        `path` is the SAE's folder or its weights file, as SAELens, sparsify, Gemma Scope, dictionary_learning or
        Qwen-Scope saves it. `block` is needed only where the SAE's files do not say which block's output it reads.
        Keep the names that a download came with: the file's name tells the format, and for sparsify and Gemma Scope a
        folder's tells the block. An SAE of `blocks.N.hook_resid_pre` reads the output of block N - 1.

            direction = Direction.from_sae("saes/layers.12", latents=[3, 70])
            direction.provenance["latents"]   # [3, 70]
        """
        stored = read_latents(path, latents, block)
        with faults_of(f"{path}, latents {stored.provenance['latents']}"):
            return cls(stored.vectors, stored.provenance)


def _cosine(ours: Tensor, theirs: Tensor) -> float:
    overlaps = ours.double().T @ theirs.double()
    cosine = overlaps if overlaps.numel() == 1 else torch.linalg.svdvals(overlaps).max()
    return cosine.clamp(-1, 1).item()


def _orthonormalise(given: Any, block: int) -> tuple[Tensor, Tensor]:
    vectors = torch.as_tensor(given).detach().to("cpu", torch.float64)
    if vectors.ndim == 1:
        vectors = vectors[:, None]
    if vectors.ndim != 2 or not 0 < vectors.shape[1] <= vectors.shape[0]:
        raise CaftError(f"block {block}: a direction is [width] or [width, k], not {list(vectors.shape)}")
    if not vectors.isfinite().all():
        raise CaftError(f"block {block}: the direction holds NaN or infinity")
    sizes = vectors.norm(dim=0)
    if not sizes.all():
        raise CaftError(f"block {block}: the direction holds a vector of length 0")
    # What is orthonormal already stays as it is, so that a saved direction loads bit for bit.
    if not torch.allclose(vectors.T @ vectors, torch.eye(len(sizes), dtype=torch.float64), rtol=0, atol=1e-6):
        vectors, triangle = torch.linalg.qr(vectors / sizes)
        if triangle.diagonal().abs().min() < 1e-6:
            raise CaftError(f"block {block}: the direction's vectors are not linearly independent")
        vectors = vectors * triangle.diagonal().sign()
    return vectors.float().contiguous(), sizes.float()


@torch.no_grad()
def _promoted_tokens(basis: Tensor, model: Any, tokenizer: Any, k: int) -> list[str]:
    """The `k` tokens that the orthonormal columns of `basis` promote most, the first most of all."""
    head = model.get_output_embeddings()
    if head is None:
        raise CaftError(f"{type(model).__name__} has no unembedding: load it as a causal language model")
    zero = torch.zeros(1, len(basis), dtype=model.dtype, device=head.weight.device)
    normed = _through_norm(basis.T, _final_norm(model), zero)
    # An unembedding is often padded with rows that belong to no token.
    logits = (head(normed.to(zero)).float() - head(zero).float())[:, : len(tokenizer)]
    if not 1 <= k <= logits.shape[1]:
        raise CaftError(f"k must be from 1 to the number of tokens, {logits.shape[1]}, not {k}")
    # Raising every logit alike promotes nothing.
    logits = logits - logits.mean(dim=1, keepdim=True)
    promotion = logits[0] if len(logits) == 1 else logits.norm(dim=0)
    return [tokenizer.decode([token]) for token in promotion.topk(k).indices.tolist()]


def _final_norm(model: Any) -> nn.Module:
    children = dict(model.get_decoder().named_children())
    for name in _FINAL_NORMS:
        if name in children:
            return children[name]
    raise CaftError(f"cannot find the final norm of {type(model).__name__}")


def _through_norm(vectors: Tensor, norm: nn.Module, zero: Tensor) -> Tensor:
    """Apply the linear part of `norm` to each row of `vectors`: its centring, if it has any, and its gains.

    Both are found by calling it, since its weights do not tell them. Gemma's gain, for one, is 1 + weight.
    """

    def without_bias(row: Tensor) -> Tensor:
        return (norm(row.to(zero)).float() - norm(zero).float()).cpu()

    ones = torch.ones(zero.shape)
    signs = ones.clone()
    signs[:, ::2] = -1  # With a mean of 0 and a variance of 1, this row is changed by nothing but the gains.
    gains = without_bias(signs) * signs
    if without_bias(ones).norm() < gains.norm() / 2:  # A norm that centres leaves nothing of a constant row.
        vectors = vectors - vectors.mean(dim=1, keepdim=True)
    return vectors * gains
