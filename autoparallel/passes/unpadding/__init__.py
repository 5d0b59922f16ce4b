"""Run a batch's ops on only the tokens that its results depend on, so that padding costs nothing.

`needs.py` proves from the graph which tokens those are, and `flatten.py` rewrites the graph to work on lists of them.
In each step `selection.py` finds them in the batch, `balance.py` deals the rows out evenly, and `lists.py` moves them.
"""
