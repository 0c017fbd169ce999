"""The mathematics of secure aggregation, with no transport and no model in it.

One sum is the protocol of Bonawitz et al. (2017), "Practical Secure Aggregation for Privacy-Preserving Machine
Learning", Figure 4, without the parts that are only for an active adversary: `member.py` and `collector.py` are its two
sides. `engines/secure/` makes rounds out of such sums.
"""
