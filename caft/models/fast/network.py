"""A model as the sampler, the update and the fits run it: by the fast path if that proves right, else the plain one."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from caft.errors import CaftError
from caft.models.adapters import check_adapters_act_alike
from caft.models.devices import keep_freed_memory
from caft.models.fast.attention import Attend, TreeAttention, build_tree, install_attention, split_into_micro_batches
from caft.models.fast.head import Head
from caft.models.fast.layers import Shortcuts, find_joins, find_norms
from caft.models.fast.sublayers import find_gated_mlps, find_rotary_attention
from caft.models.tokens import Tokens, Trajectory, trial_tokens
from caft.patching import patched
from caft.removal.anatomy import find_decoder, language_model, text_config
from caft.removal.hook import Hook
from caft.removal.positions import Scope, first_edited
from caft.removal.receipts import Receipt


@dataclass(frozen=True)
class Packed:
    """Some trajectories as one forward pass."""

    trajectories: Sequence[Trajectory]
    inputs: dict[str, Any]
    mask: Tensor
    """The hook edits the positions at which this is not 0, and counts each that many times."""
    paths: list[Tensor]
    """Each says where one trajectory's inputs lie among the pass's positions, which are counted row after row."""
    keys_and_values: dict[nn.Module, tuple[Tensor, Tensor]]
    """The pass fills this in for each layer, if prefixes are shared and it was asked to remember them."""

    @property
    def predictors(self) -> list[Tensor]:
        """Give, for each trajectory, the positions whose logits predict its answer's tokens."""
        return [
            path[torch.tensor(trajectory.mask[1:], dtype=torch.bool)]
            for trajectory, path in zip(self.trajectories, self.paths, strict=True)
        ]

    def check_receipt(self, name: str, hook: Hook) -> Receipt:
        """Check what `hook` has counted since it was last asked, which must be this pass, of the kind `name`."""
        return hook.receipt(name, [each.lengths for each in self.trajectories])


