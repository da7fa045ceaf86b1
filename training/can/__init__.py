"""Cross-age face recognition with coupled auto-encoders (Xu, Liu and Ye, Neurocomputing 2017)."""
