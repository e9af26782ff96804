"""Turns rows into token ids and pixels."""
