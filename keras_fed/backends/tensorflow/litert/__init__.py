"""Rewrites traced functions in the ops that LiteRT has, for exports and for workers in browsers."""
