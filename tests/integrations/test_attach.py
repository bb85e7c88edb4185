"""`caft.attach` on transformers' own Trainer."""

import copy
import warnings
from concurrent.futures import Future
from types import SimpleNamespace

import accelerate
import pytest
import torch
import transformers as tf
from hypothesis import given
from hypothesis import strategies as st

import by_hand
import caft
from attached import DIRECTION, PAIRS, RATE, STEPS, logged, lora_model, plain_trainer, whole_model
from by_hand import apart, trained_weights
from caft import CaftError, ReceiptError, RemovalSpec
from caft.checkpoints import find_checkpoint
from caft.integrations.passes import faded_in
from caft.removal.positions import count_edited
from tiny import END, byte_tokenizer, random_direction, tiny_model

ACCUMULATING = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
WAYS = {
    "one batch": {},
    "accumulating and checkpointing": ACCUMULATING | {"gradient_checkpointing": True},
    "reentrant": {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}},
    "padding-free": ACCUMULATING | {"collator": tf.DataCollatorWithFlattening()},
}
SPECS = {
    "response": RemovalSpec(DIRECTION),
    "all": RemovalSpec(DIRECTION, 0.7, "all"),
    "added to the response": RemovalSpec(DIRECTION, 0.3, mode="add"),
    "added to all": RemovalSpec(DIRECTION, 0.3, "all", "add"),
}


def check_against_by_hand(build, spec, fade, tmp_path, **options):
    before = trained_weights(build())
    trainer = plain_trainer(build(), tmp_path, **options)
    with caft.attach(trainer, spec, fade=fade) as attached:
        trainer.train()
    ours = trained_weights(trainer.model)
    theirs, fades = by_hand.train(build(), spec, [PAIRS] * STEPS, RATE, fade)
    assert apart(ours, theirs, before) < 2e-5
    assert logged(trainer, "fade") == pytest.approx(fades, rel=1e-5)
    without, _ = by_hand.train(build(), spec if fade else None, [PAIRS] * STEPS, RATE)
    assert apart(ours, without, before) > 0.05
    return attached


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("spec", SPECS)
def test_the_update_is_that_of_a_hand_written_hook(spec, way, tmp_path):
    check_against_by_hand(lora_model, SPECS[spec], 0.0, tmp_path, **WAYS[way])


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("spec", ["response", "all"])
def test_fade_is_the_mean_over_the_whole_update(spec, way, tmp_path):
    attached = check_against_by_hand(whole_model, SPECS[spec], 0.5, tmp_path, **WAYS[way])
    due = sum(len(answer) + len(prompt) * (spec == "all") for prompt, answer in PAIRS)
    assert [{name: receipt.edited for name, receipt in step.items()} for step in attached.receipts] == [
        {"fade scale": due, "update": due},
        {"update": due},
    ]


def test_a_loss_of_the_users_that_takes_the_labels_away(tmp_path):
    def loss(outputs, labels, num_items_in_batch):
        logits, targets = outputs.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
        return torch.nn.functional.cross_entropy(logits, targets, reduction="sum") / num_items_in_batch

    options = ACCUMULATING | {"trainer_options": {"compute_loss_func": loss}}
    check_against_by_hand(lora_model, SPECS["response"], 0.5, tmp_path, **options)


