import pytest
from playwright.sync_api import expect, sync_playwright

from tests import rig, services, tasks

expect.set_options(timeout=60_000)


@pytest.fixture
def browser():
    chromium = services.program("chromium")
    with sync_playwright() as playwright:
        only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(executable_path=chromium, args=[only_loopback])


def test_an_operator_signs_in_approves_rejects_and_rolls_back(workspace, browser):
    rig.token(workspace, "on-call", "operator")
    rig.token(workspace, "guest", "viewer")
    page, asked, errors, markup = browser.new_page(), [], [], "<img src=x onerror=alert(1)>"
    page.on("request", lambda request: asked.append(request.url))
    page.on("pageerror", errors.append)
    page.on("console", lambda message: "Content Security" in message.text and errors.append(message.text))

    def sign_in(name):
        page.evaluate("sessionStorage.clear()")
        page.get_by_label("Token").fill(f"secret-of-{name}")
        page.get_by_role("button", name="Sign in").click()

    def act(label, reason=""):
        page.get_by_role("button", name=label).click()
        page.get_by_label("Reason").fill(reason)
        page.get_by_role("button", name="Confirm").click()

    with rig.controlling(workspace.folder) as (_, url):
        page.goto(url)
        sign_in("guest")
        expect(page.get_by_text("nothing needs you")).to_be_visible()
        rig.offer(workspace, tasks.linear(0.9))
        expect(page.get_by_text("Version 2 is waiting for your approval")).to_be_visible()
        expect(page.get_by_role("img", name="lower bound")).to_be_visible()
        expect(page.locator("main button")).to_have_count(0)

        sign_in("on-call")
        act("Approve", markup)
        expect(page.get_by_text(f"Version 2 promoted: {markup}")).to_be_visible()
        rig.offer(workspace, tasks.linear(1))
        expect(page.get_by_text("Version 3 is waiting")).to_be_visible()
        act("Reject")
        act("Roll back to 1")
        expect(page.get_by_text("Rolled back from version 2 to 1")).to_be_visible()
    expect(page.get_by_text("does not answer")).to_be_visible()
    assert [version.state for version in workspace.ledger.state().versions.values()] == [
        "deployed",
        "revoked",
        "rejected",
    ]
    assert (errors, [address for address in asked if not address.startswith(url)]) == ([], [])


def test_a_page_on_another_port_cannot_pause(workspace, browser):
    with rig.controlling(workspace.folder) as (_, url), services.receiver() as other:
        page = browser.new_page()
        page.goto(other.url)
        with page.expect_response(f"{url}/v1/pause"):
            page.evaluate("url => fetch(url, {method: 'POST', mode: 'no-cors'}).catch(() => {})", f"{url}/v1/pause")
        assert not workspace.ledger.state().head.paused
        page.goto(url)
        assert page.evaluate("fetch('v1/pause', {method: 'POST'}).then(reply => reply.status)") == 200
