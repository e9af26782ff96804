"""Plays episodes of several turns, with tools or an environment."""
