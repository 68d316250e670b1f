import re
import tomllib
from pathlib import Path

import pytest

from evowire.families.feedforward import DEFAULT_ACTIVATIONS
from evowire.settings import LayerBounds, Settings, parse_settings
from tests.helpers import run_cli

REPOSITORY_ROOT = Path(__file__).parents[1]
PAGE_TEXTS = {
    path: path.read_text("utf-8")
    for path in [REPOSITORY_ROOT / "README.md", *(REPOSITORY_ROOT / "docs").glob("*.md")]
}


def extract_code_blocks(page_name, language):
    return re.findall(
        rf"```{language}\n(.*?)```", PAGE_TEXTS[REPOSITORY_ROOT / "docs" / page_name], re.DOTALL
    )


@pytest.mark.keras
def test_python_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    exec("\n".join(extract_code_blocks("python.md", "python")), namespace)
    assert namespace["sparse"].is_finished and (tmp_path / "model.c").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    "page_name",
    [
        *("usage", "data", "laws", "losses", "constraints", "retraining", "anomalies"),
        *("signals", "forecasts", "classes", "scores", "chip", "shipping", "search"),
        pytest.param("families", marks=pytest.mark.keras),
    ],
)
def test_first_commands_of_page_run(page_name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(REPOSITORY_ROOT / "examples")
    population = 2 if page_name == "families" else 8
    budget_options = ["--generations", 1, "--population", population, "--jobs", 1, "--no-teacher"]
    for line in extract_code_blocks(f"{page_name}.md", "sh")[0].splitlines():
        _, *arguments = line.split()
        result = run_cli(*arguments, *(budget_options if arguments[0] == "run" else ()))
        assert result.exit_code == 0, f"{line}: {result.stderr}"


@pytest.mark.parametrize("page_path", ["README.md", "docs/usage.md"])
def test_lever_output_is_recorded_output(page_path):
    (output,) = re.findall(r"```text\n(.*?)```", PAGE_TEXTS[REPOSITORY_ROOT / page_path], re.DOTALL)
    recorded_lines = (REPOSITORY_ROOT / "results/showcase.md").read_text("utf-8").splitlines()
    assert set(output.splitlines()) <= {*recorded_lines, "..."}


def test_pages_use_distinct_run_directories():
    text = "".join(PAGE_TEXTS.values())
    names = re.findall(r"^evowire run .* --out (\S+)", text, re.MULTILINE)
    assert len(names) > 10 and sorted(names) == sorted(set(names))


def test_toml_example_matches_defaults():
    settings = parse_settings(tomllib.loads(extract_code_blocks("usage.md", "toml")[0]))
    assert (settings.layers, settings.activations) == (LayerBounds(), DEFAULT_ACTIVATIONS["layers"])


def test_every_setting_is_documented():
    text = "".join(PAGE_TEXTS.values()).replace("-", "_")
    assert [name for name in Settings.model_fields if not re.search(rf"`(__)?{name}\b", text)] == []


def test_relative_link_targets_exist():
    for path, text in PAGE_TEXTS.items():
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            target_path = path.parent / target if target else path
            assert target_path.exists(), f"{path.name}: {target}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target_path.read_text("utf-8"), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", heading.lower()) for heading in headings]
                assert anchor.replace("-", " ") in [name.replace("-", " ") for name in anchors]
