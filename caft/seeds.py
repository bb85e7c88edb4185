"""Every random choice has a seed made from its name, so no generator's state is ever saved or shared."""

import hashlib


def derive_seed(*name: object) -> int:
    """A 31-bit seed that depends on the parts of `name` alone, such as `(seed, "rollout", step)`."""
    digest = hashlib.sha256("|".join(map(str, name)).encode()).digest()
    return int.from_bytes(digest[:4]) >> 1


def for_seed(name: object, seed: int | None) -> object:
    """The name of random numbers that are a run's seed's own or, with no `seed`, that all runs share."""
    return name if seed is None else (name, seed)
