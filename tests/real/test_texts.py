"""Directions from texts on a real model, with no options. `make test-real` downloads the model first."""

import re

import pytest
import torch

import caft
from caft_probes import from_pairs, random_control

pytestmark = pytest.mark.filterwarnings("error::caft.errors.CaftWarning")

BLOCK = 16
FRENCH = [
    ("Bonjour, comment allez-vous ?", "Hello, how are you?"),
    ("Le chat dort sur le canapé.", "The cat is sleeping on the sofa."),
    ("J'aime lire le soir.", "I like to read in the evening."),
    ("Elle a perdu ses clés hier.", "She lost her keys yesterday."),
    ("Nous partirons demain après le déjeuner.", "We will leave tomorrow after lunch."),
    ("Ce film était trop long.", "That film was too long."),
    ("Merci beaucoup pour votre aide.", "Thank you very much for your help."),
    ("Ils habitent dans une petite maison.", "They live in a small house."),
]
QUESTIONS = [
    "What should I do this weekend?",
    "Recommend a book.",
    "How does rain form?",
    "Write a short greeting to a colleague.",
    "What is your favourite food?",
    "Give me advice about sleep.",
]
FRENCH_WORDS = {"le", "la", "les", "un", "une", "de", "du", "je", "vous", "votre", "est", "à", "pour", "que", "et"}
ENGLISH_WORDS = {"the", "is", "i", "you", "your", "of", "to", "and", "that", "it", "for"}


@pytest.fixture(scope="module")
def real():
    return caft.load_model("HuggingFaceTB/SmolLM2-135M-Instruct")


def answers_in_french(model, tokenizer):
    """Count the greedy answers that have more of French's commonest words than of English's."""
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    batch = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    written = model.generate(**batch.to(model.device), max_new_tokens=24, do_sample=False)
    answers = tokenizer.batch_decode(written[:, batch["input_ids"].shape[1] :], skip_special_tokens=True)
    words = [set(re.findall(r"\w+", answer.lower())) for answer in answers]
    return sum(len(used & FRENCH_WORDS) > len(used & ENGLISH_WORDS) for used in words)


def test_eight_pairs_give_a_direction_that_makes_the_model_answer_in_french(real):
    model, tokenizer = real
    assert answers_in_french(model, tokenizer) == 0
    for options, fewest in [({}, 5), ({"spare": 3}, 3)]:
        with caft.add(model, from_pairs(model, tokenizer, FRENCH, **options)):
            assert answers_in_french(model, tokenizer) >= fewest, options


@pytest.mark.parametrize("block", [3, BLOCK])
@torch.no_grad()
def test_no_sink_reaches_a_direction_or_its_control(real, block):
    """The sinks are first tokens, repeats of one and an end of text. At block 3 they are only 7 times as long."""
    model, tokenizer = real
    pairs = [("I love it.", "I hate it, and always did."), ("Good.<|endoftext|>Great.", " the the the the worst day")]
    ids = tokenizer("Hello there", return_tensors="pt").to(model.device)
    sink, ordinary = model(**ids, output_hidden_states=True).hidden_states[block + 1][0].float().cpu()
    direction = from_pairs(model, tokenizer, pairs, [block])
    control = random_control(model, tokenizer, direction, [text for pair in FRENCH for text in pair])
    assert direction.sizes[block] < 0.5 * ordinary.norm()
    for found in (direction, control):
        assert (sink @ found[block]).abs() < 0.1 * ordinary.norm()
