"""Fitted graphs: their statistics, summary, figures and report."""
