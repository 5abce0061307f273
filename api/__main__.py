"""`python -m multistudy`."""

from multistudy.cli import app

app(prog_name="multistudy")
