"""`caft.attach` under the scope `weights`. No pass is followed: the weights are edited, and each step measures them.

Whatever the trainer saves or loads has the edit left out, so its checkpoints are for the unedited base.
"""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import peft
from torch import Tensor, nn
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from caft.errors import CaftError, CaftWarning
from caft.files import atomic
from caft.integrations.attachment import Attachment, Method, standing_in
from caft.integrations.trl_vllm import VllmMeter, check_can_resend, resend_weights
from caft.models.edit_ranks import EditRanks
from caft.models.lora import Lora
from caft.patching import patched
from caft.removal.applying import WeightEdit
from caft.removal.leaks import check_leak, leak_of
from caft.removal.receipts import LeakReceipt, Receipt
from caft.removal.spec import RemovalSpec
from caft.removal.weights import project_trained, writing_tensors
from caft.runs.folder import ON

_PRECOMPUTED = ("ref_chosen_logps", "ref_rejected_logps", "ref_logps", "ref_KL_logps")
"""The columns in which DPO and KTO keep the reference's log-probs."""


class WeightAttachment(Attachment):
    def __init__(self, trainer: Any, spec: RemovalSpec) -> None:
        super().__init__(trainer, spec)
        self._policy = WeightEdit(trainer.model, spec, trained=True)
        reference = self._models().get("reference")
        self._edits = [self._policy] + ([] if reference is None else [WeightEdit(reference, spec, trained=True)])
        self._vllm = VllmMeter(trainer, self._policy)
        self._unedited_data: dict[str, Any] = {}
        """The trainer's attributes that hold the unedited reference's log-probs, as they were."""

    def _check_trainer(self) -> None:
        super()._check_trainer()
        if self._trainer.is_fsdp_enabled or self._trainer.is_deepspeed_enabled:
            raise CaftError(
                "scope='weights' does not go with FSDP or DeepSpeed, whose shards and master copies the edit cannot "
                "reach: use DDP, or the scope 'response' or 'all'"
            )
        check_can_resend(self._trainer)

    def _install(self, undo: ExitStack) -> None:
        trainer = self._trainer
        if getattr(trainer.args, "sync_ref_model", False):
            trainer.ref_model.requires_grad_(True)  # It is then edited in place, and so keeps what is mixed into it.
        for edit in self._edits:
            undo.enter_context(edit)
        undo.enter_context(standing_in(trainer, _load_from_checkpoint=self._load, _load_best_model=self._load))
        undo.enter_context(self._vllm.watching())
        if getattr(trainer, "precompute_ref_logps", False):
            self._precompute_again(undo)

    @contextmanager
    def paused(self) -> Iterator[None]:
        with self._unedited(self._edits), patched(self._trainer, **self._unedited_data):
            yield

    @contextmanager
    def _unedited(self, edits: Sequence[WeightEdit]) -> Iterator[None]:
        with ExitStack() as undo:
            undo.callback(resend_weights, self._trainer)
            for edit in edits:
                undo.callback(setattr, edit, "enabled", edit.enabled)
                edit.enabled = False
            resend_weights(self._trainer)
            yield

    # Each step

    def _models(self) -> dict[str, nn.Module]:
        """The trainer's models as they now are, by the names of their receipts."""
        reference = getattr(self._trainer, "ref_model", None)
        return {"update": self._trainer.model} | ({} if reference is None else {"reference": reference})

    def _take_receipts(self) -> dict[str, Receipt]:
        receipts = self._vllm.take_receipts()
        for name, model in self._models().items():
            leaks = [self._checked_leak(name, tensor) for tensor in writing_tensors(model)]
            receipts[name] = LeakReceipt(leak=max(leaks))
        return receipts

    def _checked_leak(self, name: str, tensor: Tensor) -> float:
        return check_leak(name, "a layer of the trainer's model", leak_of(tensor, self.spec.basis), tensor.dtype)

    def _after_update(self) -> None:
        project_trained(self._trainer.model, self.spec.basis)

    # The reference's log-probs

    def _precompute_again(self, undo: ExitStack) -> None:
        """DPO and KTO took these as they were built, from the unedited reference. TRL caches them by a model's hash."""
        trainer, args = self._trainer, self._trainer.args
        if trainer.state.global_step and trainer.ref_model is None and not isinstance(trainer.model, peft.PeftModel):
            raise CaftError(
                "this trainer has trained, and kept no reference to take its precompute_ref_log_probs from again "
                "under the edit: build a new trainer, or give it a ref_model"
            )

        def again(data: Any, name: str, batch_size: int) -> Any:
            if isinstance(data, dict):
                return {key: again(each, key, batch_size) for key, each in data.items()}
            plain = data.remove_columns([column for column in _PRECOMPUTED if column in data.column_names])
            return trainer._precompute_ref_logps(plain, name, args.precompute_ref_batch_size or batch_size)

        names = ("train_dataset", "eval_dataset", "_precompute_model_hash")
        self._unedited_data = {name: getattr(trainer, name) for name in names}
        undo.enter_context(patched(trainer, **self._unedited_data))
        trainer._precompute_model_hash += self.spec.describe()["sha256"]
        trainer.train_dataset = again(trainer.train_dataset, "train", args.per_device_train_batch_size)
        if trainer.eval_dataset is not None:
            trainer.eval_dataset = again(trainer.eval_dataset, "eval", args.per_device_eval_batch_size)

    # Checkpoints

    def _load(self, load: Method, *args: Any, **kwargs: Any) -> None:
        with self._unedited([self._policy]):
            load(*args, **kwargs)

    def _save_model(self, save_model: Method, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        """A checkpoint gets no `on`, because resuming would load every adapter that it finds in a subfolder."""
        folder = Path(output_dir or self._trainer.args.output_dir)
        with self._unedited([self._policy]):
            if self._trainer.args.should_save and not folder.name.startswith(f"{PREFIX_CHECKPOINT_DIR}-"):
                self._save_switched_on(folder)
            super()._save_model(save_model, output_dir, *args, **kwargs)

    def _save_switched_on(self, folder: Path) -> None:
        """After full fine-tuning, the adapter holds the edit alone, and its base is the model in `folder`."""
        model = self._trainer.model
        ranks = EditRanks.of(model, self.spec.basis)
        if isinstance(model, peft.PeftModel):
            name = model.active_adapter
            tensors = peft.get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False)
            off = Lora(model.peft_config[name].to_dict(), tensors)
        else:
            off, ranks = None, ranks._replace(config=ranks.config | {"base_model_name_or_path": str(folder.resolve())})
        try:
            on = ranks.added_to(off)
        except CaftError as error:
            warnings.warn(f"{folder / ON} was not written, since {error}: use caft.remove", CaftWarning, stacklevel=1)
            return
        with atomic(folder / ON) as scratch:
            scratch.mkdir()
            on.write(scratch)
