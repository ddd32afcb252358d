"""Running a recipe: building its trainer from a config, and opening its runs to evaluate or predict."""
