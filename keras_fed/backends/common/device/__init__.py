"""What keeps a round on an accelerator: cached examples, a budget for stacks, and sums that stay there."""
