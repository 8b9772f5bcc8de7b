"""What the source says to users: the sentences that it gives to tr(), and the messages of its errors."""

import ast
import re
from functools import cache
from itertools import count

from jinja2 import Environment, nodes

from places import ROOT

PACKAGE = ROOT / "bisect/qbisect"
NEVER_TRANSLATED = ("job/log.py", "cli/__init__.py")  # a crash is told outside of any job
NOT_MESSAGES = re.compile(r"tr|Field|typer\..*|LOG\..*|re\..*")
VALUE = "\0"


@cache
def trees():
    paths = sorted([*PACKAGE.rglob("*.py"), *(ROOT / "workers").rglob("*.py")])
    return {path: ast.parse(path.read_text("utf-8")) for path in paths}


@cache
def sentences():
    def calls(tree):
        return [node for node in ast.walk(tree) if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "tr"]

    found = []
    for path, tree in trees().items():
        functions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.Lambda))
        deferred = {call for function in functions for call in calls(function)}
        for call in calls(tree):
            assert isinstance(call.args[0], ast.Constant), f"{path}:{call.lineno}: give tr() a literal"
            assert call in deferred, f"{path}:{call.lineno}: at import, tr() does not know the job's language yet"
            found.append(call.args[0].value)
    for path in sorted(PACKAGE.rglob("*.html")):
        used = Environment().parse(path.read_text("utf-8")).find_all(nodes.Call)
        found += [call.args[0].value for call in used if getattr(call.node, "name", "") == "tr"]
    return dict.fromkeys(found)


@cache
def all_texts():
    """By template: whether it must be translated, as a text of three words that is raised or is a sentence."""
    found = {}
    for path, tree in trees().items():
        for text, is_raised in () if path.as_posix().endswith(NEVER_TRANSLATED) else _texts(tree, False):
            is_message = (is_raised or text.endswith(".")) and len(re.findall(r"(?<!\S)[A-Za-z]+\b", text)) >= 3
            found[_template(text)] = found.get(_template(text)) or is_message
    return found


def error_templates():
    return [template for template, is_needed in all_texts().items() if is_needed]


def _texts(node, is_raised):
    called = ast.unparse(node.func) if isinstance(node, ast.Call) else ""
    is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    if is_docstring or NOT_MESSAGES.fullmatch(called):
        return
    is_raised, children = (
        is_raised or isinstance(node, ast.Raise) or called.endswith("Error"),
        ast.iter_child_nodes(node),
    )
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield node.value, is_raised
    elif isinstance(node, ast.JoinedStr):
        yield "".join(part.value if isinstance(part, ast.Constant) else VALUE for part in node.values), is_raised
        children = (part for part in node.values if not isinstance(part, ast.Constant))
    for child in children:
        yield from _texts(child, is_raised)


def _template(text):
    """Its values are numbered. Those at its ends are left out, as nothing tells where they begin or end."""
    inner, numbers = re.sub(f"^{VALUE}[{VALUE}:,. ]*| *({VALUE}[. \n]*)+$", "", text.replace("%s", VALUE)), count()
    return re.sub(f"{VALUE}+", lambda _: f"{{{next(numbers)}}}", inner.strip())
