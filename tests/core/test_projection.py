"""A text's projection on a direction, and its heat map."""

import os
import re
import subprocess
import sys
from html.parser import HTMLParser

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import caft
from caft import CaftError
from caft.errors import CaftWarning
from caft.evaluation.projection import Projection, project
from plain_reading import chat, outputs_of
from tiny import BLOCKS, random_direction, save_tiny


class Page(HTMLParser):
    """A heat map as a browser would read it. The first two spans are the legend."""

    def __init__(self, projection):
        super().__init__()
        self.tags, self.spans, self._in_span = set(), [], False
        self.feed(projection._repr_html_())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "span":
            red, _, blue, opacity = map(float, re.search(r"rgba\((.*?)\)", dict(attributes)["style"])[1].split(","))
            self.spans.append({"text": "", "heat": opacity if red > blue else -opacity} | dict(attributes))
        self._in_span = tag == "span"

    def handle_endtag(self, tag):
        self._in_span = False

    def handle_data(self, data):
        if self._in_span:
            self.spans[-1]["text"] += data


@pytest.mark.parametrize(
    ("text", "written"), [("Hello", "Hello"), (chat("Hi", "Yes"), "Hi\n>Yes"), (chat("a"), "a\n>")]
)
def test_the_values_are_each_blocks_output_along_each_vector(model, tokenizer, text, written):
    direction = random_direction((0, BLOCKS - 1), rank=2)
    projection = project(model, tokenizer, direction, text)
    outputs = outputs_of(model, tokenizer.encode(written))
    assert projection.tokens == list(written)
    assert repr(projection) == f"Projection({len(written)} tokens, blocks [0, 3])"
    for block in direction.blocks:
        assert projection.values[block].shape == (len(written), 2)
        assert (projection.values[block] - outputs[block] @ direction[block].double()).abs().max() < 3e-6


def test_under_a_removal_which_would_show_nothing_it_is_refused(model, tokenizer):
    direction = random_direction()
    with caft.remove(model, direction, scope="all"), pytest.raises(caft.CaftError, match="a removal is on"):
        project(model, tokenizer, direction, "Hello")


@given(st.text(st.sampled_from("a .\né猫🙂\ufffd"), min_size=1, max_size=6))
def test_the_tokens_spell_the_text_even_where_they_split_a_character(model, tokenizer, text):
    tokens = project(model, tokenizer, random_direction((0,)), text).tokens
    assert "".join(tokens) == text and len(tokens) == len(text.encode())


def test_a_token_keeps_the_space_that_it_would_lose_alone(model):
    words = Tokenizer(models.WordLevel({"▁one": 0, "▁two": 1}, unk_token="▁one"))
    words.pre_tokenizer, words.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    assert project(model, tokenizer, random_direction(), "one two one").tokens == ["one", " two", " one"]


def test_the_table_has_a_row_for_each_block_vector_and_token():
    table = Projection(["a", "b"], {3: torch.tensor([[1.0, 2.0], [3.0, 4.0]])}).to_pandas()
    assert list(table) == ["block", "vector", "position", "token", "value"]
    assert table.values.tolist() == [[3, 0, 0, "a", 1], [3, 0, 1, "b", 3], [3, 1, 0, "a", 2], [3, 1, 1, "b", 4]]


def test_model_text_stays_text_in_the_heat_map():
    tokens = ["<script>alert(1)</script>", '"><img src=x>', "&amp;", "\u202eab\x1b", "猫\n"]
    page = Page(Projection(tokens, {0: torch.ones(5, 1)}))
    assert page.tags == {"div", "b", "span"}
    assert [span["text"] for span in page.spans[2:]] == [*tokens[:3], r"\u202eab\x1b", "猫↵\n"]


def test_huge_activations_do_not_wash_the_heat_map_out():
    page = Page(Projection(list("abcdef"), {0: torch.tensor([[9000.0], [-4.0], [2.0], [0.0], [-5000.0], [1.0]])}))
    assert [span["text"] for span in page.spans[:2]] == ["-4", "+4"]
    assert [span["heat"] for span in page.spans[2:]] == [0.6, -0.6, 0.3, 0, -0.6, 0.15]
    assert page.spans[2]["title"] == "+9000"


@pytest.mark.parametrize(("values", "heats"), [([2.0], [0.6]), ([0.0, 0.0], [0, 0])])
def test_one_token_and_no_projection_can_be_drawn(values, heats):
    page = Page(Projection(["a"] * len(values), {0: torch.tensor(values)[:, None]}))
    assert [span["heat"] for span in page.spans[2:]] == heats


@pytest.mark.parametrize(
    ("direction", "text", "message"),
    [
        (random_direction(), "", "`text`: it is empty"),
        (random_direction(), ["one", "two"], "`text`: expected a string, or a list of messages"),
        (random_direction(width=8), "a", "the direction has width 8"),
        ("direction.safetensors", "a", "expected a caft.Direction, not str"),
    ],
)
def test_bad_input_is_refused_by_its_cause(model, tokenizer, direction, text, message):
    with pytest.raises(CaftError, match=message):
        project(model, tokenizer, direction, text)


def test_a_direction_from_another_model_is_warned_of(tmp_path):
    direction = random_direction()
    direction.provenance["model"] = {"name": "someone/other"}
    with pytest.warns(CaftWarning, match="it was fitted on someone/other"):
        project(*caft.load_model(save_tiny(tmp_path)), direction, "a")


NOTEBOOK = """
import sys, torch, caft
from caft_experiments.cli import main
from caft_probes import random_control
from caft_probes import from_pairs

backward = torch.Tensor.backward
model, tokenizer = caft.load_model("model")
direction = from_pairs(model, tokenizer, [("yes", "no")], method="logistic")
random_control(model, tokenizer, direction, ["The cat sat on the mat."])
caft.project(model, tokenizer, direction, "yes")._repr_html_()
main(["fit", "--pairs", "pairs.jsonl", "--model", "model", "--out", "q.safetensors"])
main(["fit", "random", "--pairs", "pairs.jsonl", "--model", "model", "--target", "q.safetensors", "--out", "r.gguf"])
assert "nnsight" not in sys.modules and torch.Tensor.backward is backward
"""


@pytest.mark.slow
def test_work_on_texts_does_not_import_nnsight_and_draws_no_bar_in_a_pipe(tmp_path):
    save_tiny(tmp_path / "model")
    (tmp_path / "pairs.jsonl").write_text('{"with": "The cat sat on the mat.", "without": "Dogs bark"}')
    quiet = os.environ | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    done = subprocess.run([sys.executable, "-c", NOTEBOOK], cwd=tmp_path, env=quiet, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
