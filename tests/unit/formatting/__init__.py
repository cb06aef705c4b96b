"""Tests of `bayesctr.formatting`, which formats the output of the commands."""
