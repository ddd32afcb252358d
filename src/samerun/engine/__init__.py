"""Events, state and the loop that fires them. Knows no model."""
