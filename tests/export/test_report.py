"""The HTML report, tested in a headless browser."""

import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import expect, sync_playwright

import evowire
from evowire.driver.law_finder import LAW_GENERATION
from tests.helpers import (
    SPECIAL_CHARACTER_NAME,
    make_mixed_table,
    make_numeric_table,
    run_small_search,
)

pytestmark = pytest.mark.browser


@pytest.fixture(scope="module")
def browser():
    executable_path = (
        shutil.which("chromium")
        or shutil.which("chromium-browser")
        or shutil.which("google-chrome")
    )
    if not executable_path and not os.environ.get("CI"):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable_path, args=["--disable-quic"])


@pytest.fixture(scope="module")
def report_paths():
    return {}


@pytest.fixture
def open_report(browser, report_paths, tmp_path_factory):
    """Yield a function that opens a run's report and returns the browser page.

    At teardown, assert that there was no page error, console message or external request.
    """
    problems = []

    def open_page(run, width=1200):
        if run not in report_paths:
            report_paths[run] = run.report(tmp_path_factory.mktemp("page") / "report.html")
        path = report_paths[run]
        page = browser.new_page(viewport={"width": width, "height": 800}, offline=True)
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda message: problems.append(message.text))

        def record_external_request(request):
            if not request.url.startswith(path.as_uri()):
                problems.append(request.url)

        page.on("request", record_external_request)
        page.goto(path.as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        return page

    yield open_page
    assert not problems


@pytest.mark.parametrize("width", [360, 1200])
def test_clicking_point_selects_network(regression_run, open_report, width):
    page = open_report(regression_run, width)
    model = regression_run.size_error_front[1]
    expect(page.locator("#name")).to_contain_text("recommended")
    page.locator(f'.test_error[data-id="{model.id}"]').click(force=True)
    expect(page.locator("#name")).to_have_text(f"Network {model.id}: {model.synapses} synapses")
    expect(page.locator("#wiring .hidden")).to_have_count(model.network.hidden_count)
    for column in model.columns:
        expect(page.locator("#inputs")).to_contain_text(column)
    expect(page.locator("#error-summary")).to_contain_text(f"{model.holdout_error:.4g}")
    expect(page.locator("#error-summary")).to_be_in_viewport()
    expect(page.locator(".baseline")).to_have_count(2)
    expect(page.locator("#star")).to_be_visible()


def test_result_header_stays_in_narrow_viewport(regression_run, open_report):
    page = open_report(regression_run, 360)
    for selector in ("h1", "#columns"):
        page.locator(selector).scroll_into_view_if_needed()
        expect(page.locator("#result")).to_be_in_viewport(ratio=0.99)


def test_front_chart_has_tooltip_size_limit_and_dominated_filter(regression_run, open_report):
    page = open_report(regression_run)
    model = regression_run.size_error_front[1]
    points = page.locator(".test_error")
    expect(points).to_have_count(len(regression_run.size_error_front))
    page.locator(f'.test_error[data-id="{model.id}"]').hover(force=True)
    expect(page.locator("#tooltip")).to_contain_text(
        f"{model.synapses} synapses (network {model.id})"
    )
    page.check("#dominated")
    expect(points).to_have_count(len(regression_run.models))
    page.fill("#limit", str(model.synapses))
    page.press("#limit", "Enter")
    expect(points).to_have_count(
        sum(other_model.synapses <= model.synapses for other_model in regression_run.models)
    )
    expect(page.locator("#name")).to_contain_text(f"Network {model.id}:")


def test_url_fragment_restores_selection_after_navigation(regression_run, open_report):
    page = open_report(regression_run)
    first_model, second_model = regression_run.size_error_front[:2]

    def assert_selection(model, export_format):
        expect(page.locator("#picker")).to_have_value(str(model.id))
        expect(page.locator("#format")).to_have_value(export_format)
        expect(page.locator("#command")).to_contain_text(
            f"--id {model.id} --format {export_format} "
        )

    page.select_option("#picker", str(first_model.id))
    page.select_option("#format", "onnx")
    page.select_option("#picker", str(second_model.id))
    assert_selection(second_model, "onnx")
    page.reload()
    assert_selection(second_model, "onnx")
    page.go_back()
    assert_selection(first_model, "onnx")
    page.goto("about:blank")
    page.go_back()
    assert_selection(first_model, "onnx")


def test_command_copied_by_keyboard_runs_in_report_directory(
    regression_run, open_report, report_paths
):
    page = open_report(regression_run)
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.focus("#picker")
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.locator("#copy")).to_have_text("Copied")
    subprocess.run(
        shlex.split(page.evaluate("navigator.clipboard.readText()")),
        cwd=report_paths[regression_run].parent,
        check=True,
    )
    assert report_paths[regression_run].with_name(f"network_{regression_run.pick().id}.c").exists()
    page.select_option("#format", "keras")
    expect(page.locator("#command")).to_contain_text(
        f"--out network_{regression_run.pick().id}.keras"
    )


