"""Secure aggregation: rounds in which the server gets only sums over groups of clients.

`runner.py` wraps an engine's own runner. For each group (`groups.py`), it works out what to add up (`recipe.py`) and
requests a few secure sums (`sums.py`), but none that the record of earlier ones forbids (`record.py`). Each member adds
a vector to each sum (`participant.py`, `vectors.py`).

A *transport* (`members.py`) carries the sums out. `simulation.py` adds the vectors in the clear. With real workers,
`http/store/secure.py` and `http/worker/secure.py` pass the messages of `protocol.py`, which masks the vectors with
`crypto.py`, and `work.py` runs the worker's model. `checks.py` refuses what sums cannot support.

These terms are used throughout:

* A *mark* identifies a member together with its data.
* A *question* names what each member adds to a sum. Only sums of the same question can be subtracted.
* A group's *union* is the set of rows of a table that any of its members reads.
"""
