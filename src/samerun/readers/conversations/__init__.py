"""Reading conversations in every usual format into one type."""
