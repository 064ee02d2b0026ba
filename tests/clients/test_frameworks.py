import litellm
import pytest
from langchain_openai import OpenAI

from tests.support.servers import SMOL

PROMPTS = ["1, 2, 3, 4,", "10, 9, 8,"]


@pytest.fixture(scope="module")
def right(server):
    return [
        choice["text"]
        for choice in server.complete(PROMPTS, temperature=0, max_tokens=6)["choices"]
    ]


def test_langchain(server, right):
    llm = OpenAI(base_url=f"{server.url}/v1", temperature=0, max_tokens=6)
    assert llm.invoke(PROMPTS[0]) == right[0] == " 5, 6,"
    assert llm.batch(PROMPTS * 11) == right * 11
    assert "".join(llm.stream(PROMPTS[1])) == right[1]


def test_litellm(server, right):
    def complete(prompt, **fields):
        fields = {"temperature": 0, "max_tokens": 6} | fields
        return litellm.text_completion(
            prompt, f"text-completion-openai/{SMOL}", api_base=f"{server.url}/v1", **fields
        )

    assert complete(PROMPTS[0]).choices[0].text == right[0]
    assert [choice.text for choice in complete(PROMPTS).choices] == right
    assert (
        "".join(chunk.choices[0].text or "" for chunk in complete(PROMPTS[1], stream=True))
        == right[1]
    )
    with pytest.raises(litellm.ContextWindowExceededError):
        complete(PROMPTS[0], max_tokens=5000)
