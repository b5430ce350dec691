"""The frame and the style sheet that all pages share."""

import base64
import io

import pytest

from dist_la.pages.page import Group, Page, Table, Thumbnail
from tests.support import picture

MARKUP = '"><script>alert(1)</script>'


@pytest.fixture
def sheet(tmp_path):
    picture(0).save(content := io.BytesIO(), "png")
    address = f"data:image/png;base64,{base64.b64encode(content.getvalue()).decode()}"
    group = Group(MARKUP, [Thumbnail(address, [MARKUP, "caf\udce9.jpg"], MARKUP), *[Thumbnail(None, ["x" * 300])] * 5])
    page = Page(MARKUP)
    page.add_section(MARKUP, [group, Table([MARKUP] * 6, [["12.3 (11.0 to 13.5)"] * 6])])
    page.write(tmp_path / "sheet.html", "duplicates")
    return tmp_path / "sheet.html"


def test_names_stay_text(sheet):
    html = sheet.read_text()
    assert "<script" not in html and html.count("&lt;script&gt;") == 12 and "caf\ufffd.jpg" in html


@pytest.mark.slow
def test_a_sheet_in_a_narrow_dark_window(sheet, browser):
    def emulate(scheme):
        browser.execute_cdp_cmd(
            "Emulation.setEmulatedMedia", {"features": [{"name": "prefers-color-scheme", "value": scheme}]}
        )
        return browser.execute_script("return getComputedStyle(document.body).backgroundColor")

    browser.get(sheet.as_uri())
    assert (emulate("dark"), emulate("light")) == ("rgb(20, 23, 27)", "rgb(245, 246, 248)")
    size = {"width": 380, "height": 700, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
    assert browser.execute_script("return document.documentElement.scrollWidth") <= 380
    image, widths = browser.find_element("css selector", "img"), []
    for _ in range(2):
        image.click()
        widths.append(image.size["width"])
    assert widths[0] > 350 and widths[1] < 150 and not browser.get_log("browser")
