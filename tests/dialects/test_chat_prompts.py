"""The ids of a chat are those of transformers, whatever the template does about a BOS."""

import pytest
from transformers import AutoTokenizer

from tests.support.scripted import scripted_server
from tests.support.tiny import TEMPLATE

MESSAGES = [{"role": "user", "content": "hello to the world"}]


@pytest.mark.parametrize("template", [TEMPLATE, TEMPLATE.removeprefix("{{ bos_token }}")])
def test_the_template_decides_on_the_bos(tiny_model, tmp_path, template):
    file = tmp_path / "template.jinja"
    file.write_text(template)
    expected = AutoTokenizer.from_pretrained(tiny_model).apply_chat_template(
        MESSAGES, chat_template=template, add_generation_prompt=True
    )["input_ids"]
    fields = {"messages": MESSAGES, "max_tokens": 0, "return_token_ids": True}
    with scripted_server(model=tiny_model, chat_template=file) as server:

        def ids(**more):
            reply = server.post("/v1/chat/completions", **fields, **more).json()
            return reply["choices"][0]["prompt_token_ids"]

        assert ids() == expected
        (output,) = server.post("/v2/any/runsync", input=fields).json()["output"]
        assert output["choices"][0]["prompt_token_ids"] == expected
        assert ids(add_special_tokens=True)[0] == 1
        assert ids(truncate_prompt_tokens=3) == [1] * (expected[0] == 1) + expected[-3:]


def test_a_runpod_job_takes_chats_own_fields(tiny_model, tmp_path):
    file = tmp_path / "template.jinja"
    file.write_text("{{ mood }} " + TEMPLATE)
    own = {"add_generation_prompt": False, "chat_template_kwargs": {"mood": "quick"}}
    expected = AutoTokenizer.from_pretrained(tiny_model).apply_chat_template(
        MESSAGES, chat_template=file.read_text(), mood="quick"
    )["input_ids"]
    fields = {"messages": MESSAGES, "max_tokens": 0, "return_token_ids": True} | own
    with scripted_server(model=tiny_model, chat_template=file) as server:
        (output,) = server.post("/v2/any/runsync", input=fields).json()["output"]
    assert (output["choices"][0]["prompt_token_ids"], output.get("warnings")) == (expected, None)
