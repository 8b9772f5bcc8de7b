import typer


def add_service_commands(app: typer.Typer) -> None:
    pass
