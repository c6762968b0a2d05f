"""The page of `tenure plan --html` under keys, a mouse and fingers, in headless Chromium."""

import pytest
from plan_pages import (
    CURVES,
    FOOT,
    JOBS,
    LEFT,
    PHONE,
    drawn,
    focused_row,
    live_at,
    opened,
    painted,
    pixels,
    planned,
    press,
    row,
    rows,
    view,
)

pytestmark = pytest.mark.parametrize("name", JOBS)


def is_on_screen(page, selector):
    box, screen = page.locator(selector).first.bounding_box(), page.viewport_size
    return box["y"] >= -1 and box["y"] + box["height"] <= screen["height"] + 1


def overflows(page, selector):
    return page.eval_on_selector_all(selector, "all => all.some(it => it.scrollWidth > it.clientWidth)")


def place_of_largest(page, plan):
    """The largest tensor at the peak, and the middle of its box on the screen when the map shows all."""
    tensor = max(live_at(plan, plan["peak_step"]), key=lambda it: it["bytes"] * (it["last"] - it["first"] + 1))
    ends = {
        it["buffer"]: it["offset"] + it["bytes"]
        for it in sorted(plan["tensors"], key=lambda it: it["offset"] + it["bytes"])
    }
    address = sum(ends[it] for it in range(tensor["buffer"])) + tensor["offset"] + tensor["bytes"] / 2
    box, top = page.locator("#map").bounding_box(), 94 if plan["transferred_bytes"] else 78
    across = (tensor["first"] + tensor["last"] + 0.5) / 2 / (view(page)[0][1] + 1)
    x = box["x"] + LEFT + across * (box["width"] - LEFT - 1)
    y = box["y"] + top + (1 - address / plan["arena_bytes"]) * (box["height"] - top - FOOT)
    return tensor, round(x), round(y)


def test_keys_alone_reach_the_table_a_tensor_and_its_kernel(viewer, name):
    path, plan = planned(JOBS[name])
    with opened(viewer, path) as page:
        press(page, "Tab", "Enter")
        assert focused_row(page) == plan["layers"][0]["name"] and is_on_screen(page, ":focus")
        press(page, "End")
        assert focused_row(page) == rows(page)[-1] and is_on_screen(page, ":focus")

        block = next(it for it in rows(page) if it.endswith("layer2.0"))
        press(page, "Home", *["ArrowDown"] * rows(page).index(block))
        folded = rows(page)
        press(page, "ArrowRight")
        assert focused_row(page) == block and len(rows(page)) > len(folded)
        press(page, "ArrowRight")
        assert focused_row(page).startswith(f"{block}.")
        press(page, "ArrowLeft", "ArrowLeft")
        assert focused_row(page) == block and rows(page) == folded

        press(page, "Enter")
        assert page.inner_text("#details h2") == block and is_on_screen(page, "#map") and len(painted(page, "mark"))
        press(page, "Tab", "Tab")
        # What is uploaded has no kernel.
        for _ in range(100):
            tensor = page.inner_text(":focus .name > span")
            assert press(page, "Enter").inner_text("h2:focus") == tensor
            if page.locator("#details pre").count():
                break
            press(page, "Escape", "Tab")
        assert "@compute" in page.inner_text("#details pre") and not overflows(page, "#details, #details pre")
        press(page, "Escape")
        assert page.inner_text("#details h2") == block and page.locator("#details .row:focus").count() == 1

        press(page, "/").keyboard.type("maxpool")
        press(page, "Enter", "Enter")
        assert "maxpool" in page.inner_text("#details h2")
        press(page, "/", "Escape")
        assert page.input_value("#search") == "" and rows(page) == folded

        press(page, *["Tab"] * 4, "0")
        whole = view(page)
        press(page, ".", ".")
        assert f"step {plan['peak_step'] + 1}" in page.inner_text("#details p")
        (first, last), _ = view(press(page, *["+"] * 6))
        assert first <= plan["peak_step"] + 1 <= last
        press(page, "Escape", "0", "+", "+")
        (first, _), (low, _) = view(page)
        press(page, "ArrowRight", "ArrowUp")
        assert view(page)[0][0] > first > 0 and view(page)[1][0] > low > 0
        press(page, "-", "-", "-")
        assert view(page) == whole


