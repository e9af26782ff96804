"""The trained model, as transformers and PEFT load it."""
