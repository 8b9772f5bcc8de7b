"""The catalogue of translations against the sentences in the source."""

import ast
import json
from string import Formatter

import pytest
from jinja2 import Environment, nodes

from jobs import run_inline
from models import chain, make_twins
from places import ROOT
from qbisect.wording import catalogue, speaking, tr

PACKAGE = ROOT / "bisect/qbisect"


def calls(tree):
    return [node for node in ast.walk(tree) if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "tr"]


@pytest.fixture(scope="module")
def sentences():
    found = []
    for path in sorted(PACKAGE.rglob("*.py")):
        tree = ast.parse(path.read_text("utf-8"))
        functions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.Lambda))
        deferred = {call for function in functions for call in calls(function)}
        for call in calls(tree):
            assert isinstance(call.args[0], ast.Constant), f"{path}:{call.lineno}: give tr() a literal"
            assert call in deferred, f"{path}:{call.lineno}: at import, tr() does not know the job's language yet"
            found.append(call.args[0].value)
    for path in sorted(PACKAGE.rglob("*.html")):
        used = Environment().parse(path.read_text("utf-8")).find_all(nodes.Call)
        found += [call.args[0].value for call in used if getattr(call.node, "name", "") == "tr"]
    return list(dict.fromkeys(found))


def placeholders(sentence):
    return {(name, form, conversion) for _, name, form, conversion in Formatter().parse(sentence) if name is not None}


def test_no_sentence_is_missing(sentences):
    if missing := [f'{json.dumps(s, ensure_ascii=False)} = ""' for s in sentences if not catalogue("zh").get(s)]:
        pytest.fail("\n".join(["Translate these in bisect/qbisect/wording_zh.toml:", *missing]), pytrace=False)


def test_no_entry_is_stale(sentences):
    if stale := [sentence for sentence in catalogue("zh") if sentence not in sentences]:
        pytest.fail("\n".join(["Remove these from bisect/qbisect/wording_zh.toml:", *stale]), pytrace=False)


def test_a_translation_has_the_placeholders_of_its_sentence():
    assert [key for key, chinese in catalogue("zh").items() if placeholders(key) != placeholders(chinese)] == []


def test_a_sentence_without_an_entry_stays_english_and_the_language_ends_with_its_job():
    with speaking("zh"):
        assert (tr("Copy"), tr("A new {thing}.", thing="{sentence}")) == ("复制", "A new {sentence}.")
    assert tr("Copy") == "Copy"


def test_a_job_in_chinese_keeps_the_names_in_its_result_english(tmp_path):
    quants = make_twins(tmp_path, chain(4))
    quants.rescale("layer_1_out", 40)
    result = run_inline(**quants.options(lang="zh", output=tmp_path / "out"))
    assert (result["verdict"], result["lang"]) == ("fixed", "zh")
    assert result["culprits"][0]["cause"].isascii() and not result["culprits"][0]["remedy"].isascii()
    assert "机器翻译" in (tmp_path / "out/report.html").read_text("utf-8")
