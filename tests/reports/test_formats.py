"""Users' text stays text in every format."""

import csv
import io
import json
from html.parser import HTMLParser

import pytest
from markdown_it import MarkdownIt

from mlflow_gradhealth.reports import formats
from mlflow_gradhealth.reports.cron import time_zone
from mlflow_gradhealth.reports.report import Edition, Report
from mlflow_gradhealth.store.readonly import Answer
from tests.reports.support import HOSTILE, configure
from tests.support import gradhealth

LINK = "http://127.0.0.1:5000/#/experiments/1/runs/abc"


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name == "href"]

    def handle_data(self, data):
        self.text += data


def render(form, columns, *rows, title="Title"):
    report = Report("name", title, "", zone=time_zone("Europe/Berlin"))
    return formats.render(Edition(report, 0, 1e9, Answer(columns, list(rows), False), []), form)


@pytest.mark.parametrize("form", ["html", "markdown"])
@pytest.mark.parametrize("column", ["layer", "message"], ids=["table", "blocks"])
def test_markup_stays_text_and_only_web_addresses_are_links(form, column):
    rows = [(HOSTILE, HOSTILE, LINK, 1), ("second", "a\n\n# b", "javascript:void(0)", 2)]
    text = render(form, ["run_name", column, "url", "<i>|"], *rows, title=HOSTILE)
    page = Parsed(text if form == "html" else MarkdownIt("commonmark").enable("table").render(text))
    assert page.text.count(HOSTILE) == 3 + (form == "html") and "a # b" in page.text and "<i>|" in page.text
    assert page.links == [LINK] and not {"b", "i", "em", "code"}.intersection(page.tags)
    assert page.tags.count("td") == (6 if column == "layer" else 0)


def test_times_are_dates_for_people_only():
    columns, row = ["end_time", "step_time", "loss", "steps"], (1.7e9, 0.25, 0.123456, 1234567)
    assert "| 2023-11-14 23:13 CET | 0.25 | 0.1235 | 1234567 |" in render("markdown", columns, row)
    assert json.loads(render("json", columns, row)) == [dict(zip(columns, row, strict=True))]


def test_csv_holds_no_formula_and_keeps_numbers():
    texts = ["=1+1", "+a", "-a", "@a", "\t=a", " =a", "plain, with\nmore"]
    header, *rows = csv.reader(
        io.StringIO(render("csv", ["=name", "n"], *((text, -1) for text in texts), (None, None)))
    )
    assert header == ["'=name", "n"]
    assert rows == [*([f"'{text}", "-1"] for text in texts[:-1]), [texts[-1], "-1"], ["", ""]]


def test_json_is_strict_and_loses_no_column():
    text = render("json", ["x", "x", "x_2"], (float("inf"), None, HOSTILE))
    assert json.loads(text, parse_constant=pytest.fail) == [{"x": "inf", "x_3": None, "x_2": HOSTILE}]


def test_a_terminal_is_sent_no_control_characters():
    name = "[red]a\x1b[2Jb"
    configure(*({"name": c, "sql": f"SELECT :x AS {c}", "parameters": {"x": name}} for c in ("layer", "message")))
    for report in ("layer", "message"):
        assert "[red]a\ufffd[2Jb" in gradhealth("report", "run", report).stdout
