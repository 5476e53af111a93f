"""Makes the README's pictures from the demo: python -m scripts.screenshots"""

import shutil
from pathlib import Path

from playwright.sync_api import sync_playwright

from tests.support.dashboard import LAPTOP, demo, drawn

IMAGES = Path(__file__).parents[1] / "docs" / "images"
SIZE = {"width": LAPTOP["width"], "height": 1000}


def main() -> None:
    with demo() as (api, url), sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        killed = api.get("runs", rule="loop", status="killed", order="-steps")["runs"]
        pictures = {"tail": ("", "light"), "run": (f"run?id={killed[0]['id']}", "dark")}
        for name, (path, scheme) in pictures.items():
            page = browser.new_page(viewport=SIZE, color_scheme=scheme, device_scale_factor=1.5)
            page.goto(f"{url}/{path}")
            drawn(page).wait_for_timeout(1000)  # fonts and fades
            page.screenshot(path=IMAGES / f"{name}.png")


if __name__ == "__main__":
    main()
