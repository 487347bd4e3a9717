"""The code in the README, the manual and the examples runs."""

import re
import runpy
import shlex

import matplotlib.pyplot as plt
import pytest

import linbayes as lb
from tests.support import ROOT, run

PAGES = [*sorted(ROOT.glob("README*.md")), *sorted(ROOT.glob("docs/*.md"))]
SHOWS_OUTPUT = ("tutorial.md", "README.md")
CODE = re.compile(r"^```(python|sh|text)\n(.*?)^```", re.M | re.S)


@pytest.mark.parametrize(
    "page",
    [p for p in PAGES if re.search(r"```python|\nlinbayes ", p.read_text("utf-8"))],
    ids=lambda p: p.name,
)
def test_the_code_on_a_page_runs(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    run("demo", "--save", ".")
    namespace, commands = {}, []
    for language, code in CODE.findall(page.read_text("utf-8")):
        if language == "python":
            exec(code, namespace)
        elif language == "text" and page.name in SHOWS_OUTPUT:
            assert code in capsys.readouterr().out
        else:
            lines = (shlex.split(line, comments=True) for line in code.splitlines())
            commands += [run(*words[1:]) for words in lines if words[:1] == ["linbayes"]]
    assert namespace or commands


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_an_example_prints_and_draws(example, capsys, monkeypatch):
    monkeypatch.setattr(plt, "show", lambda: None)
    runpy.run_path(str(example))
    assert capsys.readouterr().out
    assert all(ax.has_data() for ax in plt.gcf().axes)
    plt.close("all")


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\(([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / target).exists(), f"{page.name}: {target}"


def test_the_api_page_names_everything_public():
    text = (ROOT / "docs" / "api.md").read_text("utf-8")
    members = [name for name in vars(lb.Model) if not name.startswith("_")]
    assert not [
        name for name in [*lb.__all__, *lb.plot.__all__, *members] if f"`{name}" not in text
    ]
    assert all(getattr(lb, name).__doc__ for name in lb.__all__)


def test_every_page_is_in_the_readme_and_the_site():
    readme, index = (
        path.read_text("utf-8") for path in (ROOT / "README.md", ROOT / "docs/index.rst")
    )
    for page in ROOT.glob("docs/*.md"):
        assert f"(docs/{page.name})" in readme and f"   {page.stem}\n" in index
