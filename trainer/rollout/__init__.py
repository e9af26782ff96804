"""Generation, on vLLM. Select the device before importing anything here."""
