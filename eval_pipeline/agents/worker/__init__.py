"""The code that runs in a function agent's interpreter.

It must run on Python 3.10 and later with only the standard library. The worker loads this package
under another name, so its modules import each other relatively and nothing else of ours.
"""
