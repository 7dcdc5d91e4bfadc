"""Gives each launch of a user's program a private view of the files. docs/protection.md describes the behaviour.

Ranks and a bare interpreter import this package, so it uses the standard library alone.
"""
