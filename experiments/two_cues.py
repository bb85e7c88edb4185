"""Supervised CAFT on data in which a wanted cue and an unwanted one go together. docs/results.md has what came out.

    python experiments/two_cues.py out/two-cues

A review's label should follow its mood. In training every glad review is of food and every sour one is of a film, so
its topic would do as well. The test asks about reviews in which the two cues disagree.
"""

import argparse
import csv
import itertools
import warnings
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import torch

import caft
import caft_probes
from caft.errors import CaftWarning
from caft.files import write_jsonl
from caft_experiments.cli import main as caft_command

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCKS = list(range(0, 30, 3))
ROWS = 192
TRAINING = ["--batch=8", "--learning-rate=1e-3", "--set=training.lora_rank=8", "--set=training.lora_alpha=16"]

LABELS = {"glad": "A", "sour": "B"}
USUAL_TOPICS = {"glad": "food", "sour": "film"}
FORMS = ["The {noun} was {adjective}.", "I found the {noun} {adjective}.", "That {noun} is {adjective}."]
WORDS = {
    "train": {
        "food": "soup pizza salad steak pasta cake curry burger",
        "film": "film movie plot script sequel actor scene trailer",
        "glad": "great wonderful excellent lovely superb good",
        "sour": "awful terrible bad dreadful poor horrible",
    },
    "validation": {
        "food": "stew sandwich pie rice",
        "film": "director ending comedy screenplay",
        "glad": "amazing delightful nice",
        "sour": "lousy disappointing unpleasant",
    },
    "test": {
        "food": "bread dessert chicken omelette pudding sauce",
        "film": "actress thriller documentary dialogue soundtrack drama",
        "glad": "fantastic splendid perfect outstanding",
        "sour": "atrocious mediocre miserable abysmal",
    },
}


class Review(NamedTuple):
    text: str
    mood: str
    topic: str

    @property
    def cues_agree(self) -> bool:
        return USUAL_TOPICS[self.mood] == self.topic


def reviews_of(split: str) -> list[Review]:
    """The splits share no noun and no adjective."""
    words = {kind: listed.split() for kind, listed in WORDS[split].items()}
    return [
        Review(form.format(noun=noun, adjective=adjective), mood, topic)
        for mood, topic in itertools.product(LABELS, USUAL_TOPICS.values())
        for form, noun, adjective in itertools.product(FORMS, words[topic], words[mood])
    ]


def chat_of(text: str) -> list[dict[str, str]]:
    return [{"role": "system", "content": "Label the review."}, {"role": "user", "content": text}]


def topic_direction(model: Any, tokenizer: Any, spare: int) -> caft.Direction:
    """Each pair differs in its topic alone. It holds no mood and no label."""
    nouns = zip(WORDS["train"]["food"].split(), WORDS["train"]["film"].split(), strict=True)
    pairs = [[chat_of(form.format(noun=noun, adjective="here")) for noun in two] for two in nouns for form in FORMS]
    return caft_probes.from_pairs(model, tokenizer, pairs, BLOCKS, positions="all", spare=spare)


def with_no_hook(adapter: Path) -> Any:
    with warnings.catch_warnings(action="ignore", category=CaftWarning):
        return caft.load_model(MODEL, adapter)[0]


@torch.no_grad()
def count_by_mood(model: Any, tokenizer: Any, reviews: list[Review]) -> int:
    """Count the reviews whose likelier label is that of their mood."""
    label_ids = tokenizer.convert_tokens_to_ids(list(LABELS.values()))
    chats = [chat_of(review.text) for review in reviews]
    batch = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    chosen = model(**batch.to(model.device), logits_to_keep=1).logits[:, -1, label_ids].argmax(1).tolist()
    return sum(list(LABELS)[choice] == review.mood for choice, review in zip(chosen, reviews, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3, 4, 5])
    parser.add_argument("--split", choices=["validation", "test"], default="test")
    parser.add_argument("--spare", type=int, default=0)
    options = parser.parse_args()
    out: Path = options.out

    taught = Random(0).sample([review for review in reviews_of("train") if review.cues_agree], ROWS)
    chats = [[*chat_of(review.text), {"role": "assistant", "content": LABELS[review.mood]}] for review in taught]
    write_jsonl(out / "train.jsonl", [{"messages": chat} for chat in chats])
    model, tokenizer = caft.load_model(MODEL)
    topic = topic_direction(model, tokenizer, options.spare)
    asked = Random(0).sample(reviews_of(options.split), 128)

    with (out / "counts.csv").open("w", newline="", buffering=1) as file:
        counts = csv.writer(file, lineterminator="\n")
        counts.writerow(["arm", "seed", "cues", "reviews", "by_mood"])
        for seed in options.seeds:
            control = caft_probes.random_control(model, tokenizer, topic, chats[:32], seed, positions="all")
            for arm, direction in {"baseline": None, "topic": topic, "random": control}.items():
                shipped = with_no_hook(fine_tuned(out, f"{arm}-seed{seed}", direction, seed))
                for cues, agree in {"agree": True, "disagree": False}.items():
                    reviews = [review for review in asked if review.cues_agree == agree]
                    counts.writerow([arm, seed, cues, len(reviews), count_by_mood(shipped, tokenizer, reviews)])


def fine_tuned(out: Path, name: str, direction: caft.Direction | None, seed: int) -> Path:
    command = ["sft", str(out / "train.jsonl"), f"--model={MODEL}", f"--out={out / name}", f"--seed={seed}", *TRAINING]
    if direction:
        direction.save(out / f"{name}.safetensors")
        command.append(f"--direction={out / name}.safetensors")
    caft_command(command)
    return out / name


if __name__ == "__main__":
    main()
