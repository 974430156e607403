"""The ranks of a distributed script. They run one after another, and each is compared with those before it."""
