"""`python -m multistudy`."""

from .cli import app

app(prog_name="multistudy")
