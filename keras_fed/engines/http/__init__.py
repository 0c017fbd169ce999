"""Real clients that dial out: a store of tasks, and the workers that poll it. See docs/protocol.md."""
