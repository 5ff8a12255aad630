"""Errors that an owner can act on. They are printed as they are, with no traceback."""


class AgentError(Exception):
    """Something is unwell."""

    exit_code = 1


class BadInput(AgentError):
    exit_code = 2


class NoAgent(AgentError):
    exit_code = 3
