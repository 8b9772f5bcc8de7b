from typing import Any


def render_report(result: dict[str, Any], config_name: str, config_text: str) -> str:
    return ""