def test_evaluation_has_the_removal_and_afterwards_nothing_is_left(tmp_path):
    trainer = plain_trainer(whole_model(), tmp_path, per_device_eval_batch_size=4)
    attributes = {*vars(trainer)}, {*vars(trainer.accelerator)}, {*vars(trainer.model)}
    callbacks = list(trainer.callback_handler.callbacks)
    with caft.attach(trainer, DIRECTION):
        pass
    assert ({*vars(trainer)}, {*vars(trainer.accelerator)}, {*vars(trainer.model)}) == attributes
    assert trainer.callback_handler.callbacks == callbacks

    def loss_by_hand(spec):
        found = [by_hand.logprobs_of(by_hand.answer_logits(trainer.model, spec, *pair)[0], pair[1]) for pair in PAIRS]
        return -torch.cat(found).mean().item()

    with caft.attach(trainer, DIRECTION):
        inside = trainer.evaluate(trainer.train_dataset)["eval_loss"]
    assert inside == pytest.approx(loss_by_hand(RemovalSpec(DIRECTION)), rel=1e-6)
    assert trainer.evaluate(trainer.train_dataset)["eval_loss"] == pytest.approx(loss_by_hand(None), rel=1e-6)


def test_an_image_text_models_padding_is_not_faded(tmp_path):
    def build():
        model = tiny_model("gemma3-image-text")
        model.model.language_model.requires_grad_(True)
        model.get_input_embeddings().weight.data[END] = 1
        return model

    trainer = plain_trainer(build(), tmp_path)
    with caft.attach(trainer, SPECS["all"], fade=0.5):
        trainer.train()
    _, fades = by_hand.train(build(), SPECS["all"], [PAIRS] * 2, RATE, 0.5)
    assert logged(trainer, "fade") == pytest.approx(fades, rel=1e-4)


def test_a_second_call_of_train_keeps_the_first_scales(tmp_path):
    trainer = plain_trainer(whole_model(), tmp_path, max_steps=1)
    with caft.attach(trainer, DIRECTION, fade=0.5):
        trainer.train()
        trainer.train()
    _, fades = by_hand.train(whole_model(), SPECS["response"], [PAIRS] * 2, RATE, 0.5)
    assert logged(trainer, "fade") == pytest.approx(fades[1:], rel=1e-5)


def test_paused_the_model_is_the_shipped_one_and_otherwise_it_is_neither_read_nor_copied(tmp_path):
    trainer, tokenizer = plain_trainer(whole_model(), tmp_path), byte_tokenizer()

    def look():
        tokens = trainer.model.generate(torch.tensor([[1, 2]]), max_new_tokens=4).tolist()
        values = caft.project(trainer.model, tokenizer, DIRECTION, "text").values[2].tolist()
        return trainer.evaluate(trainer.train_dataset)["eval_loss"], tokens, values

    shipped = look()
    with caft.attach(trainer, DIRECTION, scope="all") as attached:
        with attached.paused():
            assert look() == shipped
        with pytest.raises(CaftError, match="a removal is on this model already"):
            look()
        with pytest.raises(CaftError, match="cannot be copied"):
            copy.deepcopy(trainer.model)
        with pytest.raises(ReceiptError, match="did not come from the model"), attached.paused():
            trainer.train()


