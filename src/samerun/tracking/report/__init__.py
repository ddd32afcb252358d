"""`report.html`: one file that shows a run, or several, and works offline."""