class Network:
    def __init__(self, model: Any, *, fast: bool = True, join: bool = True) -> None:
        """Run a few tokens through `model`, to find which shortcuts are exact for it.

        The fast path packs a prefix tree, and switches the model's attention backend to `caft` for good.
        The plain path, which recurrent blocks and text beyond a sliding window take, runs padded rows.
        With `join`, the weights of layers that take the same input are moved into one tensor, also for good.
        """
        check_adapters_act_alike(model)
        self.model = model
        self.name = type(language_model(model)).__name__
        self.decoder, self.blocks = find_decoder(model)
        embeddings = language_model(model).get_input_embeddings().weight
        self.dtype: torch.dtype = embeddings.dtype
        self.device: torch.device = embeddings.device
        self.width: int = embeddings.shape[1]
        self._vocabulary: int = embeddings.shape[0]
        if embeddings.is_cpu:
            keep_freed_memory()
        self._fast = fast
        self._window = _attention_window(text_config(model))
        self._shortcuts: Shortcuts | None = None
        self._is_fused = False
        with torch.no_grad():
            self.head = self._find_head()
            self._check_rows()
            self._obstacle = self._find_obstacle_to_sharing() if fast else None
            self._shortcuts = self._find_shortcuts(join)

    @contextmanager
    def fused(self, *, sampling: bool = False) -> Iterator[None]:
        """Take the shortcuts through the blocks' layers. Any pass does so by itself, but a backward pass that runs
        blocks again must lie within this too. For `sampling`, the weights are laid out for many small passes.
        """
        if self._is_fused or self._shortcuts is None:
            yield
            return
        with self._shortcuts.taken(self.blocks, sampling=sampling), patched(self, _is_fused=True):
            yield

    def enable_checkpointing(self) -> None:
        # Newer versions of transformers have a new name for this.
        getattr(self.model, "activation_checkpointing_enable", self.model.gradient_checkpointing_enable)()
        self.model.disable_input_require_grads()  # With it, the backward pass would run below the lowest trained block.
        for block in self.blocks:
            block.training = True  # It is set on this module alone, which then checkpoints while its dropouts stay off.

    def shares(self, length: int) -> bool:
        """Say whether sequences of up to `length` tokens can have their common prefixes run once."""
        return self._fast and self.obstacle_to_sharing(length) is None

    def obstacle_to_sharing(self, length: int) -> str | None:
        """Say what in the model keeps sequences of up to `length` tokens off the fast path, if that was asked for."""
        if self._fast and self._obstacle is None and length > self._window:
            return f"its sliding window of {self._window} tokens is shorter than a prompt with its longest answer"
        return self._obstacle

    def forward(self, **inputs: Any) -> Any:
        """Run the model. First in its output are the states that the head takes, [rows, tokens, width]."""
        module = language_model(self.model) if self.head.weight is None else self.decoder
        with self.fused():
            return module(**inputs)

    def inputs(self, tokens: Tensor, positions: Tensor, attend: Attend | None = None) -> dict[str, Any]:
        """Give the keyword arguments of a forward pass, in which `attend` stands in for the model's attention."""
        inputs: dict[str, Any] = {
            "input_ids": tokens.to(self.device),
            "position_ids": positions.to(self.device),
            "use_cache": False,
        }
        if attend:
            inputs["caft_attend"] = attend
            # transformers builds no mask of its own when it is given a 4-D one.
            inputs["attention_mask"] = torch.zeros(1, 1, 1, 1, dtype=self.dtype, device=self.device)
        return inputs

    def pack(self, trajectories: Sequence[Trajectory], scope: Scope, *, remember: bool = False) -> Packed:
        if self.shares(max(len(trajectory.inputs) for trajectory in trajectories)):
            return self._pack_as_tree(trajectories, scope, remember)
        return self._pack_as_rows(trajectories, scope)

    def states(self, packed: Packed, hook: Hook) -> Tensor:
        """Run the pass, and give its final states as [positions, width], in the order that `packed.paths` counts."""
        with hook.at(packed.mask):
            return self.forward(**packed.inputs)[0].flatten(0, 1)

    def logprobs(self, packed: Packed, hook: Hook, temperature: float = 1.0) -> Tensor:
        """Run the pass, and give the log-prob of every answer token, answer after answer."""
        distinct, rows = torch.cat(packed.predictors).to(self.device).unique(return_inverse=True)
        tokens = torch.tensor([token for each in packed.trajectories for token in each.answer], device=self.device)
        return self.head.logprobs(self.states(packed, hook)[distinct], rows, tokens, temperature)

    def run_through(self, block: int, packed: Packed, hook: Hook) -> None:
        """Run the pass only as far as `block`, for what hooks read on the way. The blocks above are skipped."""
        outputs: list[Any] = []
        with ExitStack() as undo:
            undo.enter_context(self.blocks[block].register_forward_hook(lambda _, __, output: outputs.append(output)))
            for skipped in self.blocks[block + 1 :]:
                undo.enter_context(patched(skipped, forward=lambda *_, **__: outputs[0]))
            with hook.at(packed.mask), self.fused():
                self.decoder(**packed.inputs)

    def passes(
        self, trajectories: Sequence[Trajectory], scope: Scope, tokens: int
    ) -> Iterator[tuple[list[int], Packed]]:
        """Pack each of the `micro_batches` in turn, and give it with the indices of its trajectories."""
        for indices in self.micro_batches(trajectories, scope, tokens):
            yield indices, self.pack([trajectories[index] for index in indices], scope)

    def micro_batches(self, trajectories: Sequence[Trajectory], scope: Scope, tokens: int) -> list[list[int]]:
        """Group the indices of `trajectories` so that each group packs into at most `tokens` positions."""
        shared = self.shares(max((len(trajectory.inputs) for trajectory in trajectories), default=0))
        return split_into_micro_batches(trajectories, scope, tokens, shared=shared)

    def _pack_as_tree(self, trajectories: Sequence[Trajectory], scope: Scope, remember: bool) -> Packed:
        tree = build_tree(trajectories, scope)
        attend = TreeAttention(tree, self.dtype, self.device, remember=remember)
        inputs = self.inputs(tree.tokens[None], tree.positions[None], attend)
        return Packed(trajectories, inputs, tree.edit_counts[None], tree.paths, attend.keys_and_values)

    def _pack_as_rows(self, trajectories: Sequence[Trajectory], scope: Scope) -> Packed:
        """Padding on the right needs no attention mask, because nothing that counts comes after it."""
        tokens = pad_sequence([torch.tensor(trajectory.inputs) for trajectory in trajectories], batch_first=True)
        columns = torch.arange(tokens.shape[1])
        mask = torch.zeros_like(tokens)
        for row, trajectory in enumerate(trajectories):
            mask[row, first_edited(len(trajectory.prompt), scope) : len(trajectory.inputs)] = 1
        paths = [row * len(columns) + columns[: len(trajectory.inputs)] for row, trajectory in enumerate(trajectories)]
        return Packed(trajectories, self.inputs(tokens, columns.expand_as(tokens)), mask, paths, {})

    def _find_head(self) -> Head:
        """Take the model's own linear head. If it caps, scales or adapts its logits, the model must compute them."""
        model = language_model(self.model)
        layer = model.get_output_embeddings()
        if type(layer) is not nn.Linear or getattr(text_config(model), "final_logit_softcapping", None):
            return Head()
        tokens = torch.tensor([self.trial_tokens(3)], device=self.device)
        ours = layer(self.decoder(input_ids=tokens, use_cache=False)[0])
        theirs = model(input_ids=tokens, use_cache=False)[0]
        return Head(layer.weight, layer.bias) if self.agree(ours, theirs, rounded_alike=True) else Head()

    def _check_rows(self) -> None:
        """Try the plain path, on which all else rests: a padded row must get what the model gives it alone."""
        text = self.trial_tokens(11)
        short, long = Trajectory.of(text[:2], text[2:4]), Trajectory.of(text[4:6], text[6:])
        packed = self._pack_as_rows([short, long], "response")
        ours = self.head.logits(self.states(packed, Hook(self.model, None))[packed.paths[0]])
        alone = language_model(self.model)(input_ids=torch.tensor([short.inputs], device=self.device), use_cache=False)
        if not self.agree(ours, alone[0][0]):
            raise CaftError(
                f"caft cannot run {self.name}: in a trial, a text's logits changed with the tokens that follow it, "
                "or when its positions were given"
            )

    def _find_obstacle_to_sharing(self) -> str | None:
        """Try sharing a prefix. Every block must mix tokens through the attention interface, and nothing else."""
        config = self.decoder.config
        if getattr(config, "attn_logit_softcapping", None):
            return "its attention scores are capped"
        if config._attn_implementation not in ("sdpa", "caft"):
            return f"its attention is {config._attn_implementation}, not sdpa"
        install_attention(config)
        text = self.trial_tokens(8)
        trajectories = [Trajectory.of(text[:2], text[2:5]), Trajectory.of(text[:2], text[5:])]
        tree = self._pack_as_tree(trajectories, "response", remember=True)
        no_removal = Hook(self.model, None)
        try:
            shared = self.states(tree, no_removal)[torch.cat(tree.paths)]
        except Exception:  # A model's own code fails in every way on inputs that it was not made for.
            return "its blocks cannot take several answers packed in one row, as is usual for recurrent ones"
        if len(tree.keys_and_values) != len(self.blocks):
            return "some of its blocks are recurrent, or have an attention of their own"
        if any(key.shape != value.shape for key, value in tree.keys_and_values.values()):
            return "its keys and values differ in size, as with latent attention"
        apart = self.states(self._pack_as_rows(trajectories, "response"), no_removal)
        # Rounding could hide a slight leak from the first answer, so the second is also run behind other tokens.
        changed = self._pack_as_tree([Trajectory.of(text[:2], text[:3]), trajectories[1]], "response", remember=False)
        last = self.states(changed, no_removal)[changed.paths[1][-2:]]
        if not (self.agree(shared, apart) and self.agree(shared[-2:], last, rounded_alike=True)):
            return "its blocks mix tokens outside attention too, as recurrent ones do"
        return None

    def _find_shortcuts(self, join: bool) -> Shortcuts | None:
        """Try all the shortcuts, and then fewer, until they give what the model's own layers do."""
        text = self.trial_tokens(5)
        packed = self.pack([Trajectory.of(text[:2], text[2:])], "response")
        outputs: list[Tensor] = []
        joins = find_joins(self.blocks, lambda: outputs.append(self.forward(**packed.inputs)[0]))
        sublayers = find_rotary_attention(self.blocks), find_gated_mlps(self.blocks)
        most = Shortcuts(joins if join else (), find_norms(self.blocks), *sublayers)
        widened = [replace(most, float32_stream=True)] if self.dtype == torch.bfloat16 and self.shares(1) else []
        for shortcuts in [*widened, most, replace(most, attention=(), mlps=()), Shortcuts()]:
            # A model's own code fails in every way on what it was not made for.
            with suppress(Exception), shortcuts.taken(self.blocks):
                if self.agree(self.forward(**packed.inputs)[0], outputs[0]):
                    return shortcuts
        return None

    def trial_tokens(self, count: int) -> Tokens:
        return trial_tokens(self._vocabulary, count)

    def agree(self, ours: Tensor, theirs: Tensor, *, rounded_alike: bool = False) -> bool:
        """Say whether two results differ by no more than this model's rounding.

        In bfloat16, two sound ways through a small trained model can end 7% apart on a trial's tokens.
        """
        tolerance = 1e-4 if self.dtype == torch.float32 else 0.05 if rounded_alike else 0.15
        return bool((ours - theirs).float().norm() <= tolerance * theirs.float().norm())


def _attention_window(config: Any) -> float:
    """Give the most tokens that every layer attends to in full. For most models there is no limit."""
    windows = [getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size")]
    return min((window for window in windows if window), default=float("inf"))
