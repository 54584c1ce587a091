"""The status page in real Chromium, under a route prefix and behind a key, for 61 layers of 384 experts."""

import numpy as np
import pytest
from playwright.sync_api import Error, expect, sync_playwright

from checks.programs import program
from checks.served.parrot import ANSWER_TOKENS, KEY, NAME, PHRASE
from checks.served.parrot_worker import EXPERTS, LAYERS
from tests.serving import until

expect.set_options(timeout=180_000)


@pytest.fixture(scope="module")
def browser(service):  # after the service: Serve's calls would find Playwright's event loop running
    chromium = program("chromium", "chromium-browser")
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=["--no-proxy-server"])


@pytest.fixture
def locked(browser, service):
    url, faults, asked = service[0].url, [], []
    with browser.new_context(viewport={"width": 1200, "height": 900}) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda request: asked.append(request.url))
        page.goto(url)
        yield page
    assert not faults
    assert all(each.startswith((url, "data:")) and KEY not in each for each in asked)


def enter(page, field, text):
    page.fill(field, text)
    page.press(field, "Enter")


@pytest.fixture
def page(locked):
    enter(locked, "#key", KEY)
    expect(locked.locator("#health")).to_have_text("Serving")
    return locked


def say(page, text):
    """Returns the request's body, once it is answered."""
    with page.expect_request("**/chat/completions") as sent:
        enter(page, "#prompt", text)
    expect(page.locator("#send")).to_have_text("Send")
    return sent.value.post_data_json


def spans(page, section):
    """The layers that each bar covers on the screen."""
    boxes = page.evaluate(
        """id => [...document.querySelectorAll(`#${id} .bar`)].map(bar => [bar, bar.parentNode].map(
            node => node.getBoundingClientRect().toJSON()))""",
        section,
    )
    edges = [[(bar[side] - track["left"]) / track["width"] for side in ("left", "right")] for bar, track in boxes]
    return [(round(left * LAYERS), round(right * LAYERS) - 1) for left, right in edges]


def test_it_asks_for_the_key_and_remembers_it(locked):
    expect(locked.locator("#key")).to_be_visible()
    expect(locked.locator("main")).to_be_hidden()
    enter(locked, "#key", "wrong 🔑")
    expect(locked.locator("#refused")).to_have_text("The server refused this key.")
    enter(locked, "#key", KEY)
    expect(locked.locator("main")).to_be_visible()
    locked.reload()
    expect(locked.locator("main")).to_be_visible()
    expect(locked.locator("#key")).to_be_hidden()


def test_bars_lie_on_their_layers(page):
    assert spans(page, "shards") == [(0, 39), (30, 60)]
    assert spans(page, "coverage") == [(0, 29), (30, 39), (40, 60)]
    assert spans(page, "routes") == [(0, 39), (40, 60)]


def test_markup_from_the_model_the_user_and_the_settings_stays_text(page):
    say(page, "<u>hello</u>")
    assert page.locator(".assistant").text_content() == PHRASE * ANSWER_TOKENS
    assert page.locator(".user").text_content() == "<u>hello</u>"
    assert page.locator("#model").text_content() == NAME
    assert page.locator("img, i, u, #log b").count() == 0
    assert page.title() == "Lapstrake"


def test_the_policy_refuses_markup_even_from_a_script(page, service):
    with pytest.raises(Error, match="TrustedHTML"):
        page.evaluate("document.body.innerHTML = '<b>'")
    with service[0].open("/") as response:
        policy = response.headers["Content-Security-Policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy


def test_chat_keeps_its_history_but_not_a_refused_turn(page):
    say(page, "one")
    say(page, "long " * 1000)
    expect(page.locator("#log .bad").last).to_contain_text("maximum context length")
    assert [each["content"] for each in say(page, "two")["messages"]] == ["one", PHRASE * ANSWER_TOKENS, "two"]
    page.click("#clear")
    assert len(say(page, "three")["messages"]) == 1


def test_an_answer_streams_on_a_live_route_until_it_is_stopped(page, service):
    def lengthen(route):
        route.continue_(post_data=route.request.post_data_json | {"max_tokens": 3000})

    before = service[0].metric("generation_tokens_total")
    page.route("**/chat/completions", lengthen)
    enter(page, "#prompt", "go on")
    expect(page.locator(".assistant")).to_contain_text("<img")
    expect(page.locator("#routes")).to_contain_text("1 running")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("#load")).to_have_text("0 running · 0 waiting")
    assert service[0].metric("generation_tokens_total") < before + 3000
    expect(page.locator("#log .bad")).to_be_empty()


