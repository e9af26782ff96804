"""How ranks find each other, agree to stop, notice a hang and say why they ended."""