def test_report_includes_captions_legends_and_convergence(regression_run, open_report):
    page = open_report(regression_run)
    expect(page.locator("#convergence")).to_have_text(regression_run.outlook)
    expect(page.locator("#resume-command")).to_contain_text("--generations 24")
    expect(page.locator("#metrics")).to_contain_text(re.compile("R² of price.*variance.*"))
    expect(page.locator("#columns caption")).to_contain_text(
        f"{len(regression_run.dataset.train_indices)} training rows"
    )
    expect(page.locator("#legend")).to_contain_text("★ recommended")
    expect(page.locator("#wiring-legend")).to_contain_text("bias")


# The WCAG contrast ratio of each element that contains text.
CONTRAST_RATIOS_SCRIPT = """() => [...document.querySelectorAll("body *")].flatMap((element) => {
  if (![...element.childNodes].some((node) => node.nodeType === 3 && node.data.trim())) return [];
  const computeLuminance = (color) => color.match(/[\\d.]+/g).slice(0, 3)
    .map((channel) => channel / 255)
    .map((value) => (value < 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4))
    .reduce((sum, value, index) => sum + value * [0.2126, 0.7152, 0.0722][index], 0.05);
  let ancestor = element;
  while (getComputedStyle(ancestor).backgroundColor.endsWith(" 0)")) ancestor = ancestor.parentNode;
  const style = getComputedStyle(element);
  const textColor = element.tagName === "text" ? style.fill : style.color;
  const luminances = [textColor, getComputedStyle(ancestor).backgroundColor].map(computeLuminance);
  return [Math.max(...luminances) / Math.min(...luminances)];
})"""
# The number of edges that cross a hidden neuron other than their endpoints.
CROSSING_COUNT_SCRIPT = """() => {
  const boxes = [...document.querySelectorAll("#wiring .hidden rect")]
    .map((rect) => rect.getBBox());
  const containsPoint = (box, { x, y }) =>
    x > box.x && x < box.x + box.width && y > box.y && y < box.y + box.height;
  const isCenter = (box, { x, y }) =>
    Math.hypot(box.x + box.width / 2 - x, box.y + box.height / 2 - y) < 1;
  return [...document.querySelectorAll("#wiring path")].filter((path) => {
    const getPoint = (index) => path.getPointAtLength((index / 40) * path.getTotalLength());
    const points = Array.from({ length: 41 }, (_, index) => getPoint(index));
    const obstacles = boxes
      .filter((box) => !isCenter(box, points[0]) && !isCenter(box, points[40]));
    return obstacles.some((box) => points.some((point) => containsPoint(box, point)));
  }).length;
}"""


def test_text_meets_wcag_contrast_ratio(multiclass_run, open_report):
    contrast_ratios = open_report(multiclass_run).evaluate(CONTRAST_RATIOS_SCRIPT)
    assert len(contrast_ratios) > 100 and min(contrast_ratios) >= 4.5


