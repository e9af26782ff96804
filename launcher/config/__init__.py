"""Composes the settings of a run from a recipe, a cluster profile and the command line."""
