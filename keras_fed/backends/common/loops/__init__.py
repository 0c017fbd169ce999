"""What the loops of all backends share: the algorithm's hooks, the loss scale, seeds, and the plain loop's step."""
