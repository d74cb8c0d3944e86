"""Turns the graph of a whole-batch step into one that runs shard by shard.

ir → rules → read → plan → emit, each using only those before it. docs/design.md gives the reasons.
"""