def test_wiring_edges_avoid_neurons_and_fit_print_width(regression_run, open_report):
    page = open_report(regression_run, 360)
    for model in regression_run.models[-4:]:
        page.evaluate(f"location.hash = 'id={model.id}'")
        expect(page.locator("#name")).to_contain_text(f"Network {model.id}:")
        assert page.evaluate(CROSSING_COUNT_SCRIPT) == 0
    assert page.locator("#wiring").bounding_box()["width"] > 360
    page.emulate_media(media="print")
    box = page.locator("#wiring").bounding_box()
    assert box["x"] + box["width"] <= 360


def test_column_names_are_escaped_in_report_and_plots(open_report, tmp_path):
    run = run_small_search(
        make_mixed_table().rename(columns={"price": f"y {SPECIAL_CHARACTER_NAME}"}), holdout=0
    )
    page = open_report(run, 1200)
    expect(page.locator("#columns")).to_contain_text(SPECIAL_CHARACTER_NAME)
    expect(page.locator("h1")).to_contain_text(SPECIAL_CHARACTER_NAME)
    expect(page.locator("b")).to_have_count(0)
    assert len(run.plot(tmp_path)) == 7  # The name would be invalid as mathtext.


def test_classifier_report_shows_accuracy_and_confusion_matrix(multiclass_run, open_report):
    page = open_report(multiclass_run, 360)
    model = multiclass_run.pick()
    majority_metrics = multiclass_run.results.baseline_metrics["majority class"]
    accuracies = page.locator(
        "#metrics tr", has_text="the fraction of correct predictions"
    ).locator("td")
    expect(accuracies.nth(1)).to_have_text(f"{model.measures['holdout_accuracy']:.1%}")
    expect(accuracies.nth(4)).to_have_text(f"{majority_metrics['holdout_accuracy']:.1%}")
    cells = page.locator("#confusion td:not(:first-child)").all_inner_texts()
    assert list(map(int, cells)) == model.confusion().ravel().tolist()
    assert multiclass_run.draw("predictions").images[0].get_array().sum() == len(
        multiclass_run.dataset.holdout_indices
    )


def test_pareto_plot_shows_holdout_errors_of_front(regression_run):
    (line,) = (
        line for line in regression_run.draw("pareto").lines if line.get_label() == "holdout_error"
    )
    assert list(line.get_ydata()) == [
        model.holdout_error for model in regression_run.size_error_front
    ]


@pytest.mark.keras
def test_family_report_lists_layers_and_supported_formats(open_report, tmp_path):
    saved_directory = Path(__file__).parents[1] / "commands/format-2/graph"
    # The run is copied because a report caches its fits in the run directory.
    run = evowire.load(shutil.copytree(saved_directory, tmp_path / "run"))
    page = open_report(run, 375)
    expect(page.locator("#format option")).to_have_text(["keras"])
    expect(page.locator("#layers tr")).to_have_count(
        1 + len(run.pick().network.main_sequence.layers)
    )
    expect(page.locator("#layers")).to_contain_text("of neighbours")


def test_report_shows_law_as_text_with_greek_letters(open_report):
    x = np.random.default_rng(0).uniform(1, 3, (200, 2))
    table = pd.DataFrame({"theta": x[:, 0], "<b>r": x[:, 1], "y": x[:, 0] / x[:, 1] ** 2})
    page = open_report(run_small_search(table, generations=LAW_GENERATION + 1))
    assert page.inner_text("#formula") == "y = θ/`<b>r`**2"
    page.select_option("#picker", index=0)
    page.wait_for_selector("#formula", state="hidden")


def test_limit_selects_same_network_as_pick(regression_run, open_report):
    page = open_report(regression_run)
    for size_name in ("synapses", "flash", "instructions", "ram"):
        page.select_option("#size", size_name)
        sizes = regression_run.front[size_name].astype(int)
        limits = np.unique([*sizes, *(sizes[sizes > sizes.min()] - 1)])
        for limit in np.random.default_rng(0).permutation(limits)[:12]:
            page.fill("#limit", str(limit))
            expected_model = regression_run.pick(**{f"max_{size_name}": limit})
            assert page.inner_text("#name").startswith(f"Network {expected_model.id}:")
        expect(page.locator("#pick-hint")).to_contain_text(f"--max-{size_name} {limit} ")