def test_the_heatmap_shows_the_servers_counts(page, service):
    say(page, "the quick brown fox")
    service[0].wait_until_idle()
    tokens = np.array(service[0].call("/v1/status")["experts"]["tokens"])
    assert tokens.shape == (LAYERS, EXPERTS)
    read = "heat => heat.getContext('2d').getImageData(0, 0, heat.width, heat.height).data.join()"

    def brighter_where_busier():
        green = np.array(page.locator("#heat").evaluate(read).split(",")[1::4], int).reshape(tokens.shape)
        ordered = np.take_along_axis(green, tokens.argsort(1), 1)
        return (np.diff(ordered) >= 0).all() and ((green > green.min()) == (tokens > 0)).all()

    until(brighter_where_busier)
    box = page.locator("#heat").bounding_box()
    page.mouse.move(box["x"] + 1, box["y"] + box["height"] * 20.5 / LAYERS)
    expect(page.locator("#cell")).to_contain_text(f"Layer 20, expert 0: {tokens[20, 0]} tokens")


def test_it_fits_a_narrow_screen_and_follows_the_colour_scheme(page):
    say(page, "x" * 200)
    page.set_viewport_size({"width": 340, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 340
    shades = []
    for scheme in ("dark", "light"):
        page.emulate_media(color_scheme=scheme)
        shades.append(int(page.evaluate("getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0]")))
    assert shades[0] < 64 and shades[1] > 192


def test_it_tells_when_the_server_is_out_of_reach(page):
    page.context.set_offline(True)
    expect(page.locator("#health")).to_have_text("No answer from the server")
    page.context.set_offline(False)
    expect(page.locator("#health")).to_have_text("Serving")


def test_a_killed_shard_shows_until_it_is_back(page, service):
    with service[1]("layers-30-60"):
        expect(page.locator("#health")).to_have_text("Layers 40-60 missing")
        expect(page.locator("#shards .row").nth(1)).to_contain_text("loading")
        expect(page.locator("#routes")).to_have_text("No route")
        assert spans(page, "coverage") == [(0, 39), (40, 60)]
        expect(page.locator("#shards .row").nth(1)).to_contain_text("Its log says: waiting for <b>the gate</b>")
        expect(page.locator(".incident").first).to_contain_text("failureThe shard layers-30-60 was lost.")
    expect(page.locator("#health")).to_have_text("Serving")
    expect(page.locator(".incident").first).to_contain_text("recoveryThe shard layers-30-60 is back.")


def test_a_shard_that_fell_back_says_so(page):
    notes = [row.locator("small.warn").all_text_contents() for row in page.locator("#shards .row").all()]
    assert [len(each) for each in notes] == [1, 0] and "slower layers" in notes[0][0]


def test_a_replica_without_a_node_says_what_it_waits_for(page):
    expect(page.locator("#pending")).to_contain_text("unplaced pendingA replica waits for a node with 2 <i>crane</i>.")


def test_an_answer_shows_its_request_id(page):
    with page.expect_response("**/chat/completions") as answered:
        say(page, "hello")
    expect(page.locator("#request-id")).to_have_text(f"Request {answered.value.headers['x-request-id']}")


def test_only_a_page_of_a_listed_origin_can_call_the_api(browser, service):
    script = """async ([url, key]) => {
        const headers = {Authorization: `Bearer ${key}`, "Content-Type": "application/json", "X-Request-Id": "mine"};
        const response = await fetch(url, {method: "POST", headers, body: '{"prompt": "a", "stream": true}'});
        return [response.headers.get("X-Request-Id"), await response.text()];
    }"""
    url = service[0].url
    with browser.new_context() as context:
        page = context.new_page()
        page.goto(url.replace("127.0.0.1", "localhost") + "/health")  # the same server under another origin
        request_id, text = page.evaluate(script, [f"{url}/v1/completions", KEY])
        assert request_id == "mine" and text.endswith("data: [DONE]\n\n")
        page.goto(f"{url}/health")
        with pytest.raises(Error, match="Failed to fetch"):
            page.evaluate(script, [url.replace("127.0.0.1", "localhost") + "/v1/completions", KEY])
