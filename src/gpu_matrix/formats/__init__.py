"""The files that a run stores, as typed records. Every stage reads and writes these."""