def test_copy_without_enter_copies_shown_network(regression_run, open_report):
    page = open_report(regression_run, 390)
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    model = regression_run.models[0]
    page.locator("#limit").press_sequentially(str(model.synapses))
    page.click("#copy")
    expect(page.locator("#copy")).to_have_text("Copied")
    expected_id = regression_run.pick(max_synapses=model.synapses).id
    assert page.inner_text("#name").startswith(f"Network {expected_id}:")
    assert f"--id {expected_id} " in page.evaluate("navigator.clipboard.readText()")


def test_infeasible_limit_selects_no_network(regression_run, open_report):
    page = open_report(regression_run)
    page.select_option("#size", "flash")
    page.fill("#limit", "3")
    min_flash = regression_run.front["flash"].min()
    expect(page.locator("#notice")).to_have_text(
        f"No network has at most 3 bytes of flash. The smallest has {min_flash:,.0f}."
    )
    for selector in ("#name", "#copy", "#command", "#metrics"):
        expect(page.locator(selector)).to_be_hidden()
    page.fill("#limit", "")
    expect(page.locator("#name")).to_contain_text("recommended")
    expect(page.locator("#notice")).to_be_hidden()


def test_front_is_plotted_by_cost_objective(open_report):
    run = run_small_search(make_numeric_table(), objectives="test_error,flash")
    page = open_report(run)
    expect(page.locator("#front")).to_contain_text("bytes of flash")
    points = page.locator("#front .test_error").all()
    flash_bytes = [run.pick(int(p.get_attribute("data-id"))).front_row["flash"] for p in points]
    positions = [float(point.get_attribute("cx")) for point in points]
    assert np.corrcoef(np.log(flash_bytes), positions)[0, 1] == pytest.approx(1)


def test_resume_rebuilds_report_and_plots(open_report, report_paths, tmp_path):
    run = run_small_search(make_mixed_table(), generations=1, out=tmp_path / "run")
    report_path = run.report()
    (plot_path,) = run.plot(names=["generations"])
    old_plot = plot_path.read_bytes()
    resumed_run = evowire.resume(run.path, generations=8)
    assert plot_path.read_bytes() != old_plot
    report_paths[resumed_run] = report_path
    page = open_report(resumed_run)
    expect(page.locator("#summary")).to_contain_text("in 8 generations")
    missing_id = resumed_run.front["id"].max() + 1
    page.goto(f"{report_path.as_uri()}#id={missing_id}")
    expect(page.locator("#notice")).to_contain_text(f"Network {missing_id} is not in this report")
    expect(page.locator("#command")).to_contain_text(f"--id {resumed_run.pick().id} ")


def test_report_shows_falling_effect_constraints_and_folds(open_report):
    table = make_numeric_table()
    table["y"] = 0.1 * table["y"] - 3 * table["c"]
    run = run_small_search(table, decreasing="c", holdout=0, folds=2)
    page = open_report(run)
    effect_text = page.locator("#inputs tr", has_text="y: decreasing").first.inner_text()
    first_value, last_value = map(float, re.search(r"from (\S+) to (\S+)", effect_text).groups())
    expected_curve = run.pick().effects()["c"]["y"]
    assert [first_value, last_value] == pytest.approx(expected_curve.iloc[[0, -1]], abs=0.01)
    assert first_value > last_value
    expect(page.locator("#constraints")).to_contain_text("never rises as c rises")
    expect(page.locator("#folds")).to_contain_text(f"{run.folds['mean'].iloc[-1]:.4g}")
    expect(page.locator("#error-summary")).to_contain_text("No rows were held out")
    assert "report this one" not in page.inner_text("body")


