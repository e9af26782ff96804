"""The heavy operations that both training back ends share, in plain torch."""
