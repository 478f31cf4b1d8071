"""Code that brings its own derivatives, or that must run on real tensors."""
