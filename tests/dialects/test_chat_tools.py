"""Tools, and a request's own chat template, in chat and in /tokenize."""

import pytest
from transformers import AutoTokenizer

from tests.support.scripted import scripted_server
from tests.support.servers import SMOL
from tests.support.wire import refusal

TEMPLATE = (
    "{{ tools | tojson }}{% for m in messages %}{{ m.role }}: {{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function.arguments.city }}{% endfor %}"
    "{{ m.tool_call_id }}{{ eos_token }}{% endfor %}"
)
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {}}}]
CHAT = "/v1/chat/completions"


def messages(arguments):
    call = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    return [
        {"role": "user", "content": "Oslo?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "Cold", "tool_call_id": "c1"},
    ]


@pytest.fixture(scope="module")
def trusting(tmp_path_factory):
    (file := tmp_path_factory.mktemp("template") / "chat.jinja").write_text(TEMPLATE)
    with scripted_server(chat_template=file, trust_request_chat_template=True) as server:
        yield server
        server.service.templates.close()


@pytest.mark.parametrize("own", [None, "Mine. " + TEMPLATE])
def test_the_prompt_is_that_of_transformers(trusting, own):
    expected = AutoTokenizer.from_pretrained(SMOL).apply_chat_template(
        messages({"city": "Oslo"}), TOOLS, chat_template=own or TEMPLATE, return_dict=False
    )
    body = {"messages": messages('{"city": "Oslo"}'), "tools": TOOLS, "chat_template": own}
    reply = trusting.post(CHAT, tool_choice="none", return_token_ids=True, max_tokens=1, **body)
    assert (reply.json()["prompt_token_ids"], reply.json().get("warnings")) == (expected, None)
    assert trusting.post("/tokenize", **body).json()["tokens"] == expected


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"tools": TOOLS}, "`tool_choice`"),
        ({"tools": TOOLS, "tool_choice": "auto"}, "no tool calls are parsed"),
        ({"tool_choice": "required"}, "no tool calls are parsed"),
        ({"tools": TOOLS, "tool_choice": "none", "chat_template": "a"}, "does not use them"),
        ({"messages": messages("{")}, "JSON"),
        ({"messages": messages("")[::2], "chat_template": "{{ messages[0].content }}"}, "drops"),
        ({"chat_template": "{% if %}"}, "could not be rendered"),
        ({"chat_template": "{{ messages.__class__.__mro__ }}"}, "unsafe"),
        ({"chat_template": "{{ 'a' * 10 ** 10 }}"}, "bytes"),
        ({"chat_template": "{{ 'a' * 10 ** 7 }}"}, "characters"),
        ({"chat_template": "{% for _ in range(99999) %}" * 3 + "{% endfor %}" * 3}, "too long"),
    ],
)
def test_what_cannot_be_done_is_refused(trusting, fields, named):
    body = {"messages": messages("")[:1], "max_tokens": 1}
    assert named in refusal(trusting.post(CHAT, **body | fields))["message"]
    assert trusting.post(CHAT, **body).status_code == 200


@pytest.mark.parametrize("path", [CHAT, "/tokenize"])
def test_a_template_runs_only_where_the_operator_allows_it(scripted, path):
    reply = scripted.post(path, messages=messages("")[:1], chat_template="a")
    assert "`trust_request_chat_template`" in refusal(reply)["message"]
