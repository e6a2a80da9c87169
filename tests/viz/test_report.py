import re
from html.parser import HTMLParser

from PIL import Image

from cmtmae_mm.viz import curves
from cmtmae_mm.viz.report import Report, write_report


class TagsAndTexts(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags = []
        self.texts = []
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, text):
        self.texts.append(text)


def test_the_report_is_self_contained_and_names_stay_text(tmp_path):
    name = "<b>&x.jpg"
    report = Report(
        facts={"Images": name},
        history=[{"stage": 1, "step": 1, "loss": 2.0}, {"stage": 2, "step": 1, "loss": 1.0}],
        picture=Image.new("RGB", (4, 4)),
        picture_names=[name],
        skipped=[name, "\udce9"],
        warning=name,
    )
    write_report(tmp_path / "report.html", report)
    page = (tmp_path / "report.html").read_text()
    parsed = TagsAndTexts(page)
    assert parsed.texts.count(name) == 4
    assert "b" not in parsed.tags
    assert re.findall(r'(?:src|href)="(\w+):', page) == ["data", "data"]


def test_stage_2_follows_stage_1_and_each_term_has_one_label(monkeypatch):
    monkeypatch.setattr(curves, "svg", lambda figure, title: figure)
    history = [
        {"stage": 1, "step": 5, "loss": 2.0, "loss_teacher": 2.0},
        {"stage": 2, "step": 3, "loss": 1.0, "loss_teacher": 0.7},
    ]
    ((chart, figure),) = curves.draw_charts(history)
    assert chart.title == "Loss"
    points = [line.get_xydata().tolist() for line in figure.axes[0].lines]
    assert points == [[[5, 2.0]], [[8, 1.0]], [[5, 2.0]], [[8, 0.7]]]
    assert [text.get_text() for text in figure.legends[0].texts] == ["total", "teacher"]
