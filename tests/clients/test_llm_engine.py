import asyncio

import pytest

from tests.support.servers import SMOL

FIELDS = {
    "model": SMOL,
    "prompt": "1, 2, 3, 4,",
    "temperature": 0,
    "stop_sequences": [", 7"],
    "timeout": 60,
}


@pytest.fixture
def llmengine(server):
    import llmengine

    assert llmengine.api_engine.get_base_path().startswith(server.url)
    return llmengine


def check_stream(replies):
    assert "".join(reply.output.text for reply in replies) == " 5, 6"
    assert [reply.output.finished for reply in replies].count(True) == 1


def test_create(llmengine):
    output = llmengine.Completion.create(**FIELDS, return_token_log_probs=True).output
    assert (output.text, output.num_prompt_tokens, output.num_completion_tokens) == (" 5, 6", 11, 8)
    assert "".join(token.token for token in output.tokens) == " 5, 6"
    check_stream(
        list(llmengine.Completion.create(**FIELDS, stream=True, return_token_log_probs=True))
    )
    assert llmengine.Completion.create(**FIELDS, guided_choice=["left"]).output.text == "left"
    with pytest.raises(llmengine.errors.BadRequestError, match="max_new_tokens"):
        llmengine.Completion.create(**FIELDS, max_new_tokens=5000)


def test_acreate(llmengine):
    async def scenario():
        assert (await llmengine.Completion.acreate(**FIELDS)).output.text == " 5, 6"
        check_stream(
            [reply async for reply in await llmengine.Completion.acreate(**FIELDS, stream=True)]
        )

    asyncio.run(scenario())
