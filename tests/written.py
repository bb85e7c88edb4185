"""What a model's layers write to the stream, and a removal from every one of them, written out by hand."""

from contextlib import ExitStack, contextmanager

from tiny import blocks_by_name

WRITERS = ("o_proj", "down_proj", "out_proj", "c_proj")


def writers_by_name(model):
    return [layer for name, layer in blocks_by_name(model).named_modules() if name.endswith(WRITERS)]


@contextmanager
def hook_on_writers(model, direction):
    q = direction[direction.blocks[0]].double()
    with ExitStack() as undo:
        for layer in writers_by_name(model):
            undo.enter_context(layer.register_forward_hook(lambda _, __, y: (y - y.double() @ q @ q.T).to(y.dtype)))
        yield


def most_written(model, direction, tokens):
    """The largest share along the direction of anything that any writer gives for any of `tokens`."""
    q, shares = direction[direction.blocks[0]].double(), []

    def measure(_layer, _args, y):
        shares.append(((y.double() @ q).norm(dim=-1) / y.double().norm(dim=-1)).max().item())

    with ExitStack() as undo:
        for layer in writers_by_name(model):
            undo.enter_context(layer.register_forward_hook(measure))
        model(input_ids=tokens, use_cache=False)
    return max(shares)
