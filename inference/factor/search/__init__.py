"""Learning the numbers of factors: starting values, moves that add, drop and rotate columns, and the search."""
