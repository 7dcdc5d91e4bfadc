"""What our trainer and the hook in an unchanged script both do with torch, and the hook's own adapter.

It runs in the script's interpreter too, so it needs only Python 3.10's standard library and torch 2.4.
"""
