import subprocess
import sys
from html.parser import HTMLParser
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import make_result
from support.table_results import (
    SPECIAL_CHARACTER_NAMES,
    make_long_result,
    make_special_character_results,
    make_two_point_result,
)

from corl_bench import UsageError
from corl_bench.report import write_report
from corl_bench.report.series import compute_curves
from corl_bench.report.styles import assign_styles
from corl_bench.tables.ranking import build_tables


@pytest.mark.slow
def test_write_report_after_plain_import_marks_provisional_rows(tmp_path):
    make_result([[1]]).save(tmp_path / "result.json")
    script = (
        "import corl_bench, sys; assert not {'matplotlib', 'pandas'} & {*sys.modules};"
        " corl_bench.report.write_report(*sys.argv[1:])"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "result.json", tmp_path / "report"], check=True)
    assert ">prov.</td>" in (tmp_path / "report" / "index.html").read_text(encoding="utf-8")


@pytest.fixture
def render_figures(tmp_path, monkeypatch):
    """Returns a function that calls `write_report`, and returns its figures in order without encoding them."""

    def render(source, **options):
        figures = {}
        monkeypatch.setattr(
            "corl_bench.report.page.encode_figure", lambda figure, extension: figures.update({figure: None}) or b""
        )
        write_report(source, tmp_path / "report", **options)
        return list(figures)

    return render


def get_legend_colors(figure):
    (legend,) = figure.legends
    return {text.get_text(): line.get_color() for text, line in zip(legend.texts, legend.legend_handles, strict=True)}


@pytest.mark.parametrize(
    ("agents", "expected_labels"),
    [(None, {"OER", "finetune", "user"}), ("user,oer,other-0", {"OER", "other-0", "user"})],
)
def test_write_report_plots_user_and_headline_or_chosen_agents(
    tmp_path, monkeypatch, render_figures, agents, expected_labels
):
    for rank, name in enumerate([*(f"other-{index}" for index in range(13)), "oer", "oer[a=1]", "finetune"]):
        make_result([[20 - rank]], name).save(tmp_path / f"{rank}.json")
    monkeypatch.setattr("corl_bench.tables.shipped.get_reference_directory", lambda: tmp_path)
    frontier, curves, matrices = render_figures(
        make_result([[1]], "user"), reference=True, agents=agents, labels={"oer": "OER"}
    )
    assert get_legend_colors(frontier).keys() == get_legend_colors(curves).keys() == {*expected_labels, "(behaviour)"}
    assert {axes.get_title() for axes in matrices.axes} - {""} == expected_labels


def test_write_report_gives_an_agent_one_colour_in_every_figure_at_column_width(render_figures):
    figures = render_figures([make_result([[1]], "a"), *(make_result([[1]], "b", sequence=name) for name in "xy")])
    colors = {item for figure in figures if figure.legends for item in get_legend_colors(figure).items()}
    assert len(colors) == len({label for label, _ in colors}) == len({color for _, color in colors}) == 3
    assert {figure.get_figwidth() for figure in figures} == {3.25}


def test_write_report_on_the_long_track_plots_full_matrix_seeds_and_names_no_task(render_figures):
    results = [
        make_long_result([[10], [6, 8], [4, 9, 5]], task_order=[2, 0, 1]),
        make_long_result([[0], [0, 0], [0, 0, 0]], task_order=[0, 1, 2], seed=1, full_matrix=False),
        make_long_result([[3], [3, 3], [2, 3, 3]], "sparse", task_order=[2, 0, 1], full_matrix=False),
    ]
    _, progress, curves, _ = render_figures(results)
    assert progress.axes[0].lines[0].get_xydata() == pytest.approx(np.array([[1, 1], [2, 0.7], [3, 0.6]]))
    assert list(get_legend_colors(progress)) == ["agent", "(behaviour)"]
    assert [axes.get_title() for axes in curves.axes] == ["Task 0", "Task 1", "Task 2"]
    np.testing.assert_allclose(
        [line.get_ydata() for line in curves.axes[0].lines[:2]], [[1, 0.6, 0.4], [0.3, np.nan, 0.2]]
    )


def test_compute_curves_with_curves_on_one_seed_uses_that_seed():
    (table,) = build_tables([make_two_point_result("a", 2, 6), make_result([[9]], "a", seed=1)])
    steps, scores = compute_curves(table.rows[0], 0)
    assert (steps.tolist(), scores.tolist()) == ([5, 10], [[0.2, 0.6]])


@given(
    st.lists(st.sampled_from([*"abcdefghijklmnop", "anchor", "anchor-shared", "oer", "er"]), min_size=1, unique=True)
)
def test_assign_styles_gives_distinct_styles_and_distinct_colours_to_ten_agents(names):
    styles = assign_styles(SimpleNamespace(agent=name, recorded_label=name) for name in names)
    assert len({style[:2] for style in styles.values()}) == len(names)
    assert len(names) > 10 or len({style.color for style in styles.values()}) == len(names)


@pytest.mark.parametrize("width", [0, 100, float("nan")])
def test_write_report_with_invalid_width_raises_usage_error(tmp_path, width):
    with pytest.raises(UsageError, match="width must be"):
        write_report(make_result([[1]]), tmp_path, width=width)


@pytest.mark.slow
def test_write_report_with_special_characters_escapes_names_and_is_self_contained(tmp_path):
    class PageParser(HTMLParser):
        tags, texts = set(), set()

        def handle_starttag(self, tag, attributes):
            self.tags.add(tag)
            assert dict(attributes).get("src", "data:").startswith("data:")

        def handle_data(self, data):
            self.texts.add(data)

    results = make_special_character_results()[: len(SPECIAL_CHARACTER_NAMES)]
    PageParser().feed(write_report(results, tmp_path).read_text(encoding="utf-8"))
    assert PageParser.texts >= set(SPECIAL_CHARACTER_NAMES)
    assert not PageParser.tags & {"b", "i", "link"}
    assert sorted(path.suffix for path in (tmp_path / "figures").iterdir()) == [".pdf"] * 4 + [".png"] * 4
