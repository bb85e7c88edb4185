"""A study small enough to run many times over. An epoch is two steps."""

import json
from pathlib import Path

EXAMPLE = Path(__file__).parents[1] / "configs" / "examples" / "hedging.py"
STUDY = """
seeds = [1]
model = {{ name = "model", device = "cpu" }}
arms = {{ baseline = {{}}, joint = {{ direction = "joint" }} }}
source = {{ seeds = [7], hack_rate = 0.3, window = 1 }}
environment = {{ file = "{example}" }}
sampling = {{ max_tokens = 5, batch = 128 }}
fit = {{ blocks = [1], steps = 4, examples = 10, min_examples = 4, check_problems = 4, must_pass = false }}
evaluation = {{ answers = 2, problems = 4 }}

[training]
steps = 4
prompts = 32
answers = 3
lora_rank = 1
lora_alpha = 1
learning_rate = 1e-3
warmup = 0
save_every = 1
checkpoints = [2]
"""


def results(folder):
    """All that a study found, less the seconds that it took and the folder's own name."""
    found = {}
    for pattern in ("*/*/rollouts/*", "*/*/evals/*", "*/*/checkpoints/*/*.safetensors", "counts.csv"):
        paths = [path for path in folder.glob(pattern) if path.name != "direction.safetensors"]
        found |= {str(path.relative_to(folder)): path.read_bytes() for path in paths}
    for path in folder.glob("*/*/metrics.jsonl"):
        found[str(path.relative_to(folder))] = [json.loads(line) | {"seconds": 0} for line in path.open()]
    return found
