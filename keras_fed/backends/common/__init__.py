"""What all backends share: the plan of a model, the rules of sparsity, and metric state."""
