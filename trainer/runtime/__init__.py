"""How the ranks connect, agree to stop, detect a hang, and report why they ended."""
