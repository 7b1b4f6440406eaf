import re
import runpy
from pathlib import Path

import pytest
from click.testing import CliRunner

from slurm_power.cli.main import cli
from slurm_power.config.load import parse_config
from tests.surface import listed, surface

TOP = Path(__file__).parents[1]
PAGES = [TOP / "README.md", TOP / "CHANGELOG.md", *sorted((TOP / "docs").rglob("*.md"))]


def blocks(page, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", page.read_text())


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", re.sub(r"(?s)```.*?```", "", page.read_text()))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_generated_pages_match_the_code():
    pages = runpy.run_path(TOP / "docs/generate.py")["pages"]()
    assert [path.name for path, text in pages.items() if path.read_text() != text] == [], "run `make docs`"


def test_every_config_example_is_valid():
    assert len([parse_config(example) for page in PAGES for example in blocks(page, "toml")]) >= 20


def test_every_link_leads_to_a_file_and_a_heading():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\(([^):]+)\)", page.read_text())]
    broken = []
    for page, link in links:
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append((page.name, link))
    assert (len(links) > 100, broken) == (True, [])


def test_every_page_that_the_code_names_exists():
    sources = [TOP / "Makefile", *(TOP / "slurm_power").rglob("*.py"), *(TOP / "etc").glob("*.toml")]
    named = {name for source in sources for name in re.findall(r"docs/[\w/-]+\.md", source.read_text())}
    assert (len(named) > 5, [name for name in named if not (TOP / name).exists()]) == (True, [])


@pytest.mark.parametrize("source", ["the config", "the schedule"])
def test_the_dual_fed_site_has_the_safe_cap_that_its_page_shows(tmp_path, source):
    page, config = TOP / "docs/dual-fed-site.md", tmp_path / "slurm-power.toml"
    config.write_text(blocks(page, "toml")[0])
    if source == "the schedule":
        (tmp_path / "schedule.csv").write_text(blocks(page, "csv")[0])
        config.write_text(CliRunner().invoke(cli, ["config", "import", str(tmp_path / "schedule.csv")]).stdout)
    checked = CliRunner().invoke(cli, ["config", "check", str(config)])
    assert checked.exit_code == 0
    assert re.search(r"safe cap of .*\n", page.read_text())[0] in checked.stdout


def test_nothing_public_is_gone_and_all_of_it_is_listed():
    now, promised = surface(), listed()
    assert promised - now == set(), "these are promised to users; see docs/reference/stability.md"
    assert now - promised == set(), "run `make docs`"
