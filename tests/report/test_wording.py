"""The catalogue of translations against the sentences and the errors in the source."""

import json
from string import Formatter

import pytest

from jobs import run_inline
from messages import all_texts, error_templates, sentences
from models import chain, make_twins
from qbisect.errors import InputError
from qbisect.wording import PLACEHOLDER, catalogue, speaking, tr, translated

NEEDED = {"sentences": sentences, "errors": error_templates}
ALLOWED = {"sentences": sentences, "errors": all_texts}  # a part of a message may be written anywhere


def placeholders(sentence):
    return {(name, form, conversion) for _, name, form, conversion in Formatter().parse(sentence) if name is not None}


@pytest.mark.parametrize("table", NEEDED)
def test_nothing_is_missing(table):
    if missing := [
        f'{json.dumps(s, ensure_ascii=False)} = ""' for s in NEEDED[table]() if not catalogue("zh", table).get(s)
    ]:
        pytest.fail(
            "\n".join([f"Translate these in bisect/qbisect/wording_zh.toml, [{table}]:", *missing]), pytrace=False
        )


@pytest.mark.parametrize("table", NEEDED)
def test_no_entry_is_stale(table):
    if stale := [key for key in catalogue("zh", table) if key not in ALLOWED[table]()]:
        pytest.fail("\n".join(["Remove these from bisect/qbisect/wording_zh.toml:", *stale]), pytrace=False)


@pytest.mark.parametrize("table", NEEDED)
def test_a_translation_has_the_placeholders_of_its_english(table):
    assert [key for key, chinese in catalogue("zh", table).items() if placeholders(key) != placeholders(chinese)] == []


def test_each_error_is_found_by_its_own_template_and_keeps_its_values():
    values = [f"a.b/{{{index}}} \\1.onnx" for index in range(9)]
    with speaking("zh"):
        for template, chinese in catalogue("zh", "errors").items():
            message = PLACEHOLDER.sub(lambda found: values[int(found[0][1:-1])], template)
            assert translated(f"my file: {message}") == f"my file: {chinese.format(*values)}"


@pytest.mark.parametrize(
    ("options", "start"),
    [
        ({"target": "npu"}, "--target npu"),
        ({"goal": 1, "recover": 0.5}, "--"),
        ({"max_drop": "200%"}, "--max-drop"),
    ],
)
def test_a_job_in_chinese_is_refused_in_chinese(tmp_path, options, start):
    with pytest.raises(InputError, match=f"^{start}.*请"):
        run_inline(**make_twins(tmp_path, chain(1)).options(lang="zh", **options))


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
