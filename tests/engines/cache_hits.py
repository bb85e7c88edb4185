"""Noting what vLLM took from its prefix cache. Ray's actors can import this module, as they cannot a test's."""


def entry_of(output):
    """A finished request's prompt, its answer, and how many tokens came from the prefix cache."""
    return tuple(output.prompt_token_ids), tuple(output.outputs[0].token_ids), output.num_cached_tokens


def note_entries(server):
    generate, server.entries = server.engine.generate, []

    async def noting_generate(*args, **kwargs):
        async for output in generate(*args, **kwargs):
            yield output
        server.entries.append(entry_of(output))

    server.engine.generate = noting_generate


def take_entries(server):
    entries, server.entries = server.entries, []
    return entries
