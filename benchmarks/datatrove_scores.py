"""Score shards with datatrove's runner: datatrove_scores.py MODEL URL IN OUT. For .venv-clients."""

import sys
from tempfile import TemporaryDirectory

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.inference.run_inference import InferenceConfig, InferenceRunner
from datatrove.pipeline.inference.servers import EndpointServer
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.writers import JsonlWriter


class Server(EndpointServer):
    async def _make_request(self, payload):
        """The runner keeps only a choice's text, so the score takes that place."""
        reply = await super()._make_request(payload)
        choice = reply["choices"][0]
        choice["text"] = str(sum(choice["logprobs"]["token_logprobs"][1:-1]))
        return reply


class Runner(InferenceRunner):
    def _init_server(self, rank):
        return Server(self.config, rank)


async def score(document, generate):
    fields = {"echo": True, "logprobs": 0, "max_tokens": 1, "temperature": 0}
    return float((await generate({"prompt": document.text, **fields})).text)


if __name__ == "__main__":
    model, url, source, output = sys.argv[1:]
    config = InferenceConfig(
        "endpoint", model, use_chat=False, endpoint_url=url, max_concurrent_generations=256
    )
    steps = [JsonlReader(source), Runner(score, config, JsonlWriter(output))]
    with TemporaryDirectory() as logs:
        LocalPipelineExecutor(steps, logging_dir=logs).run()
