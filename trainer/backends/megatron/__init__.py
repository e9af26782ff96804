"""The Megatron-Core back end. Select the device before importing anything from it."""
