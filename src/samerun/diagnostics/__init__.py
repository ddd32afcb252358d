"""Testing the promises on a user's own model, and looking into one update of a run."""
