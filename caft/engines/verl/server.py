"""verl's vLLM server, closed to the network. Rollouts are asked for through Ray, so nobody needs its HTTP port."""

import os
import secrets
from argparse import Namespace

from verl.workers.rollout.vllm_rollout.vllm_async_server import vLLMHttpServer

from caft.engines.vllm.middleware import require_key


class KeyedServer(vLLMHttpServer):
    async def run_server(self, args: Namespace) -> None:
        """The key is made in this process, after verl has printed the arguments, so it reaches no config or log."""
        self.keys: list[str] = args.api_key or [os.environ.get("VLLM_API_KEY") or secrets.token_urlsafe(32)]
        require_key(args, self.keys, but=self.open_routes())
        await super().run_server(args)

    def open_routes(self) -> tuple[str, ...]:
        return ()
