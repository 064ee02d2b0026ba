"""What the page says when something is wrong, in its own words."""

import math

from playwright.sync_api import expect

from tests.browser.playground import KEY, PARAGRAPHS, ids
from tests.support.scripted import scripted_server


def test_messages_use_the_names_on_the_page(tab):
    for fields, message in [
        ({"top_p": 3}, "Top-p should be less than or equal to 1; got 3."),
        ({"n": 0}, "Samples should be greater than or equal to 1; got 0."),
        ({"n": 17}, "Samples is limited to 16 on this page; got 17."),
        ({"seed": "abc"}, "Seed should be a whole number below 2^53."),
        (
            {"stop": "x" * 2000},
            "Stop strings is limited to 1024 characters in one string; got 2000.",
        ),
        (
            {"max_tokens": 5000},
            "This model's maximum context length is 1024 tokens, but the text has 1 tokens and "
            "Max tokens asks for 5000 more, 5001 in all. Lower Max tokens.",
        ),
    ]:
        (name,) = fields
        tab.run("Hi", **fields)
        expect(tab.error).to_have_text(message)
        expect(tab.field(name)).to_have_attribute("aria-invalid", "true")
        tab.set(**{name: ""})
        expect(tab.error).to_be_hidden()
    expect(tab.versions).to_have_count(1)
    tab.run()
    expect(tab.error).to_be_hidden()
    tab.mode("Score")
    tab.run("")
    expect(tab.error).to_have_text("There is no text to score.")
    tab.text.press("a")
    expect(tab.error).to_be_hidden()


def test_an_error_opens_the_fold_on_its_setting(tab):
    tab.unfold()
    tab.set(presence_penalty=9)
    tab.unfold()
    tab.run()
    expect(tab.error).to_contain_text("Presence penalty should be")
    expect(tab.field("presence_penalty")).to_be_in_viewport()


def test_a_wrong_key_is_told_from_none_and_the_key_is_not_exported(new_tab):
    with scripted_server(key=KEY) as server:
        tab = new_tab(server)
        expect(tab.error).to_have_text("This server needs an API key. Enter it in the settings.")
        tab.set(key="wrong")
        tab.field("key").blur()
        expect(tab.error).to_have_text("The server does not accept this API key.")
        tab.set(key=KEY)
        tab.field("key").blur()
        expect(tab.error).to_be_hidden()
        tab.reload()
        assert KEY not in str(tab.downloaded())


def test_the_page_waits_for_a_model_that_is_loading(new_tab):
    with scripted_server() as server:
        server.app.state.service = None
        tab = new_tab(server)
        expect(tab.error).to_contain_text("loading")
        server.app.state.service = server.service
        tab.ready()
        expect(tab.error).to_be_hidden()


def held_after_two_tokens(new_tab, scripted):
    tab = new_tab(scripted, lambda page: page.clock.install())
    scripted.engine.allowed = 2
    tab.start("Once", max_tokens=4, token_healing=False)
    expect(tab.tokens).to_have_count(2)
    return tab


def test_a_frozen_server_is_reported(new_tab, scripted):
    tab = held_after_two_tokens(new_tab, scripted)
    tab.page.route("**/health", lambda route: None)
    with tab.page.expect_request("**/health"):
        tab.page.clock.fast_forward(16_000)
    tab.page.clock.fast_forward(16_000)
    expect(tab.error).to_contain_text("The server has stopped answering")
    expect(tab.page.get_by_role("status")).to_be_empty()
    expect(tab.endings).to_have_text("Failed")
    expect(tab.tokens).to_have_count(2)


def test_a_stalled_engine_is_reported(new_tab, scripted):
    tab = held_after_two_tokens(new_tab, scripted)
    scripted.engine.stalled_for = math.inf
    tab.page.clock.fast_forward(16_000)
    expect(tab.error).to_contain_text("The server has stopped answering")