class TestCheckpoints:
    @pytest.fixture
    def finished(self, tmp_path):
        trainer = plain_trainer(lora_model(), tmp_path, save_strategy="steps", save_steps=1, max_steps=3)
        with caft.attach(trainer, DIRECTION, strength=0.5, scope="all", fade=0.5):
            trainer.train()
        return trainer

    def test_each_carries_the_removal_and_resumes_with_the_first_scales(self, finished, tmp_path):
        spec = find_checkpoint(tmp_path / "checkpoint-1").removal
        assert spec.describe() == RemovalSpec(DIRECTION, 0.5, "all").describe()
        resumed = plain_trainer(lora_model(), tmp_path, max_steps=3)
        with caft.attach(resumed, spec, fade=0.5):
            resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-1"))
        assert (
            apart(trained_weights(resumed.model), trained_weights(finished.model), trained_weights(lora_model())) < 1e-5
        )

    @pytest.mark.parametrize("change", [{"fade": 0.1}, {"scope": "response"}, {"direction": random_direction()}])
    def test_another_removal_is_refused(self, finished, tmp_path, change):
        resumed = plain_trainer(lora_model(), tmp_path, max_steps=4)
        options = {"direction": DIRECTION, "strength": 0.5, "scope": "all", "fade": 0.5} | change
        with pytest.raises(CaftError, match="checkpoint-3 was trained with another"), caft.attach(resumed, **options):
            resumed.train(resume_from_checkpoint=True)

    def test_one_with_no_removal_is_refused(self, tmp_path):
        plain_trainer(lora_model(), tmp_path, save_strategy="steps", save_steps=1, max_steps=1).train()
        resumed = plain_trainer(lora_model(), tmp_path)
        with pytest.raises(CaftError, match="trained with no removal"), caft.attach(resumed, DIRECTION):
            resumed.train(True)

    def test_each_push_to_the_hub_carries_the_removal(self, tmp_path, monkeypatch):
        uploaded = []

        def upload_folder(folder_path, **_):
            uploaded.append(find_checkpoint(folder_path).removal)
            job = Future()
            job.set_result(None)
            return job

        hub = SimpleNamespace(create_repo=lambda name, **_: SimpleNamespace(repo_id=name), upload_folder=upload_folder)
        monkeypatch.setattr("transformers.trainer.hf_api", lambda: hub)
        trainer = plain_trainer(lora_model(), tmp_path, save_strategy="steps", save_steps=1, push_to_hub=True)
        with caft.attach(trainer, SPECS["all"]):
            trainer.train()
        assert [removal and removal.describe() for removal in uploaded] == [SPECS["all"].describe()] * STEPS


class TestStops:
    def check_stops_with_nothing_learned(self, trainer, attached, error, message):
        before = trained_weights(trainer.model)
        with pytest.raises(error, match=message), attached:
            trainer.train()
        assert trained_weights(trainer.model).equal(before)

    def test_a_hook_that_is_taken_out_of_one_block(self, tmp_path):
        trainer = plain_trainer(lora_model(), tmp_path)

        class Meddler(tf.TrainerCallback):
            def on_step_begin(self, *_, model, **__):
                model.base_model.model.model.layers[2]._forward_hooks.clear()

        trainer.add_callback(Meddler())
        message = r"the update pass should have edited \d+ tokens at block 2, but edited 0"
        self.check_stops_with_nothing_learned(trainer, caft.attach(trainer, DIRECTION), ReceiptError, message)

    def test_a_model_that_is_swapped(self, tmp_path):
        trainer = plain_trainer(lora_model(), tmp_path)
        attached = caft.attach(trainer, DIRECTION)
        trainer.model = trainer.model_wrapped = lora_model()
        self.check_stops_with_nothing_learned(trainer, attached, ReceiptError, "did not come from the model")

    def test_fade_with_nothing_trained_below_the_direction(self, tmp_path):
        model = tiny_model()
        model.model.layers[3].requires_grad_(True)
        trainer = plain_trainer(model, tmp_path)
        attached = caft.attach(trainer, DIRECTION, fade=1)
        self.check_stops_with_nothing_learned(trainer, attached, CaftError, "fade has no gradient")

    def test_a_step_that_takes_its_own_gradient_and_so_would_lose_fade(self, tmp_path):
        class Own(tf.Trainer):
            def training_step(self, model, inputs, num_items_in_batch=None):
                loss = self.compute_loss(model, inputs)
                loss.backward()
                return loss.detach()

        trainer = plain_trainer(lora_model(), tmp_path, kind=Own)
        attached = caft.attach(trainer, DIRECTION, fade=1)
        self.check_stops_with_nothing_learned(trainer, attached, ReceiptError, "lacks fade's term")

    def test_a_pass_on_other_rows_which_the_batchs_labels_do_not_fit(self, tmp_path):
        class Own(tf.Trainer):
            def compute_loss(self, model, inputs, **_):
                return model(**inputs).loss + model(inputs["input_ids"].flip(0)).logits.mean()

        trainer = plain_trainer(lora_model(), tmp_path, kind=Own)
        self.check_stops_with_nothing_learned(trainer, caft.attach(trainer, DIRECTION), CaftError, "has no labels")

    def test_a_batch_with_no_labels(self, tmp_path):
        trainer = plain_trainer(lora_model(), tmp_path, lambda rows: {"input_ids": torch.ones(4, 3, dtype=torch.long)})
        self.check_stops_with_nothing_learned(trainer, caft.attach(trainer, DIRECTION), CaftError, "has no labels")


