"""Reproduce the fifth-place solution to Avazu's 2014 click prediction contest.

The source is Dmitry Efimov's slides "Click-Through Rate prediction: TOP-5 solution for the Avazu
contest", cited as Efimov (2015). The solution needs the test rows in advance, so it produces
predictions but no model.
"""
