"""The inference engine, implemented with vLLM."""
