"""The model that is trained, on Megatron-Core. Select the device before importing anything here."""
