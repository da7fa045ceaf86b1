"""Downloads files, photos and videos, with rate limits, retries and a guard against private addresses."""
