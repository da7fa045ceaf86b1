"""Schedules the data set build with Prefect, on local workers or on a Ray cluster."""
