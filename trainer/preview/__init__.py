"""The part of `launcher preview` that needs the tokenizer and the reward."""
