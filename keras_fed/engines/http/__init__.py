"""Real clients that dial out: a store of tasks, and the workers that pull from it. See docs/protocol.md."""
