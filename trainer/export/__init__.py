"""Exports the trained model in the formats that transformers and PEFT load."""
