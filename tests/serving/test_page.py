from playwright.sync_api import expect

from tests.serving import samples
from tests.serving.servers import serving

expect.set_options(timeout=60_000)


def submit(page, text):
    page.get_by_role("textbox", name="A text").fill(text)
    page.get_by_role("button", name="Run").click()


def test_a_continuation_stays_text_and_can_be_stopped(page, tmp_path, endless):
    markup = "<img src=x onerror=\"document.title='ran'\"> 你好 &amp;"
    with serving(samples.save(tmp_path, samples.make_reciter("<i>" + markup))) as client:
        page.goto(client.url)
        submit(page, "<i>")
        expect(page.locator("#result")).to_have_text("<i>" + markup)
        assert page.locator("#result img, #result i").count() == 0
        assert page.title() == "mlm-pretrain"

    with serving(endless, tokens_to_generate=10**7) as client:
        page.goto(client.url)
        submit(page, "a")
        client.wait_for_requests(1)
        page.get_by_role("button", name="Stop").click()
        client.wait_for_requests(0)


def test_predictions_errors_and_the_token(page, masked, masked_server):
    with serving(masked, token="sesame") as client:
        page.goto(client.url)
        expect(page.locator("#model")).to_have_text(str(masked))
        submit(page, "w7 [MASK]")
        expect(page.get_by_role("alert")).to_contain_text("needs its token")

        page.get_by_label("Token").fill("sesame")
        submit(page, "w7 [MASK]")
        tokens = [one["token_str"] for one in masked_server.fill("w7 [MASK]").json()]
        expect(page.locator("td:nth-child(2)")).to_have_text(tokens)
        expect(page.get_by_role("alert")).to_have_text("")

        submit(page, "[MASK] w7 [MASK]")
        expect(page.locator("caption")).to_have_text(["Mask 1", "Mask 2"])