def test_forecast_report_has_time_charts_and_every_step(open_report):
    hours = np.arange(700)
    level = 100 + np.sin(hours / 4) + np.random.default_rng(0).normal(0, 0.1, len(hours))
    times = pd.Timestamp("2024-01-01") + pd.to_timedelta(hours, "h")
    table = pd.DataFrame({"time": times, "level": level})
    run = run_small_search(table, window=6, horizon=24, max_synapses=80)
    page = open_report(run, 390)
    last_name = run.schema.targets[-1].name
    expect(page.locator("#metrics")).to_contain_text(f"RMSE of {last_name}")
    expect(page.locator("#forecasts figure")).to_have_count(2)
    expect(page.locator("#forecasts figure").last).to_contain_text("2024-01-30")
    for curve in page.locator("#inputs td:last-child", has_text=":").all_inner_texts():
        assert curve.startswith("change of level")
    charts = page.evaluate("run.forecasts")
    step_count = len(charts[1]["actual"])
    assert charts[1]["actual"] == pytest.approx(level[-step_count:], abs=0.01)
    assert charts[1]["naive"] == pytest.approx(level[-step_count - 24 : -24], abs=0.01)
    expected_forecasts = run.predict(table)[-step_count - 23 : -23, -1]
    forecasts = page.evaluate("recommendedNetwork.forecasts[1]")
    assert forecasts == pytest.approx(expected_forecasts, abs=0.01)


def test_anomaly_report_shows_scores_and_threshold(open_report):
    rng = np.random.default_rng(0)
    is_anomaly = np.arange(400) % 20 == 0
    x = rng.normal(size=(400, 3)) + 5 * is_anomaly[:, None]
    table = pd.DataFrame(x).add_prefix("x").assign(label=is_anomaly)
    run = run_small_search(table, task="anomaly", target="label")
    page = open_report(run)
    expect(page.locator("#scores path")).to_have_count(2)
    expect(page.locator("#score-legend")).to_contain_text(f"above {run.pick().threshold:.4g}")
    expect(page.locator("#error-summary")).to_contain_text("detection rate")
    expect(page.locator("#metrics")).to_contain_text("isolation forest")


def test_confusions_are_highlighted(multiclass_run, open_report):
    page = open_report(multiclass_run)
    model = multiclass_run.models[0]
    page.goto(f"{page.url}#id={model.id}")
    expect(page.locator("#name")).to_contain_text(f"Network {model.id}:")
    errors = model.confusion()[~np.eye(3, dtype=bool)]
    assert list(map(int, page.locator(".confused").all_inner_texts())) == list(errors[errors > 0])


def test_many_classes_list_frequent_confusions(open_report):
    table = make_numeric_table(800)
    table["y"] = [f"class {index}" for index in table["a"].rank(method="first").astype(int) % 32]
    run = run_small_search(table, generations=1, population=2, max_synapses=80)
    page = open_report(run)
    errors = run.pick().confusion() * ~np.eye(32, dtype=bool)
    counts = page.locator("#confusion td:last-child").all_inner_texts()
    assert list(map(int, counts)) == sorted(errors.ravel(), reverse=True)[:10]


# The text of each table cell that leaves the viewport, or has a word that spans two lines.
OVERFLOW_SCRIPT = """() => [...document.querySelectorAll("td, th")].filter((cell) => {
  const text = cell.firstChild;
  const hasBrokenWord = [...(text?.data ?? "").matchAll(/\\w+/g)].some(({ index, 0: word }) => {
    const range = new Range();
    range.setStart(text, index);
    range.setEnd(text, index + word.length);
    return range.getClientRects().length > 1;
  });
  return hasBrokenWord || cell.getBoundingClientRect().right > innerWidth;
}).map((cell) => cell.textContent)"""


def test_tables_fit_phone_without_breaking_names(open_report):
    table = make_numeric_table().rename(columns={"a": "blast_furnace_slag_kg_per_m3"})
    table["y"] = np.where(table["y"] > 0, "acceptable", "rejected")
    page = open_report(run_small_search(table), 390)
    page.click("text=Settings")
    assert page.evaluate(OVERFLOW_SCRIPT) == []
