"""The code in the README, the manual and the examples runs."""

import ast
import inspect
import re
import runpy
import shlex
import typing
from pathlib import Path

import matplotlib.pyplot as plt
import polars as pl
import pytest

import linbayes as lb
from tests.support import ROOT, run

PAGES = [*sorted(ROOT.glob("README*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
# What these print rests on no seeded draws, so it must match to the letter.
EXACT = ("tutorial.md", "shipping.md")
NUMBER = re.compile(r"-?\d+(?:\.\d+)?")
# A block of text that directly follows some Python is what that prints.
CODE = re.compile(r"^```(python|sh)\n(.*?)^```(?:\n\n```text\n(.*?)^```)?", re.M | re.S)


def same_but_for_draws(printed, shown):
    """Another BLAS may turn the seeded draws, which can move a last digit by one or two."""
    assert NUMBER.sub("#", printed).split() == NUMBER.sub("#", shown).split(), printed
    assert ("Faults found: 0" in printed) == ("Faults found: 0" in shown)
    for ours, theirs in zip(NUMBER.findall(printed), NUMBER.findall(shown), strict=True):
        unit = 10.0 ** -len(theirs.partition(".")[2])
        assert abs(float(ours) - float(theirs)) <= max(2.01 * unit, 0.01 * abs(float(theirs)))


def check_answer(answer, statement, comment):
    """Check a table or a model, and the columns that a comment beside it promises."""
    if isinstance(answer, lb.Model):
        assert answer.stats["n_rows"] or "prior alone" in answer.summary(), statement
        assert answer.stats.get("converged", True), statement
        return True
    if not isinstance(answer, pl.DataFrame):
        return False
    assert answer.height, statement
    for column in answer.select(pl.selectors.float()):
        assert column.drop_nulls().is_finite().all(), (statement, column.name)
    if {"lower", "upper"} <= set(answer.columns):
        assert (answer["lower"] <= answer["upper"]).all(ignore_nulls=True), statement
        assert answer["lower"].count(), statement
    promised = [part for part in comment.split(", ") if re.fullmatch(r"\w[\w.]*", part)]
    assert set(promised) <= set(answer.columns), statement
    return True


def run_and_check(code, namespace):
    """Run a block a statement at a time, and count the answers that were checked."""
    n_checked, lines = 0, code.splitlines()
    for node in ast.parse(code).body:
        statement = ast.unparse(node)
        if isinstance(node, ast.Expr):
            answer = eval(statement, namespace)
        else:
            exec(statement, namespace)
            targets = getattr(node, "targets", [])
            answer = namespace.get(getattr(targets[0], "id", None)) if targets else None
        comment = lines[node.end_lineno - 1].partition("  # ")[2]
        if "pl.DataFrame(" not in statement:  # which makes the page's data
            n_checked += check_answer(answer, statement, comment)
    return n_checked


def check_command(words):
    """A command must write the file that it names, or else print its answer."""
    result = run(*words)
    if "-o" in words:
        assert Path(words[words.index("-o") + 1]).stat().st_size, words
    else:
        assert result.output.strip(), words
    return True


def test_a_false_promise_on_a_page_is_caught():
    code = "model = lb.fit('y ~ 1', {'y': [1.2, 2.5, 4.1]})\nmodel.coefficients()  # term, %s"
    assert run_and_check(code % "estimate", {"lb": lb}) == 2
    with pytest.raises(AssertionError):
        run_and_check(code % "p_value", {"lb": lb})


def test_the_demo_shows_no_negative_intake():
    shown = run("demo").stdout
    for title in "Predictions, with 95% intervals", "The order (action)":
        numbers = NUMBER.findall(shown.partition(title)[2].split("\n\n")[0])
        assert len(numbers) > 10 and min(map(float, numbers)) > 0


def has_code(page):
    return any(
        language == "python" or re.search(r"^linbayes ", code, re.M)
        for language, code, _ in CODE.findall(page.read_text("utf-8"))
    )


@pytest.mark.parametrize("page", list(filter(has_code, PAGES)), ids=lambda page: page.name)
def test_the_code_on_a_page_runs(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    run("demo", "--save", ".")
    namespace, n_checked = {}, 0
    for language, code, shown in CODE.findall(page.read_text("utf-8")):
        if language == "python":
            n_checked += run_and_check(code, namespace)
            printed = capsys.readouterr().out
            if shown and page.name in EXACT:
                assert printed == shown
            elif shown:
                same_but_for_draws(printed, shown)
            elif page.parent.name == "gallery":
                assert not printed, "A recipe shows all that it prints."
        else:
            lines = (shlex.split(line, comments=True) for line in code.splitlines())
            n_checked += sum(
                check_command(words[1:]) for words in lines if words[:1] == ["linbayes"]
            )
    if page.name == "model-file.md":  # it reads a file without linbayes
        assert re.search(r"intake ~ .*'term': 'Intercept', 'estimate': \d", printed)
    else:
        assert n_checked


# By example: how many panels it draws, and patterns for the lesson that it must print.
LESSONS = {
    "bamboo": (
        2,
        [r"(?s)Months 1 to 6.*month +0\.35.*Months 7 to 12.*month +0\.319", r" 6 .* 0\.99"],
    ),
    "bases": (6, [r"poly\(x, 7\).* 0\.00\d", r"gauss\(x, 7\).* 0\.[3-6]\d+ .* 0\.2\d"]),
    "boundaries": (3, [r"^ellipse: .*\nhyperbola: .*\nparabola: -0\.375\*x1\^2 - 2\*x0 \+ 2\.693"]),
    "fish": (1, [r"Fewest errors: bass above 57\.4 cm", r"Least risk: +bass above 51\.7 cm"]),
    "overfitting": (
        4,
        [r"squares: RMSE 0\.0.*, 0\.[4-9]", r"one-out: .*, 0\.2", r"evidence: .*, 0\.2"],
    ),
    "penalties": (3, [r"ridge: slopes 0\.9\d 0\.[23]\d", r"lasso: slopes 0\.6\d 0\.00"]),
    "screening": (2, [r"Least risk costs (0\.9|1\.0)", r"class costs 1\.[7-9]", "retest"]),
    "tolerance": (1, [r" 120 .* ship .*\n.* 200 .* ship .*\n.* 280 .* measure "]),
}


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_an_example_prints_its_lesson_and_draws(example, capsys, monkeypatch):
    n_panels, patterns = LESSONS[example.stem]
    monkeypatch.setattr(plt, "show", lambda: None)
    plt.close("all")
    runpy.run_path(str(example))
    printed = capsys.readouterr().out
    for pattern in patterns:
        assert re.search(pattern, printed), printed
    axes = plt.gcf().axes
    assert all(ax.has_data() for ax in axes)
    assert len({ax.get_position().bounds for ax in axes}) == n_panels  # twin axes are one panel
    plt.close("all")


def headings_of(page):
    """Return the anchors of a page's headings, as GitHub and the site spell them."""
    prose = re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.M | re.S)
    titles = re.findall(r"^#+ (.*)", prose, re.M)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def test_links_lead_somewhere():
    for page in PAGES:
        for name, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / name if name else page
            assert target.exists(), f"{page.name}: {name}"
            assert not anchor or anchor in headings_of(target), f"{page.name}: {name}#{anchor}"


def test_no_page_for_users_cites_a_folder_that_a_clone_lacks():
    citing = {page.name for page in PAGES if "../shared" in page.read_text("utf-8")}
    assert citing <= {"architecture.md"}


def test_the_lesson_computes_by_hand_what_linbayes_does_in_both_languages():
    english, chinese = (
        CODE.findall((ROOT / "docs" / name).read_text("utf-8"))
        for name in ("lesson.md", "lesson.zh.md")
    )
    assert english == chinese
    shown = "".join(output for _, _, output in english)
    by_hand, by_linbayes = (re.findall(rf" {by} +(.*)", shown) for by in ("NumPy", "linbayes"))
    assert len(by_hand) > 15 and by_hand == by_linbayes


def test_the_api_page_names_everything_public():
    text = (ROOT / "docs" / "api.md").read_text("utf-8")
    members = [name for name in dir(lb.Model) if not name.startswith("_")]
    assert not [
        name for name in [*lb.__all__, *lb.plot.__all__, *members] if f"`{name}" not in text
    ]
    assert all(getattr(lb, name).__doc__ for name in lb.__all__)


def test_every_page_is_in_the_readme_and_the_site():
    readme, index = (
        path.read_text("utf-8") for path in (ROOT / "README.md", ROOT / "docs/index.rst")
    )
    for page in ROOT.glob("docs/**/*.md"):
        name = page.relative_to(ROOT / "docs").with_suffix("").as_posix()
        assert f"(docs/{name}.md)" in readme and f"   {name}\n" in index


def test_the_chinese_readme_lists_every_recipe():
    chinese = (ROOT / "README.zh.md").read_text("utf-8")
    for page in ROOT.glob("docs/gallery/*.md"):
        assert f"(docs/gallery/{page.name})" in chinese


def test_the_hints_of_every_public_call_resolve():
    public = [getattr(lb, name) for name in lb.__all__]
    public += [getattr(lb.plot, name) for name in lb.plot.__all__]
    for owner in filter(inspect.isclass, list(public)):
        for name in dir(owner):
            member = inspect.getattr_static(owner, name)
            member = getattr(member, "fget", None) or getattr(owner, name, None)
            if str(getattr(member, "__module__", "")).startswith("linbayes") and inspect.isroutine(
                member
            ):
                public.append(member)
    assert len(public) > 300
    for each in public:
        typing.get_type_hints(each)
    assert pl.DataFrame in typing.get_args(typing.get_type_hints(lb.Model.best)["return"])


def test_the_architecture_names_only_files_and_classes_that_exist():
    text = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    package = ROOT / "src" / "linbayes"
    paths = re.findall(r"`(\w+/[\w/]+(?:\.py)?)`", text)
    assert len(paths) > 40
    missing = [path for path in paths if not ((package / path).exists() or (ROOT / path).exists())]
    assert missing in ([], ["build/site"])
    files = [*package.rglob("*.py"), *(ROOT / "tests").rglob("*.py")]
    code = "".join(file.read_text(encoding="utf-8") for file in files)
    classes = set(re.findall(r"^class (\w+)", code, re.M))
    assert set(re.findall(r"`([A-Z][a-z]\w+)`", text)) - classes == {"Surv"}
