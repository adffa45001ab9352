"""Reading pages as a person would."""

from playwright.sync_api import expect

CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
# Or MLflow's Assistant takes a third of the window.
QUIET_ASSISTANT = "try { localStorage['mlflow.assistant.fab.autoOpenedOnFirstLoad_v1'] = 'true' } catch {}"


def drawn(view, name):
    """The card of a chart, once the chart is there."""
    card = view.locator(f"[data-chart={name}]:visible")
    expect(card).to_have_attribute("aria-busy", "false")
    assert card.locator(".state").inner_text() == ""
    expect(card.locator(".main-svg").first).to_be_visible()
    return card


def traces(card):
    return card.locator(".plot").evaluate("plot => plot.data")
