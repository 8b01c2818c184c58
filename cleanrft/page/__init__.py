"""`cleanrft report --html`: the curves, flags and episodes of runs, as one page that needs nothing else."""
