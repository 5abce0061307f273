"""Figures of labelled tables. They need no display, and leave pyplot and its settings alone."""
