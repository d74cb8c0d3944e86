"""From a matrix file to the cells that a run selects."""
