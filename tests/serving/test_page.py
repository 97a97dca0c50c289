import re

import pytest
from playwright.sync_api import expect

from mlm_pretrain.config.serving import MAX_BODY_BYTES
from tests.serving.servers import serving

expect.set_options(timeout=60_000)

# Laying out a megabyte takes seconds.
SUBMIT_UNSEEN = "value => { text.hidden = true; text.value = value; run.click(); text.value = ''; text.hidden = false }"
PHONE = {"viewport": {"width": 390, "height": 844}, "has_touch": True, "is_mobile": True}


@pytest.fixture
def phone(page):
    opened, problems = page.context.browser.new_page(**PHONE), []
    opened.on("pageerror", lambda error: problems.append(str(error)))
    yield opened
    assert not problems


def button(page, name):
    return page.get_by_role("button", name=name)


def submit(page, text):
    page.get_by_role("textbox", name="A text").fill(text)
    button(page, "Run").click()


def shown(page, card="#newest"):
    """Exactly, where `to_have_text` would pass over differences in white space."""
    expect(button(page, "Run")).to_be_enabled()
    return page.locator(f"{card} .text").inner_text()


def test_text_comes_as_it_is_made_and_stays_when_it_is_stopped(page, endless):
    answer = page.locator("#newest mark")
    with serving(endless, tokens_to_generate=10**7) as client:
        page.goto(client.url)
        submit(page, "a")
        expect(answer).to_contain_text("!!!")
        expect(answer).to_contain_text(seen := answer.inner_text() + "!")
        assert client.health()["requests"] == 1
        button(page, "Stop").click()
        client.wait_for_requests(0)
        assert shown(page).startswith("a" + seen)
        expect(page.locator(".status")).to_have_text("Stopped.")
        expect(page.get_by_role("alert")).to_be_hidden()

        submit(page, "b")
        expect(page.locator(".text")).to_contain_text("b!")
    expect(page.get_by_role("alert")).to_have_text("The server is stopping.")
    assert shown(page).startswith("b!")

    submit(page, "c")
    expect(page.get_by_role("alert")).to_contain_text("The server does not answer")
    with serving(endless, port=client.port):
        expect(page.get_by_role("alert")).to_be_hidden()


@pytest.mark.slow
def test_an_answer_names_its_step_and_the_first_models_stands_beside_it_as_text(page, run):
    markup = "<img src=x onerror=\"document.title='ran'\"> 你好 &amp;"
    run.keep_first(markup)
    run.publish(1)
    with serving(run.path) as client:
        page.goto(client.url)
        submit(page, ">")
        assert shown(page) == ">step 1"
        run.publish(2)
        expect(page.locator("#newest")).to_contain_text("moved on to step 2")
        expect(page.locator("h2")).to_have_text(["Step 1"])

        page.get_by_label("Compare with the first model").check()
        assert shown(page, "#first") == ">" + markup
        assert (page.locator("#answers img").count(), page.title()) == (0, "mlm-pretrain")
        newest, first = (page.locator(card).bounding_box() for card in ("#newest", "#first"))
        assert newest["y"] == first["y"] and newest["x"] + newest["width"] < first["x"]

        page.get_by_role("textbox").press("Control+Enter")
        expect(page.locator("h2")).to_have_text(["Step 2", "First model, step 0"])
        assert shown(page) == ">step 2"
        expect(page.locator("#newest")).not_to_contain_text("moved on")
        page.get_by_label("Compare with the first model").uncheck()
        expect(page.locator("h2")).to_have_text(["Step 2"])


@pytest.mark.slow
def test_messages_are_for_people_and_go_when_their_cause_does(page, masked):
    alert, token = page.get_by_role("alert"), page.get_by_label("Access token")
    with serving(masked, token="sésame 芝麻") as client:
        page.goto(client.url)
        expect(page.locator("#model")).to_have_text(str(masked))
        submit(page, "w7 [MASK]")
        expect(alert).to_have_text("This server needs its access token. Enter it above.")
        expect(token).to_be_focused()
        token.fill("barley")
        expect(alert).to_be_hidden()
        submit(page, "w7 [MASK]")
        expect(alert).to_contain_text("That access token is wrong")

        token.fill(" sésame 芝麻 ")
        for text, message in [
            ("w7", "The text has no mask. Write [MASK]"),
            ("w7 " * 50 + "[MASK]", "The text has 53 tokens"),
        ]:
            submit(page, text)
            expect(alert).to_contain_text(message)
        page.evaluate(SUBMIT_UNSEEN, "x" * MAX_BODY_BYTES)
        expect(alert).to_have_text("The text is far too long. Shorten it.")
        submit(page, "<i>w7 [MASK]")
        assert re.fullmatch(r"<i>w7 \S+", shown(page))
        expect(alert).to_be_hidden()
        expect(page.get_by_label("Compare with the first model")).to_be_hidden()


@pytest.mark.slow
def test_text_is_stopped_by_touch_on_a_narrow_screen(phone, endless):
    with serving(endless, tokens_to_generate=10**7) as client:
        phone.goto(client.url)
        phone.get_by_role("textbox").fill("a")
        button(phone, "Run").tap()
        expect(phone.locator("mark")).to_contain_text("!" * 70)  # One word that is wider than the screen.
        button(phone, "Stop").tap()
        client.wait_for_requests(0)
        assert shown(phone).startswith("a" + "!" * 70)
        assert phone.evaluate("document.documentElement.scrollWidth") == 390


@pytest.mark.slow
def test_masks_are_filled_by_touch_on_a_narrow_screen(phone, masked_server):
    word = "x" * 90
    expected = masked_server.fill(f"W7  [MASK] 🙂\n{word} [MASK]").json()
    one, two = ([candidate["token_str"] for candidate in mask] for mask in expected)
    phone.goto(masked_server.url)
    phone.get_by_role("textbox").fill(f"W7  <mask> 🙂\n{word} ")
    button(phone, "Add [MASK]").tap()
    button(phone, "Run").tap()
    assert shown(phone) == f"W7  {one[0]} 🙂\n{word} {two[0]}"
    expect(phone.locator(".token")).to_have_text(one + two)
    expect(phone.locator(".score")).to_have_text([f"{best['score']:.1%}" for mask in expected for best in mask])
    expect(phone.locator(".text u")).to_have_text(["🙂", word])
    expect(phone.locator(".unread")).to_contain_text(f"could not read: “🙂”, “{word[:20]}…”")

    phone.get_by_role("group", name="Mask 2").locator("label").nth(3).tap()
    assert shown(phone) == f"W7  {one[0]} 🙂\n{word} {two[3]}"

    assert phone.evaluate("document.documentElement.scrollWidth") == 390
    assert phone.locator(".text").bounding_box()["width"] > 320
    assert min(target.bounding_box()["height"] for target in phone.locator("button, fieldset label").all()) >= 44

    # Tokens as RoBERTa and WordPiece write them
    answer = masked_server.post("/fill", "w7 [MASK] w8 [MASK]").json()
    answer["masks"][0][0]["token_str"], answer["masks"][1][0]["token_str"] = " word", "##ing"
    phone.route("**/fill", lambda route: route.fulfill(json=answer))
    button(phone, "Run").tap()
    assert shown(phone) == "w7 word w8ing"
