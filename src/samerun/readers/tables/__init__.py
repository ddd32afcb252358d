"""Reading and writing tables, and turning them into features."""