def test_a_slow_server_is_waited_for(new_tab, scripted):
    tab = held_after_two_tokens(new_tab, scripted)
    with tab.page.expect_request_finished(lambda request: request.url.endswith("/health")):
        tab.page.clock.fast_forward(600_000)
    scripted.engine.allowed = math.inf
    expect(tab.endings).to_have_text("Reached Max tokens")


def test_a_fifth_request_is_refused_and_the_four_go_on(tab, scripted):
    scripted.engine.allowed = 1
    tab.start("Once")
    for _ in range(4):
        tab.button("Replay").first.click()
    expect(tab.error).to_contain_text("4 requests are running")
    scripted.engine.allowed = math.inf
    expect(tab.endings).to_contain_text(["Reached Max tokens"] * 4)
    expect(tab.error).to_be_hidden()


def test_an_unreachable_server(tab):
    tab.page.route("**/v1/completions", lambda route: route.abort())
    assert tab.run("Once") == "Once"
    expect(tab.error).to_have_text("The server cannot be reached.")
    tab.page.evaluate("dispatchEvent(new Event('focus'))")
    expect(tab.error).to_be_hidden()


def test_a_proxy_may_word_its_error_in_any_shape(tab):
    replies = {
        '{"error": "Unauthorized"}': "The server answered 401: Unauthorized",
        '{"message": "No token"}': "The server answered 401: No token",
        '{"error": {"code": 7}}': "The server answered 401.",
        "null": "The server answered 401.",
        "<h1>No</h1>": "The server answered 401.",
    }
    bodies = iter(replies)
    tab.page.route("**/v1/completions", lambda route: route.fulfill(status=401, body=next(bodies)))
    for message in replies.values():
        tab.run()
        expect(tab.error).to_have_text(message)


def test_a_note_about_the_window_stays_with_its_result(tab):
    cut, scored = "The text has outgrown the window", "do not fit the window"
    tab.run(PARAGRAPHS * 2)
    tab.mode("Score")
    expect(tab.warnings).to_be_hidden()
    tab.run()
    tab.mode("Write")
    expect(tab.warnings).to_contain_text(cut)
    tab.pick(1, 0)
    expect(tab.warnings).to_contain_text(cut)
    tab.button("New").click()
    tab.run("Short")
    expect(tab.warnings).to_be_hidden()
    tab.mode("Score")
    expect(tab.warnings).to_contain_text(scored)
    tab.run()
    expect(tab.warnings).to_be_hidden()
    tab.mode("Write")
    tab.reload()
    for sample in (1, 2):
        tab.versions.nth(sample).click()
        expect(tab.warnings).to_contain_text(cut)
    tab.versions.last.click()
    expect(tab.warnings).to_be_hidden()


def test_alternatives_are_fetched_again_after_an_error(tab):
    tab.mode("Score")
    tab.run("One two three")
    tab.page.route("**/v1/completions", lambda route: route.abort())
    tab.point(1)
    expect(tab.error).to_have_text("The server cannot be reached.")
    tab.page.unroute("**/v1/completions")
    tab.point(1)
    expect(tab.alternatives.first).to_be_visible()
    expect(tab.error).to_be_hidden()
    tab.set(logprobs=99)
    tab.point(0)
    expect(tab.error).to_contain_text("Alternatives")
    tab.set(logprobs=3)
    expect(tab.alternatives.first).to_be_visible()
    expect(tab.error).to_be_hidden()


def test_a_sample_that_has_to_repeat_says_why(tab, scripted):
    def retry(**fields):
        tab.set(**fields)
        tab.button("Retry").click()
        return tab.finish()

    first = tab.run("Once", seed=7, n=2)
    expect(tab.warnings).to_be_hidden()
    assert retry() == first
    expect(tab.warnings).to_have_text(
        "This sample repeats an earlier one, because Seed is fixed. Clear it to get another."
    )
    assert retry(seed=70) != first
    expect(tab.warnings).to_be_hidden()
    scripted.engine.script = ids(" one two three four")
    assert retry(seed="") == retry()
    expect(tab.warnings).to_be_hidden()
    retry(temperature=0)
    expect(tab.warnings).to_contain_text("because Temperature is 0")
