"""From a cell's versions to hash-locked requirements, and the tools that fetch them."""
