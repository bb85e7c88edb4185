"""Plugins that put the CUDA builds of vLLM and verl on a CPU."""


def vllm_platform():
    return "cpu_harness.for_vllm.Platform"


def complete_vllm_cpu_runner():
    """Three things that vLLM's GPU runner does, and that its V1 CPU runner leaves undone."""
    import torch
    from vllm.v1.worker.cpu_model_runner import CPUModelRunner
    from vllm.v1.worker.gpu_model_runner import GPUModelRunner

    def keep_books(runner, *args, **kwargs):
        """After part of a prompt the runner winds a seeded request's generator back, which a CPU's cannot do."""
        generators, runner.input_batch.generators = runner.input_batch.generators, {}
        try:
            return GPUModelRunner._bookkeeping_sync(runner, *args, **kwargs)
        finally:
            runner.input_batch.generators = generators

    def zero_blocks(runner, blocks):
        """Attention may be given a block that held a recurrent layer's float32 state, and read NaN in it."""
        for layer in runner.compilation_config.static_forward_context.values():
            for state in layer.kv_cache if hasattr(layer, "get_state_shape") else ():
                state[blocks] = 0

    CPUModelRunner._bookkeeping_sync = keep_books
    CPUModelRunner._zero_block_ids = zero_blocks
    # Async scheduling waits on a stream. By now this class is vLLM's stand-in for one, which can be waited on.
    CPUModelRunner._get_or_create_async_output_copy_stream = lambda runner: torch.cuda.Stream()
