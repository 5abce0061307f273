"""Which factors are really there: those that replicate between halves of the rows, and that beat shuffled labels."""
