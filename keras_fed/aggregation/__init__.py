"""Rules by which clients' changes to a weight become one change."""
