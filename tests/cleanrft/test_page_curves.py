"""The curves on the page of `cleanrft report --html`."""

import math

from pages import browser, stored, texts, trained, view  # noqa: F401

# ruff: noqa: F811


def test_a_value_that_is_not_finite_is_marked_and_can_be_the_latest(view, stored):
    losses = [3, None, 2, 1, math.inf, None]
    page = view(
        stored("run", metrics=[{"step": step, "loss": loss, "grad_norm": None} for step, loss in enumerate(losses)])
    )
    assert texts(page, "figcaption") == ["lossnot finitelatest", "grad_normnot finitelatest"]
    loss = page.locator(".chart").first
    assert loss.locator(".not-finite").get_attribute("d").count("M") == 3
    assert loss.locator(".line").get_attribute("d").count("L") == 1  # from step 2 to 3, and over no gap


def test_a_curve_is_read_by_touch_and_by_keys(view, trained):
    page = view(trained)
    page.locator(".chart").tap(position={"x": 1, "y": 20})
    assert texts(page, "figcaption span") == ["0", "at step 0"] and page.input_value("#step") == "0"
    page.reload()
    page.keyboard.press("Tab")
    for key, step in [("Home", 0), ("ArrowRight", 1), ("End", 10), ("ArrowRight", 10), ("ArrowLeft", 9)]:
        page.keyboard.press(key)
        assert texts(page, "figcaption span") == [f"{step / 10:g}", f"at step {step}"]
    assert page.get_by_role("slider").get_attribute("aria-valuetext") == "at step 9: run 0.9"
    page.keyboard.press("Enter")
    assert page.input_value("#step") == "10"


def test_a_dozen_runs_differ_in_colour_and_without_it(view, stored):
    page = view(*[stored(f"run_{number}", metrics=[{"step": 0, "loss": number}]) for number in range(12)])
    styles_of = """(groups) => groups.map((group) => {
      const line = getComputedStyle(group.querySelector(".line"));
      return [line.stroke, line.strokeDasharray, group.querySelector(".markers").getAttribute("d").split("m")[1]];
    })"""
    for theme in ("light", "dark"):
        page.emulate_media(color_scheme=theme)
        curves, legend, values = (
            page.locator(f"{box} g").evaluate_all(styles_of) for box in (".chart", "h1", "figcaption")
        )
        assert curves == legend == values
        assert len({colour for colour, _, _ in curves}) == len({(dash, marker) for _, dash, marker in curves}) == 12