def test_zoom_keeps_its_place(viewer, name):
    path, plan = planned(JOBS[name])
    with opened(viewer, path) as page:
        page.click("#to-map")
        whole, unmarked = view(page), pixels(page)
        tensor, x, y = place_of_largest(page, plan)
        page.mouse.move(x, y)
        under_pointer = page.inner_text("#tip")
        assert under_pointer.startswith(f"{tensor['name']}\n")
        # Far past the closest zoom.
        for _ in range(12):
            page.mouse.wheel(0, -800)
        page.wait_for_function("/steps (\\d+) to (\\d+)/.exec(range.textContent).slice(1).reduce((a, b) => b - a) < 5")
        page.mouse.move(x, y + 1)
        assert page.inner_text("#tip") == under_pointer

        page.mouse.click(x, y)
        close = view(page)
        assert page.inner_text("#details h2") == tensor["name"]
        page.click("#theme")
        page.click("#search")
        page.keyboard.type("conv")
        page.set_viewport_size({"width": 1100, "height": 800})
        press(page, "Escape")
        assert view(page) == close
        page.set_viewport_size({"width": 1400, "height": 900})
        page.click("#zoom-all")
        assert view(page) == whole and (pixels(page) != unmarked).any()
        page.click("#theme")
        assert (pixels(page) == unmarked).all()

        # The buttons keep what is selected in view, wherever it is.
        row(page, "body.maxpool" if name == "budget" else "maxpool").click()
        page.click("#zoom-in")
        on_the_layer = view(page)
        page.click("#details .row")
        assert view(page) != on_the_layer == view(press(page, "Escape"))
        page.click("#details .row")
        page.click("#zoom-all")
        for _ in range(4):
            page.click("#zoom-in")
        (first, last), _ = view(page)
        assert last - first < whole[0][1] / 8 and (painted(page, "mark")[:, 0] > 74).any()


def test_fingers_on_a_phone(viewer, name):
    path, plan = planned(JOBS[name])
    with opened(viewer, path, PHONE) as page:
        screen = page.context.new_cdp_session(page)

        def stroke(*fingers):
            """Each finger goes from one place to another."""
            for number in range(9):
                places = [[a + (b - a) * number / 8 for a, b in zip(*finger, strict=True)] for finger in fingers]
                points = [{"id": id, "x": x, "y": y} for id, (x, y) in enumerate(places)]
                kind = "touchMove" if number else "touchStart"
                screen.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
            screen.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})

        assert is_on_screen(page, "#verdict") and not overflows(page, "html, #peak, #range, #answer")
        assert page.inner_text("#peak").endswith(page.evaluate("steps[plan.peak].name"))
        page.tap("#to-map")
        whole = view(page)
        tensor, x, y = place_of_largest(page, plan)
        page.touchscreen.tap(x, y)
        assert drawn(page).inner_text("#details h2") == tensor["name"]
        assert tensor["name"] in page.inner_text("#picked") and is_on_screen(page, "#picked")
        page.tap("#picked")
        assert is_on_screen(page, "#details h2") and not overflows(page, "html, #details, #details pre")
        page.tap("#back-to-map")

        y = page.locator("#map").bounding_box()["y"] + 170
        stroke([(210, y), (130, y)], [(250, y), (330, y)])
        (first, last), (low, _) = view(page)
        assert last - first < whole[0][1] / 3
        stroke([(260, y), (180, y + 40)])
        assert view(page)[0][0] > first and view(page)[1][0] > low
        assert page.inner_text("#details h2") == tensor["name"]

        block = next(it for it in rows(page) if it.endswith("layer2.0"))
        row(page, block).locator(".fold").tap()
        row(page, f"{block}.downsample").locator(".fold").tap()
        row(page, f"{block}.downsample.0").locator("td").first.tap()
        assert page.inner_text("#details h2") == f"{block}.downsample.0" and len(painted(page, "mark"))
        assert is_on_screen(page, "#map") and is_on_screen(page, "#layers [aria-selected=true]")
        lines = "all => all.map(it => it.getClientRects().length * it.offsetHeight / parseFloat(getComputedStyle(it).lineHeight))"
        assert max(page.eval_on_selector_all("#layers td div > span:last-child", lines)) < 1.5
        page.tap("#back")
        assert page.inner_text("#details h2") == "Live at the peak"

    with opened(viewer, planned(CURVES[name])[0], PHONE) as page:
        page.locator("#chart circle").last.tap()
        assert "no measure is needed" in page.inner_text("#point") and not overflows(page, "html")
