"""Generated documents: the data set and model cards, the HTML report, and the comparison of two revisions."""
