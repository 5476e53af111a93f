"""Makes the README's pictures from the demo: python -m scripts.screenshots"""

import shutil
from pathlib import Path

from playwright.sync_api import sync_playwright

from tests.support.dashboard import LAPTOP, demo, drawn

IMAGES = Path(__file__).parents[1] / "docs" / "images"
SIZE = {"width": LAPTOP["width"], "height": 1400}


def main() -> None:
    with demo() as (api, url), sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        killed = api.get("runs", rule="loop", status="killed", order="-steps")["runs"]
        pictures = {
            "tail": ("", "light", "The worst runs"),
            "spend": ("spend", "light", "Where it went"),
            "run": (f"run?id={killed[0]['id']}", "dark", "Transcript"),
        }
        for name, (path, scheme, last_card) in pictures.items():
            page = browser.new_page(viewport=SIZE, color_scheme=scheme, device_scale_factor=1.5)
            page.goto(f"{url}/{path}")
            drawn(page).wait_for_timeout(1000)  # fonts and fades
            card = page.get_by_test_id("stCard").filter(has_text=last_card).bounding_box()
            clip = {"x": 0, "y": 0, "width": SIZE["width"], "height": card["y"] + card["height"] + 14}
            page.screenshot(path=IMAGES / f"{name}.png", clip=clip)


if __name__ == "__main__":
    main()
