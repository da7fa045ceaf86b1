"""The HTML report: its templates, chart data and galleries."""
