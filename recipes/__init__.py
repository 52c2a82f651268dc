"""What to type for real projects (table.py), and the checks that run it on their clones."""
