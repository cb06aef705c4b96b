"""The end-to-end demo behind `bayesctr demo`."""
