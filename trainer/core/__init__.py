"""Small utilities that every layer uses. They import nothing else from the project."""
