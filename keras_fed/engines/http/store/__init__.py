"""The server's side: a store of tasks that workers poll."""
