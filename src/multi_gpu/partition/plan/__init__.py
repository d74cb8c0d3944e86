"""From a program to a plan of what runs whole and what runs shard by shard."""
