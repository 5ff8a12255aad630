"""Printing. Everything passes through here, so that nobody's text can steer the terminal."""

import json

import click

from spark_agent.model.text import printable

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def paint(text: str, colour: str | None = None, *, bold: bool = False) -> str:
    """Safe text for click.echo, which drops the colour when the output is no terminal."""
    text = printable(text)
    return click.style(text, fg=colour, bold=bold or None) if colour or bold else text


def say(text: str = "", colour: str | None = None, *, err: bool = False) -> None:
    click.echo(paint(text, colour), err=err)


def say_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))


def say_problems(errors: list[str], warnings: list[str]) -> None:
    for warning in warnings:
        say(f"warning: {warning}", "yellow", err=True)
    for error in errors:
        say(error, "red", err=True)
