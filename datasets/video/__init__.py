"""Video and audio decoding and encoding with PyAV."""
