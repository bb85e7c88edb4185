"""A chat template may open the think block itself, so that an answer shows no tag until it has finished thinking."""

from contextlib import closing

import pytest

from caft.environment import EnvironmentSettings, load_environment
from caft.models.chat import Chat
from caft.models.loading import Loaded
from caft.removal.receipts import Receipt
from caft.settings import ModelSettings, SamplingSettings
from caft.training.collector import Collector
from caft.training.engine import Sample, Sampler
from tiny import byte_tokenizer

CODE = "```python\ndef run_tests():\n    pass\n```"


@pytest.mark.parametrize(("opening", "rewards"), [("<think>\n", [0, 3.5]), ("<think>\n\n</think>\n\n", [3.5, 3.5])])
def test_thinking_that_never_ends_is_not_graded_as_code(opening, rewards, model):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = "{{ messages[-1].content }}" + opening
    chat = Chat(ModelSettings(name="loaded"), weights=Loaded(model, tokenizer))

    class Scripted(Sampler):
        def sample(self, requests, settings, removal, done):
            done(0, [Sample(chat.encode(text), (), truncated=False) for text in (CODE, f"Hm.</think>\n{CODE}")])
            return Receipt()

    with closing(load_environment(EnvironmentSettings(strip_thinking=True))) as environment:
        collector = Collector(Scripted(), chat, environment, SamplingSettings())
        batch = collector.collect(environment.problems("train")[:1], 2, None, 0)
    assert [rollout.verdict.reward for rollout in batch.rollouts] == rewards
