"""Saving and restoring states. A checkpoint of an earlier format is upgraded one format at a time, as a nested dict."""
