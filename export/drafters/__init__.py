"""The drafter designs, and the file that holds a trained drafter. Start at heads.py, the shortest design."""