@pytest.mark.parametrize(
    ("direction", "options", "message"),
    [
        (RemovalSpec(DIRECTION), {"scope": "all"}, "has its own scope"),
        (DIRECTION, {"fade": -1}, "0 or more"),
        (DIRECTION, {"fade": 1, "mode": "add"}, "this one is added"),
        (DIRECTION, {"scope": "prompt"}, "'response', 'all', 'weights' or 'adapter'"),
        (random_direction(width=8), {}, "width 8"),
        ("direction.safetensors", {}, "not str"),
    ],
)
def test_what_cannot_be_honoured_is_refused(direction, options, message, tmp_path):
    with pytest.raises(CaftError, match=message):
        caft.attach(plain_trainer(lora_model(), tmp_path), direction, **options)


def test_what_is_no_trainer_or_would_lose_the_removal_is_refused(tmp_path):
    with pytest.raises(CaftError, match=r"a model takes caft\.remove"):
        caft.attach(lora_model(), DIRECTION)
    with pytest.raises(CaftError, match="model_init"):
        caft.attach(plain_trainer(None, tmp_path, trainer_options={"model_init": whole_model}), DIRECTION)
    trainer = plain_trainer(lora_model(), tmp_path)
    with pytest.raises(CaftError, match="attached already"), caft.attach(trainer, DIRECTION):
        caft.attach(trainer, DIRECTION).__enter__()
    trainer.args._n_gpu = 2
    with warnings.catch_warnings(action="ignore"), pytest.raises(CaftError, match="DataParallel"):
        caft.attach(trainer, DIRECTION)


def test_fsdps_own_checkpointing_is_refused(tmp_path, monkeypatch):
    trainer = plain_trainer(lora_model(), tmp_path)
    plugin = accelerate.FullyShardedDataParallelPlugin(fsdp_version=2, activation_checkpointing=True)
    monkeypatch.setattr(trainer.accelerator.state, "fsdp_plugin", plugin, raising=False)  # FSDP itself needs a GPU.
    trainer.is_fsdp_enabled = True
    with pytest.raises(CaftError, match="FSDP's own activation_checkpointing"):
        caft.attach(trainer, DIRECTION)
    plugin.activation_checkpointing = False
    caft.attach(trainer, DIRECTION)


@given(st.lists(st.tuples(st.integers(1, 5), st.integers(1, 5)), min_size=1, max_size=4), st.integers(0, 3), st.data())
def test_fade_counts_a_row_where_the_position_rule_says(lengths, padding, data):
    """The row packs several sequences, and is padded on either side or not at all."""
    scope, side = data.draw(st.sampled_from(["response", "all"])), data.draw(st.sampled_from(["left", "right"]))
    labels, due = [], []
    for prompt, answer in lengths:
        labels += [-100] * prompt + [7] * answer
        due += [scope == "all"] * (prompt - 1) + [True] * answer + [False]
    positions = [place for prompt, answer in lengths for place in range(prompt + answer)]
    assert sum(due) == sum(count_edited(*pair, scope) for pair in lengths)

    def padded(values, filler):
        return torch.tensor([[filler] * padding + values if side == "left" else values + [filler] * padding])

    batch = {"input_ids": padded(labels, 0), "labels": padded(labels, -100), "position_ids": padded(positions, 0)}
    batch["attention_mask"] = padded([1] * len(labels), 0)
    assert faded_in(batch, scope).equal(padded(due, False))
